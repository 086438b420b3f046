//! What this host has fetched, as files that go when they have not been used for longest.
//!
//! The daemon and the layer server both add to it, so the directory is its only index. Each looks
//! it over after adding a sixteenth of the limit, and leaves it at most three quarters full.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use tempfile::NamedTempFile;

use crate::Digest;
use crate::store::list;

const BLOCK: u64 = 4096;

#[derive(Debug)]
pub struct Cache {
    directory: PathBuf,
    limit: u64,
    /// Since the last look. It starts out due.
    added: AtomicU64,
}

impl Cache {
    pub fn new(directory: PathBuf, limit: u64) -> Self {
        Self { directory, limit, added: AtomicU64::new(limit / 16) }
    }

    pub fn has(&self, digest: &Digest) -> bool {
        self.path(digest).exists()
    }

    /// Nothing here is flushed or trusted, so a file that fails `check` is simply absent.
    pub fn get<T>(&self, digest: &Digest, check: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
        let (path, mut bytes) = (self.path(digest), Vec::new());
        let mut file = File::open(&path).ok()?;
        let checked = file.read_to_end(&mut bytes).ok().and_then(|_| check(&bytes));
        let _ = match checked {
            Some(_) => file.set_modified(SystemTime::now()),
            None => fs::remove_file(path),
        };
        checked
    }

    /// A failure only costs another fetch.
    pub fn put(&self, digest: &Digest, bytes: &[u8]) {
        let size = (bytes.len() as u64).next_multiple_of(BLOCK);
        if size > self.limit / 16 {
            return;
        }
        let is_due = |added| added + size > self.limit / 16;
        let count = |added| Some(if is_due(added) { size } else { added + size });
        if self.added.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count).is_ok_and(is_due) {
            self.trim();
        }
        let _ = self.write(digest, bytes);
    }

    fn write(&self, digest: &Digest, bytes: &[u8]) -> io::Result<()> {
        let shard = self.shard(digest);
        let mut draft = NamedTempFile::new_in(&shard)
            .or_else(|_| fs::create_dir_all(&shard).and_then(|()| NamedTempFile::new_in(&shard)))?;
        draft.write_all(bytes)?;
        draft.persist(self.path(digest)).map(drop).map_err(|error| error.error)
    }

    fn trim(&self) {
        let shards = list(&self.directory).unwrap_or_default();
        let describe = |path: PathBuf| {
            let stat = path.metadata().ok()?;
            Some((stat.modified().ok()?, stat.blocks() * 512, path))
        };
        let mut files: Vec<_> =
            shards.iter().flat_map(|shard| list(shard)).flatten().filter_map(describe).collect();
        files.sort_unstable_by_key(|(used, ..)| std::cmp::Reverse(*used));
        let mut total = 0;
        for (_, size, path) in files {
            total += size;
            if total > self.limit / 4 * 3 {
                let _ = fs::remove_file(path);
            }
        }
    }

    fn shard(&self, digest: &Digest) -> PathBuf {
        self.directory.join(format!("{digest:.2}"))
    }

    fn path(&self, digest: &Digest) -> PathBuf {
        self.shard(digest).join(digest.to_string())
    }
}
