//! Which file holds each byte of a disk.

use std::ops::Range;

use super::ring::FileIndex;

/// In ascending order, without overlap.
#[derive(Default)]
pub struct Extents(Vec<(Range<u64>, FileIndex)>);

/// What a disk holds from some position on, and for how long.
pub enum Run {
    File { file: FileIndex, offset: u64, len: u64 },
    Zeros { len: u64 },
}

impl Extents {
    pub fn push(&mut self, range: Range<u64>, file: FileIndex) {
        self.0.push((range, file));
    }

    pub fn at(&self, position: u64) -> Run {
        match self.0.get(self.0.partition_point(|(range, _)| range.end <= position)) {
            Some((range, file)) if range.start <= position => {
                Run::File { file: *file, offset: position - range.start, len: range.end - position }
            }
            Some((next, _)) => Run::Zeros { len: next.start - position },
            None => Run::Zeros { len: u64::MAX },
        }
    }
}
