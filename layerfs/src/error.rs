//! What can go wrong, in words that name the cause and the cure.

use std::io;
use std::path::{Path, PathBuf};

/// The result of any call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Programs branch on [`Error::kind`]; people read the message.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Something that was asked for is not there.
    #[error("{0}")]
    NotFound(String),
    /// The caller's input cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// A file in the store no longer holds what was written to it.
    #[error("{} is damaged; import the image or take the snapshot that uses it again", .0.display())]
    Corrupt(PathBuf),
    /// A shared store does not have what was written to it.
    #[error("{0}")]
    Damaged(String),
    /// A shared store or a registry does not answer, or refuses this host.
    #[error("{0}")]
    Unreachable(String),
    /// The disk, or a quota on it, is full.
    #[error(
        "no space left on the disk to write {}; free some, for example with `dsec image rm`, and try again",
        .0.display()
    )]
    NoSpace(PathBuf),
    /// The caller set the cancel flag.
    #[error("the call was cancelled")]
    Cancelled,
    /// The operating system refused.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// What was tried, as a verb.
        action: &'static str,
        /// What it was tried on.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// No such image, blob, chunk or source path.
    NotFound,
    /// Bad input, which includes a cut or corrupt archive.
    Invalid,
    /// The disk is full.
    NoSpace,
    /// The store itself is damaged.
    Corrupt,
    /// The caller gave up.
    Cancelled,
    /// Any other failure of the host, or of a server. Another try may succeed.
    Io,
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::NotFound(_) => ErrorKind::NotFound,
            Self::Invalid(_) => ErrorKind::Invalid,
            Self::Corrupt(_) | Self::Damaged(_) => ErrorKind::Corrupt,
            Self::NoSpace(_) => ErrorKind::NoSpace,
            Self::Cancelled => ErrorKind::Cancelled,
            Self::Io { .. } | Self::Unreachable(_) => ErrorKind::Io,
        }
    }

    /// Puts what was being done in front of a complaint about the caller's input.
    pub(crate) fn during(self, task: impl std::fmt::Display) -> Self {
        match self {
            Self::Invalid(why) => Self::Invalid(format!("cannot {task}: {why}")),
            Self::NotFound(why) => Self::NotFound(format!("cannot {task}: {why}")),
            other => other,
        }
    }

    /// A registry is the caller's choice, and so are the credentials for it.
    pub(crate) fn of_registry(error: dsec_remote::Error) -> Self {
        match error {
            dsec_remote::Error::NotFound(why) => Self::NotFound(why),
            dsec_remote::Error::Unavailable(why) => Self::Unreachable(why),
            other => Self::Invalid(other.to_string()),
        }
    }
}

/// No failure of a shared store is the caller's doing.
impl From<dsec_remote::Error> for Error {
    fn from(error: dsec_remote::Error) -> Self {
        match error {
            dsec_remote::Error::Corrupt(why) => Self::Damaged(why),
            other => Self::Unreachable(other.to_string()),
        }
    }
}

impl From<dsec_dockerfile::Error> for Error {
    fn from(error: dsec_dockerfile::Error) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// Adds the operation and its path to a system error.
pub(crate) trait Context<T>: Sized {
    fn context(self, action: &'static str, path: &Path) -> Result<T>;

    /// The same, where a missing file is an answer and not a failure.
    fn optional(self, action: &'static str, path: &Path) -> Result<Option<T>> {
        match self.context(action, path) {
            Err(Error::Io { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(Into::into).map_err(|cause| match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Error::NoSpace(path.to_owned())
            }
            _ => Error::Io { action, path: path.to_owned(), cause },
        })
    }
}

/// The source of an import is not what its format promises.
pub(crate) fn damaged(how: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("it is cut short or corrupt ({how}); download or export it again"))
}

/// A failed read of an import's source. What the kernel did not raise comes from a decoder.
pub(crate) fn unreadable(cause: io::Error) -> Error {
    let cause = match cause.downcast::<Error>().map_err(io::Error::downcast) {
        Ok(ours) => return ours,
        Err(Ok(remote)) => return Error::of_registry(remote),
        Err(Err(cause)) => cause,
    };
    match cause.kind() {
        _ if cause.raw_os_error().is_some() => {
            Error::Io { action: "read", path: "the image's source".into(), cause }
        }
        io::ErrorKind::UnexpectedEof => damaged("the data ends early"),
        _ => damaged(cause),
    }
}
