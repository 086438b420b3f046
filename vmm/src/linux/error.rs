//! Why a kernel cannot be used.

use std::io;
use std::path::{Path, PathBuf};

const CURE: &str = "install a distribution kernel (on Debian, linux-image-cloud-amd64) \
                    and set DSEC_KERNEL to its /boot/vmlinuz-RELEASE";

/// Why a kernel or its modules cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel that the host runs has no image on disk.
    #[error("the running kernel, {release}, has no image in /boot or /lib/modules; {CURE}")]
    NoHostKernel {
        /// As `uname -r` gives it.
        release: String,
    },
    /// One of the kernel's files is missing, unreadable or damaged.
    #[error("cannot read {path}: {cause}; {CURE}")]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: io::Error,
    },
    /// The file is something else.
    #[error("{0} is neither an x86 bzImage nor an ELF kernel; {CURE}")]
    NotAKernel(PathBuf),
    /// The kernel's module directory is in none of the usual places.
    #[error(
        "the modules of {image} are missing; install them in /lib/modules/{release}, \
         or unpack the kernel's whole package around it"
    )]
    NoModules {
        /// The kernel's image.
        image: PathBuf,
        /// Its release.
        release: String,
    },
    /// A driver is neither built in nor installed as a module.
    #[error(
        "the kernel has no {name}, either built in or in {directory}; \
         install its extra modules (on Ubuntu, linux-modules-extra), or else {CURE}"
    )]
    MissingModule {
        /// The module.
        name: String,
        /// Where it was looked for.
        directory: PathBuf,
    },
    /// The initramfs could not be written.
    #[error("cannot build the guest's initramfs: {0}")]
    Initramfs(io::Error),
}

impl Error {
    pub(super) fn reading(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Unreadable { path: path.to_owned(), cause }
    }
}
