//! A layer of the shared store, whose data is fetched when it is read, or just before.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::Mutex;

use crate::{Blob, Digest, Result, Store, erofs, lock};

/// How much of a layer is remembered as read: at most 256 MiB.
const MAX_REMEMBERED: usize = 1024;

/// A reader that has gone through this many chunks in a row is fetched ahead of, by as many as it
/// has gone through and at most by [`MAX_AHEAD`].
const STREAK_TO_FOLLOW: usize = 4;
const MAX_AHEAD: usize = 32;
const MAX_STREAKS: usize = 16;

/// Any number of threads may read at once.
pub struct LazyLayer {
    store: Store,
    digest: Digest,
    blob: Blob,
    reads: Mutex<Reads>,
}

/// Chunks are known here by their place in the blob.
#[derive(Default)]
struct Reads {
    /// The last chunk and the length of each run of reads, the latest first.
    streaks: VecDeque<(usize, usize)>,
    seen: HashSet<usize>,
    /// Those that the layer's note may lack, in the order of their first read.
    unsaved: Vec<usize>,
}

impl LazyLayer {
    /// Fetches the layer's list of chunks and all its metadata, which lookups then find in the cache.
    pub fn open(store: &Store, digest: Digest) -> Result<Self> {
        let blob = store.blob(&digest)?;
        let layer = Self { store: store.clone(), digest, blob, reads: Mutex::default() };
        let metadata = erofs::metadata_range(|offset, into| layer.copy(offset, into))?;
        store.fetch(layer.blob.extents_in(metadata))?;
        Ok(layer)
    }

    /// Its length in bytes.
    pub fn size(&self) -> u64 {
        self.blob.size
    }

    /// Starts to fetch what was read of the layer before, on any host.
    pub fn prefetch_earlier_reads(&self) {
        let earlier = self.remembered().into_iter().filter_map(|it| self.blob.extents.get(it));
        self.store.prefetch(&earlier.copied().collect::<Vec<_>>());
    }

    /// Adds what has been read since the last call to what all hosts prefetch. If that grows too
    /// long, what was added longest ago makes room.
    pub fn remember_reads(&self) -> Result<()> {
        let unsaved = std::mem::take(&mut lock(&self.reads).unsaved);
        if unsaved.is_empty() {
            return Ok(());
        }
        let mut chunks = self.remembered();
        let known: HashSet<_> = chunks.iter().copied().collect();
        chunks.extend(unsaved.into_iter().filter(|chunk| !known.contains(chunk)));
        if chunks.len() == known.len() {
            return Ok(());
        }
        chunks.drain(..chunks.len().saturating_sub(MAX_REMEMBERED));
        let note: Vec<_> = chunks.iter().flat_map(|chunk| (*chunk as u64).to_le_bytes()).collect();
        self.store.set_note(&self.digest, &note)
    }

    /// Whether reading `range` would have to wait for the store.
    pub fn lacks(&self, range: Range<u64>) -> bool {
        self.store.lacks(self.blob.extents_in(range))
    }

    /// Fills `into` from `offset`. Beyond its end, the layer reads as zeros.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let extents = &self.blob.extents;
        let first = extents.partition_point(|extent| extent.end() <= offset);
        let needed = self.blob.extents_in(offset..offset + into.len() as u64).len();
        let mut reads = lock(&self.reads);
        let ahead = (first..first + needed).map(|chunk| reads.add(chunk)).max().unwrap_or(0);
        drop(reads);
        let beyond_first = extents.get(first + 1..extents.len().min(first + needed + ahead));
        self.store.prefetch(beyond_first.unwrap_or_default());
        self.copy(offset, into)
    }

    fn copy(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let end = offset + into.len() as u64;
        let index = |distance: u64| usize::try_from(distance).unwrap_or(usize::MAX);
        into.fill(0);
        for extent in self.blob.extents_in(offset..end) {
            let (from, to) = (extent.offset.max(offset), extent.end().min(end));
            let bytes = self.store.read_chunk(extent)?;
            into[index(from - offset)..index(to - offset)]
                .copy_from_slice(&bytes[index(from - extent.offset)..index(to - extent.offset)]);
        }
        Ok(())
    }

    fn remembered(&self) -> Vec<usize> {
        let note = self.store.note(&self.digest).unwrap_or_default();
        let chunks = note.as_chunks().0.iter().take(MAX_REMEMBERED);
        chunks.filter_map(|bytes| u64::from_le_bytes(*bytes).try_into().ok()).collect()
    }
}

impl Reads {
    /// Returns how many of the following chunks are worth fetching now.
    fn add(&mut self, chunk: usize) -> usize {
        if self.streaks.iter().any(|(last, _)| *last == chunk) {
            return 0;
        }
        let continued = self.streaks.iter().position(|(last, _)| last + 1 == chunk);
        let length = continued.and_then(|it| self.streaks.remove(it)).map_or(1, |it| it.1 + 1);
        self.streaks.push_front((chunk, length));
        self.streaks.truncate(MAX_STREAKS);
        // A scan of the whole image says nothing of the next run, and is fetched ahead of anyway.
        if length <= MAX_AHEAD && self.seen.len() < MAX_REMEMBERED && self.seen.insert(chunk) {
            self.unsaved.push(chunk);
        }
        if length < STREAK_TO_FOLLOW { 0 } else { length.min(MAX_AHEAD) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reader_that_goes_straight_on_is_fetched_ahead_of() {
        let mut reads = Reads::default();
        let ahead = [7, 90, 8, 8, 50, 9, 10, 30, 11].map(|chunk| reads.add(chunk));
        assert_eq!(ahead, [0, 0, 0, 0, 0, 0, 4, 0, 5]);
    }

    #[test]
    fn a_long_scan_is_not_remembered() {
        let mut reads = Reads::default();
        assert_eq!((0..100).map(|chunk| reads.add(chunk)).max(), Some(MAX_AHEAD));
        assert_eq!(reads.unsaved, Vec::from_iter(0..MAX_AHEAD));
    }
}
