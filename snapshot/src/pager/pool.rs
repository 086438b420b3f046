//! One snapshot's memory, as far as any clone has needed it.

use std::fs::{File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use dsec_layerfs::{Blob, Digest, Extent, Store};
use rustix::fs::{FallocateFlags, fallocate};

use super::lock;
use crate::error::Context;
use crate::mapping::Inlet;
use crate::{CHUNK, Result, Snapshot, sparse, to_usize};

const FILL_LOCKS: usize = 16;

/// A sparse file that all clones of a snapshot map. Each page is a hole or the snapshot's own.
#[derive(Debug)]
pub struct Pool {
    path: PathBuf,
    file: File,
    inlet: Inlet,
    store: Store,
    memory: Arc<Blob>,
    /// Clones of one snapshot run in step. Racing would be safe, but would unpack a chunk for each.
    filling: [Mutex<()>; FILL_LOCKS],
}

impl Pool {
    pub(super) fn open(path: &Path, store: &Store, snapshot: &Snapshot) -> Result<Self> {
        const ACTION: &str = "open a memory pool";
        let memory = Arc::clone(snapshot.memory());
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).mode(0o600).open(path);
        let file = file.context(ACTION)?;
        file.set_len(memory.size).context(ACTION)?;
        let inlet = Inlet::new(&file, memory.size)?;
        let (path, store) = (path.to_owned(), store.clone());
        let pool = Self { path, file, inlet, store, memory, filling: Default::default() };
        pool.discard_bad_chunks().context(ACTION)?;
        Ok(pool)
    }

    /// A descriptor for one clone to map. The pool counts as in use while it or its mapping lasts.
    pub fn read_only(&self) -> Result<File> {
        let file = File::open(&self.path).context("open a memory pool")?;
        file.lock_shared().context("lock a memory pool")?;
        Ok(file)
    }

    /// How much of the host's memory the pool takes.
    pub fn resident_bytes(&self) -> u64 {
        // Nothing can make fstat fail on an open tmpfs file.
        resident_bytes(&self.file).unwrap_or(0)
    }

    pub(super) fn size(&self) -> u64 {
        self.memory.size
    }

    /// Sees that the page at `offset` is present, and returns the range of its chunk.
    pub(super) fn fill(&self, offset: u64) -> Result<Range<u64>> {
        const ACTION: &str = "fill a memory pool";
        let chunk = self.chunk_at(offset);
        let _filling = lock(&self.filling[to_usize(offset / CHUNK) % FILL_LOCKS]);
        // Ask the file: an earlier pager may have filled it, and a trim may have emptied it.
        if sparse::next_data(&self.file, offset).context(ACTION)? != Some(offset) {
            let bytes = match self.extent_at(offset) {
                Some(extent) => self.store.read_chunk(extent)?,
                None => vec![0; to_usize(chunk.end - chunk.start)],
            };
            self.inlet.fill(chunk.start, &bytes).context(ACTION)?;
        }
        Ok(chunk)
    }

    /// A VMM that dies while no pager holds its userfaultfd can leave a page of zeros in the pool.
    fn discard_bad_chunks(&self) -> io::Result<()> {
        for start in sparse::chunks_with_data(&self.file, self.size())? {
            let Some(extent) = self.extent_at(start) else { continue };
            if Digest::of(&sparse::read_chunk(&self.file, self.size(), start)?) != extent.chunk {
                punch_hole(&self.file, self.chunk_at(start))?;
            }
        }
        Ok(())
    }

    fn chunk_at(&self, offset: u64) -> Range<u64> {
        let start = offset / CHUNK * CHUNK;
        start..self.size().min(start + CHUNK)
    }

    fn extent_at(&self, offset: u64) -> Option<&Extent> {
        self.memory.extents_in(offset..offset + 1).first()
    }
}

/// Empties the pool at `path` and returns the bytes freed, unless a clone has it.
///
/// A mapping keeps the lock that [`Pool::read_only`] took, so this also knows of the clones that a
/// restarted daemon has yet to adopt.
pub(super) fn empty_if_unmapped(path: &Path) -> io::Result<Option<u64>> {
    let file = File::options().write(true).open(path)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Ok(None),
        Err(TryLockError::Error(error)) => return Err(error),
    }
    let resident = resident_bytes(&file)?;
    if resident > 0 {
        punch_hole(&file, 0..file.metadata()?.len())?;
    }
    Ok(Some(resident))
}

/// Unlike truncating, this leaves clones the pages that they have written.
fn punch_hole(file: &File, range: Range<u64>) -> io::Result<()> {
    let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(fallocate(file, mode, range.start, range.end - range.start)?)
}

fn resident_bytes(file: &File) -> io::Result<u64> {
    Ok(file.metadata()?.blocks() * 512)
}
