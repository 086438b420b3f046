//! From the errors of the crates below to those of a call.

use std::io;

use dsec_layerfs::ErrorKind;
use dsec_protocol::{Error, ErrorCode, Result};

/// Says whose doing a failure was.
pub trait IntoCallError<T> {
    /// The same result, with an error that a client can act on.
    fn or_fail(self) -> Result<T>;
}

impl<T> IntoCallError<T> for io::Result<T> {
    fn or_fail(self) -> Result<T> {
        self.map_err(host_failure)
    }
}

/// The error for a call that the host has failed.
pub fn host_failure(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Error::new(
            ErrorCode::AtCapacity,
            format!("{error}; free some space on the disk that holds DSEC_HOME"),
        ),
        _ => Error::platform(error),
    }
}

impl<T> IntoCallError<T> for dsec_layerfs::Result<T> {
    fn or_fail(self) -> Result<T> {
        self.map_err(|error| {
            let code = match error.kind() {
                ErrorKind::NotFound => ErrorCode::NotFound,
                ErrorKind::Invalid => ErrorCode::Invalid,
                ErrorKind::NoSpace => ErrorCode::AtCapacity,
                ErrorKind::Corrupt | ErrorKind::Cancelled | ErrorKind::Io => ErrorCode::Platform,
            };
            Error::new(code, error)
        })
    }
}

impl<T> IntoCallError<T> for dsec_snapshot::Result<T> {
    fn or_fail(self) -> Result<T> {
        self.or_else(|error| match error {
            dsec_snapshot::Error::Store(cause) if cause.kind() == ErrorKind::NoSpace => {
                Err(cause).or_fail()
            }
            dsec_snapshot::Error::Io { ref cause, .. } => {
                Err(host_failure(io::Error::new(cause.kind(), error.to_string())))
            }
            error => Err(Error::platform(error)),
        })
    }
}

/// Runs `work` on a thread that may block.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::platform)?
}
