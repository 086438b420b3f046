//! Snapshots whose disk the daemon reads and writes itself, with no machine or pager in between.

use std::fs::File;
use std::mem;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use dsec_layerfs::{CHUNK_SIZE, Digest, Extent, Store};

use crate::capture::Stager;
use crate::error::Context;
use crate::page_map::{Addition, Content};
use crate::snapshot::Increment;
use crate::{Layout, PAGE, PAGE_SIZE, Result, Snapshot, is_zero, ranges, to_usize};

/// Reads a snapshot's disk.
pub struct DiskReader<'a> {
    snapshot: &'a Snapshot,
    store: &'a Store,
    /// The chunk that was read last.
    cached: (Option<usize>, Vec<u8>),
}

impl<'a> DiskReader<'a> {
    /// Every chunk that it reads from `store` is checked.
    pub fn new(snapshot: &'a Snapshot, store: &'a Store) -> Self {
        Self { snapshot, store, cached: Default::default() }
    }

    /// Fills `into` from `offset`. Beyond its end, the disk reads as zeros.
    pub fn read_at(&mut self, offset: u64, mut into: &mut [u8]) -> Result<()> {
        let mut position = self.snapshot.layout().memory_size() + offset;
        while !into.is_empty() {
            let most = into.len();
            let up_to = |end: u64| to_usize(end - position).min(most);
            let len = match self.snapshot.map().at(position) {
                Content::Zeros(zeros) => {
                    into[..up_to(zeros.end)].fill(0);
                    up_to(zeros.end)
                }
                Content::Run(run) => {
                    let len = up_to(run.range.end);
                    let part = run.part(position..position + len as u64);
                    into[..len].copy_from_slice(part.of(self.chunk(run.chunk)?));
                    len
                }
            };
            (into, position) = (&mut into[len..], position + len as u64);
        }
        Ok(())
    }

    /// The chunks that `range` of the disk needs.
    pub fn extents(&self, range: Range<u64>) -> Vec<Extent> {
        let (map, start) = (self.snapshot.map(), self.snapshot.layout().memory_size());
        let (mut position, mut extents) = (start + range.start, Vec::new());
        while position < (start + range.end).min(self.snapshot.layout().size()) {
            position = match map.at(position) {
                Content::Zeros(zeros) => zeros.end,
                Content::Run(run) => {
                    extents.push(map.chunks()[run.chunk].extent());
                    run.range.end
                }
            };
        }
        extents.dedup();
        extents
    }

    /// Makes the empty `file` a sparse copy of a snapshot that has no memory.
    pub fn copy_to(mut self, file: &File) -> Result<()> {
        const ACTION: &str = "unpack a snapshot's files";
        let snapshot = self.snapshot;
        file.set_len(snapshot.layout().size()).context(ACTION)?;
        for chunk in 0..snapshot.map().chunks().len() {
            let bytes = self.chunk(chunk)?;
            for run in snapshot.map().runs_of(chunk) {
                file.write_all_at(run.of(bytes), run.range.start).context(ACTION)?;
            }
        }
        Ok(())
    }

    fn chunk(&mut self, index: usize) -> Result<&[u8]> {
        if self.cached.0 != Some(index) {
            self.snapshot.read_chunk(
                self.store,
                &self.snapshot.map().chunks()[index],
                |bytes| {
                    self.cached = (Some(index), bytes.to_vec());
                    Ok(())
                },
            )?;
        }
        Ok(&self.cached.1)
    }
}

/// The child of a snapshot that has no memory, in the making. It adds only the pages that differ.
pub struct Revision<'a> {
    parent: DiskReader<'a>,
    stager: Stager<'a>,
    /// The pages that were written as the parent has them.
    same: Vec<Range<u64>>,
    /// The chunk that is being filled: the places of its pages, and their bytes.
    pending: (Vec<u64>, Vec<u8>),
    increment: Increment,
}

impl<'a> Revision<'a> {
    /// Pages beyond 256 MiB wait in an unnamed file in the directory `spill`.
    pub fn new(parent: &'a Snapshot, store: &'a Store, spill: &'a Path) -> Self {
        Self {
            parent: DiskReader::new(parent, store),
            stager: Stager::new(spill),
            same: Vec::new(),
            pending: Default::default(),
            increment: Increment::default(),
        }
    }

    /// Writes whole pages. Each write lies after the one before.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut before = [0; PAGE_SIZE];
        for (place, page) in (offset..).step_by(PAGE_SIZE).zip(bytes.chunks_exact(PAGE_SIZE)) {
            if is_zero(page) {
                continue;
            }
            // A page that the store has lost is simply added again.
            if self.parent.read_at(place, &mut before).is_ok() && page == before {
                match self.same.last_mut() {
                    Some(run) if run.end == place => run.end += PAGE,
                    _ => self.same.push(place..place + PAGE),
                }
                continue;
            }
            self.pending.0.push(place);
            self.pending.1.extend_from_slice(page);
            if self.pending.1.len() == CHUNK_SIZE {
                self.cut()?;
            }
        }
        Ok(())
    }

    /// A disk of at least `size` bytes that holds what was written, the parent's pages in `kept`,
    /// and otherwise zeros. For `keep`, see [`crate::Capture::finish`].
    pub fn finish(mut self, size: u64, kept: &[Range<u64>], keep: &[Digest]) -> Result<Snapshot> {
        self.cut()?;
        let parent = self.parent.snapshot;
        let disk_size = size.max(parent.layout().disk_size());
        Layout::check_sizes(0, disk_size)?;
        let unchanged = ranges::union([kept, &self.same].concat());
        let changed = ranges::subtract(0..disk_size, &unchanged).collect();
        parent.child(Increment { disk_size, changed, ..self.increment }, &[], keep)
    }

    fn cut(&mut self) -> Result<()> {
        let (pages, bytes) = mem::take(&mut self.pending);
        if !pages.is_empty() {
            let digest = Digest::of(&bytes);
            self.increment.staged.push((digest, Arc::new(self.stager.stage(bytes)?)));
            self.increment.additions.push(Addition { digest, pages });
        }
        Ok(())
    }
}
