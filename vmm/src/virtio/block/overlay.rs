//! The writable disk as changes to a snapshot's: a block is in the file once the guest has written
//! or discarded it, and until then in the mapping of the snapshot.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::changes::PageSet;
use crate::layout::PAGE;
use crate::memory::{Ram, usize_from};

pub struct Overlay {
    ram: Ram,
    file: File,
    /// Blocks beyond the snapshot's disk are in the file too.
    in_file: PageSet,
    changed: PageSet,
}

/// Where the next bytes of a read are.
pub enum Source<'a> {
    Snapshot(&'a [u8]),
    File { len: u64 },
}

impl Overlay {
    pub fn new(ram: Ram, file: File, capacity: u64) -> Self {
        let mut changed = PageSet::default();
        // No snapshot has what the file holds beyond its disk.
        changed.insert(ram.saved_disk().len() as u64 / PAGE..capacity.div_ceil(PAGE));
        Self { ram, file, in_file: PageSet::default(), changed }
    }

    /// The source of as much of the start of `range` as has the same one.
    pub fn source(&self, range: Range<u64>) -> Source<'_> {
        let is_saved = self.is_saved(range.start / PAGE);
        let other = blocks(&range).find(|block| self.is_saved(*block) != is_saved);
        let end = other.map_or(range.end, |block| block * PAGE);
        if is_saved {
            Source::Snapshot(&self.ram.saved_disk()[usize_from(range.start)..usize_from(end)])
        } else {
            Source::File { len: end - range.start }
        }
    }

    /// Moves the blocks of `range`, which is about to be overwritten, to the file.
    pub fn claim(&mut self, range: Range<u64>) -> io::Result<()> {
        // A sector is smaller than a block, so the blocks at the ends may keep some of their bytes.
        for edge in [range.start, range.end].into_iter().filter(|edge| !edge.is_multiple_of(PAGE)) {
            let block = edge / PAGE;
            if self.is_saved(block) {
                let saved = &self.ram.saved_disk()[usize_from(block * PAGE)..][..usize_from(PAGE)];
                self.file.write_all_at(saved, block * PAGE)?;
                self.in_file.insert(block..block + 1);
            }
        }
        self.in_file.insert(blocks(&range));
        self.changed.insert(blocks(&range));
        Ok(())
    }

    pub fn take_changes(&mut self) -> PageSet {
        std::mem::take(&mut self.changed)
    }

    fn is_saved(&self, block: u64) -> bool {
        block < self.ram.saved_disk().len() as u64 / PAGE && !self.in_file.contains(block)
    }
}

fn blocks(range: &Range<u64>) -> Range<u64> {
    range.start / PAGE..range.end.div_ceil(PAGE)
}
