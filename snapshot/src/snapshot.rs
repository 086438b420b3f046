//! Saving a machine to the store, and opening it again.

use std::fs::File;
use std::sync::Arc;
use std::{panic, thread};

use dsec_layerfs::{Blob, Digest, ErrorKind, Extent, Store, Transaction};

use crate::error::Context;
use crate::manifest::{Manifest, Refusal};
use crate::{CHUNK, Error, Layout, PAGE, Result, WorkingSet, sparse, to_usize};

/// Saving is hashing and compression. More threads than this would take cores from the sandboxes.
const MAX_SAVING_THREADS: usize = 4;

/// The manifest, the memory and the state. A working set, if there is one, is pinned after them.
const OWN_BLOBS: usize = 3;

/// A saved machine: its memory, and bytes of state that mean nothing to this crate.
#[derive(Clone, Debug)]
pub struct Snapshot {
    digest: Digest,
    memory: Arc<Blob>,
    layout: Layout,
    state: Arc<[u8]>,
    working_set: Option<WorkingSet>,
}

impl Snapshot {
    /// Saves `memory` and `state` durably, in place of any snapshot of that name.
    pub fn save(store: &Store, name: &str, memory: &File, state: &[u8]) -> Result<Self> {
        let writer = store.writer()?;
        let memory = add_memory(&writer, memory)?;
        let manifest = Manifest::new(writer.add_blob(&memory)?, writer.add_bytes(state)?);
        let digest =
            writer.add_bytes(&manifest.encode().context("write a snapshot's manifest")?)?;
        writer.pin(&pin(name), &[digest, manifest.memory, manifest.state])?;
        Ok(Self::new(digest, memory, state))
    }

    /// The snapshot saved as `name`, if there is one. Its memory is not read until a clone needs it.
    pub fn open(store: &Store, name: &str) -> Result<Option<Self>> {
        Self::load(store, name).map_err(|error| match error {
            Error::Store(cause) if cause.kind() != ErrorKind::Io => damaged(name, cause),
            error => error,
        })
    }

    /// Keeps `working_set` with this snapshot, which is saved as `name`. Its digest stays the same.
    pub fn save_working_set(
        &self,
        store: &Store,
        name: &str,
        working_set: &WorkingSet,
    ) -> Result<()> {
        let pinned = store.pinned(&pin(name))?.filter(|blobs| blobs.first() == Some(&self.digest));
        let mut blobs = pinned.ok_or_else(|| damaged(name, "it was replaced or removed"))?;
        let json = serde_json::to_vec(working_set).context("write a working set")?;
        let writer = store.writer()?;
        blobs.truncate(OWN_BLOBS);
        blobs.push(writer.add_bytes(&json)?);
        Ok(writer.pin(&pin(name), &blobs)?)
    }

    /// The names of all snapshots in `store`.
    pub fn names(store: &Store) -> Result<Vec<String>> {
        let prefix = pin("");
        Ok(store.pins()?.iter().filter_map(|pin| Some(pin.strip_prefix(&prefix)?.into())).collect())
    }

    /// Removes the snapshot if it is there. End its clones first: they page in from the store.
    pub fn remove(store: &Store, name: &str) -> Result<()> {
        Ok(store.unpin(&pin(name))?)
    }

    /// The hash of all that the snapshot holds.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// What a VMM needs to map the memory.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The state that was saved with the memory.
    pub fn state(&self) -> &[u8] {
        &self.state
    }

    /// The working set that it had when it was opened.
    pub fn working_set(&self) -> Option<&WorkingSet> {
        self.working_set.as_ref()
    }

    /// Whole pages, in which each extent is exactly one aligned chunk.
    pub(crate) fn memory(&self) -> &Arc<Blob> {
        &self.memory
    }

    fn new(digest: Digest, memory: Blob, state: &[u8]) -> Self {
        Self {
            digest,
            layout: Layout::of(&memory),
            memory: memory.into(),
            state: state.into(),
            working_set: None,
        }
    }

    fn load(store: &Store, name: &str) -> Result<Option<Self>> {
        let Some(blobs) = store.pinned(&pin(name))? else { return Ok(None) };
        let digest = *blobs.first().ok_or_else(|| damaged(name, "it has no manifest"))?;
        let manifest = Manifest::decode(&read_blob(store, &digest)?).map_err(|why| match why {
            Refusal::Malformed(cause) => damaged(name, cause),
            Refusal::TooNew(version) => Error::TooNew { name: name.to_owned(), version },
        })?;

        let memory = store.blob(&manifest.memory)?;
        let is_one_chunk = |extent: &Extent| {
            let end = memory.size.min(extent.offset.saturating_add(CHUNK));
            extent.offset.is_multiple_of(CHUNK) && extent.end() == end
        };
        if !is_whole_pages(memory.size) || !memory.extents.iter().all(is_one_chunk) {
            return Err(damaged(name, "its memory is not cut into aligned chunks"));
        }
        let working_set = blobs.get(OWN_BLOBS).map(|blob| read_blob(store, blob)).transpose()?;
        Ok(Some(Self {
            working_set: working_set.and_then(|json| serde_json::from_slice(&json).ok()),
            ..Self::new(digest, memory, &read_blob(store, &manifest.state)?)
        }))
    }
}

fn add_memory(writer: &Transaction, memory: &File) -> Result<Blob> {
    const ACTION: &str = "read the guest's saved memory";
    let size = memory.metadata().context(ACTION)?.len();
    if !is_whole_pages(size) {
        return Err(Error::NotWholePages(size));
    }
    let add = |starts: &[u64]| -> Result<Vec<Extent>> {
        let add_one = |start: &u64| {
            let bytes = sparse::read_chunk(memory, size, *start).context(ACTION)?;
            Ok(writer.add_chunk(*start, &bytes)?)
        };
        starts.iter().map(add_one).filter_map(Result::transpose).collect()
    };

    let starts = sparse::chunks_with_data(memory, size).context(ACTION)?;
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_SAVING_THREADS);
    thread::scope(|scope| {
        let shares = starts.chunks(starts.len().div_ceil(threads).max(1));
        let spawn = |share| thread::Builder::new().spawn_scoped(scope, move || add(share));
        let mut extents = Vec::new();
        for thread in shares.map(spawn).collect::<Vec<_>>() {
            let joined = thread.context("start a thread")?.join();
            extents.extend(joined.unwrap_or_else(|panic| panic::resume_unwind(panic))?);
        }
        Ok(Blob { size, extents })
    })
}

fn read_blob(store: &Store, digest: &Digest) -> Result<Vec<u8>> {
    let blob = store.blob(digest)?;
    let mut bytes = vec![0; to_usize(blob.size)];
    for extent in &blob.extents {
        let range = to_usize(extent.offset)..to_usize(extent.end());
        bytes[range].copy_from_slice(&store.read_chunk(extent)?);
    }
    Ok(bytes)
}

fn is_whole_pages(size: u64) -> bool {
    size > 0 && size.is_multiple_of(PAGE)
}

fn pin(name: &str) -> String {
    format!("snapshot/{name}")
}

fn damaged(name: &str, reason: impl ToString) -> Error {
    Error::Damaged { name: name.to_owned(), reason: reason.to_string() }
}
