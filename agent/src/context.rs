//! Says what was being done when a system call failed.

use std::fmt::Display;
use std::io;

/// Adds the action to an operating-system error.
pub trait Context<T> {
    /// Turns the error into "cannot ACTION: CAUSE", of the same [`io::ErrorKind`].
    fn cannot(self, action: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("cannot {action}: {error}"))
        })
    }
}
