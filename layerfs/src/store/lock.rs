//! Locks that hold among threads and processes alike, and die with their owner.

use std::fs::File;
use std::io;
use std::path::Path;

use crate::Result;
use crate::error::Context;

/// An `flock` on a directory.
#[derive(Debug)]
pub(crate) struct Lock(File);

impl Lock {
    pub fn shared(path: &Path) -> Result<Self> {
        Self::wait(path, File::lock_shared)
    }

    pub fn exclusive(path: &Path) -> Result<Self> {
        Self::wait(path, File::lock)
    }

    /// `None` if somebody else holds the lock, or has removed `path`.
    pub fn try_exclusive(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        file.try_lock().is_ok().then(|| Self(file))
    }

    pub fn file(&self) -> &File {
        &self.0
    }

    fn wait(path: &Path, lock: fn(&File) -> io::Result<()>) -> Result<Self> {
        let file = File::open(path).context("open", path)?;
        loop {
            match lock(&file) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.context("lock", path).map(|()| Self(file)),
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough: a child forked meanwhile shares the descriptor, and so the lock.
        let _ = self.0.unlock();
    }
}
