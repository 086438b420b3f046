//! What can go wrong, in words that name the cause and the cure.

use std::io;
use std::path::PathBuf;

/// The result of any call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why memory could not be saved, restored or paged in.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The store could not take or give a chunk.
    #[error(transparent)]
    Store(#[from] dsec_layerfs::Error),
    /// A snapshot is not as it was saved.
    #[error("snapshot {name:?} is damaged; remove it and take it again ({reason})")]
    Damaged {
        /// The snapshot.
        name: String,
        /// What is wrong with it.
        reason: String,
    },
    /// A later dsec saved the snapshot.
    #[error("snapshot {name:?} has format {version}, which is newer than this dsec; upgrade dsec")]
    TooNew {
        /// The snapshot.
        name: String,
        /// Its format.
        version: u32,
    },
    /// Memory and disk must be whole pages.
    #[error(
        "a guest's memory or disk cannot have {0} bytes; give a multiple of 4 KiB, up to 4 TiB"
    )]
    BadSize(u64),
    /// The layout is malformed, or is not that of the pools.
    #[error("the memory layout does not fit the pools; take both from the same snapshot")]
    BadLayout,
    /// A VMM reported changes that its machine cannot have, so it is broken or hostile.
    #[error("the VMM reported changes that do not fit its guest's memory and disk")]
    BadChanges,
    /// The kernel gave no userfaultfd.
    #[error("cannot open a userfaultfd: {0}; run as root, on a kernel with CONFIG_USERFAULTFD")]
    NoUserfault(io::Error),
    /// The tmpfs for the pools could not be mounted.
    #[error("cannot mount a tmpfs on {path}: {cause}; run as root, with the right to mount")]
    Mount {
        /// The pools' directory.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
    /// A VMM faulted where it has no snapshot memory, so it is broken or hostile.
    #[error("the VMM asked for the page at {0:#x}, which is outside its guest's memory")]
    StrayFault(u64),
    /// The operating system refused.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was tried.
        action: &'static str,
        /// The system's answer.
        cause: io::Error,
    },
}

impl Error {
    pub(crate) fn damaged(name: &str, reason: impl ToString) -> Self {
        Self::Damaged { name: name.to_owned(), reason: reason.to_string() }
    }
}

/// Adds what was tried to a system error.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::Io { action, cause: cause.into() })
    }
}
