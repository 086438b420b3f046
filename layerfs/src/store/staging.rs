//! Private directories in which writers prepare their files.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::{Area, Lock, Store, list, sync};
use crate::Result;
use crate::error::Context;

/// A directory that goes when it is dropped. Its lock tells a live writer from a crashed one.
#[derive(Debug)]
pub(super) struct Staging {
    dir: TempDir,
    lock: Lock,
}

impl Staging {
    pub fn create(store: &Store) -> Result<Self> {
        let parent = store.dir(Area::Staging);
        // Until it is locked, the new directory looks abandoned.
        let _no_clearing = Lock::shared(&parent)?;
        let dir = TempDir::with_prefix_in("", &parent).context("write in", &parent)?;
        Ok(Self { lock: Lock::exclusive(dir.path())?, dir })
    }

    /// Removes the directories of crashed writers, and says whether there were any.
    pub fn clear_abandoned(store: &Store) -> Result<bool> {
        let parent = store.dir(Area::Staging);
        let _no_creating = Lock::exclusive(&parent)?;
        let mut found = false;
        for dir in list(&parent)? {
            if let Some(_abandoned) = Lock::try_exclusive(&dir) {
                found |= fs::remove_dir_all(&dir).optional("remove", &dir)?.is_some();
            }
        }
        Ok(found)
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    pub fn write_synced(&self, name: &str, bytes: &[u8]) -> Result<PathBuf> {
        let path = self.path().join(name);
        fs::write(&path, bytes).context("write", &path)?;
        sync(&path).map(|()| path)
    }

    /// One flush for any number of files. It reports every write error since [`Self::create`].
    pub fn sync_file_system(&self) -> Result<()> {
        rustix::fs::syncfs(self.lock.file()).context("flush", self.path())
    }
}
