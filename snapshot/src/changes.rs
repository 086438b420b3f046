//! The pages that a machine has changed, as its VMM reports them.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{Error, PAGE, Result, varint};

/// Runs of 4 KiB pages, at two or three bytes a run. They are checked when they are used.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    memory: Runs,
    freed: Runs,
    disk: Runs,
}

/// For each run, the pages before it that are not in the set, and then its length.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Runs(ByteBuf);

/// [`Changes`] that fit an image, as offsets in it.
pub(crate) struct Checked {
    pub memory: Vec<Range<u64>>,
    pub freed: Vec<Range<u64>>,
    pub disk: Vec<Range<u64>>,
}

impl Changes {
    /// Each argument gives ascending runs of page numbers: RAM that may have been written, RAM whose
    /// content the guest has given up, and blocks of the disk that were written or discarded. A page
    /// that is both written and freed counts as written.
    pub fn new(
        memory: impl IntoIterator<Item = Range<u64>>,
        freed: impl IntoIterator<Item = Range<u64>>,
        disk: impl IntoIterator<Item = Range<u64>>,
    ) -> Self {
        Self { memory: Runs::new(memory), freed: Runs::new(freed), disk: Runs::new(disk) }
    }

    pub(crate) fn check(&self, memory_size: u64, disk_size: u64) -> Result<Checked> {
        let within = |runs: &Runs, part| runs.offsets_in(part).ok_or(Error::BadChanges);
        Ok(Checked {
            memory: within(&self.memory, 0..memory_size)?,
            freed: within(&self.freed, 0..memory_size)?,
            disk: within(&self.disk, memory_size..memory_size + disk_size)?,
        })
    }
}

impl Runs {
    fn new(runs: impl IntoIterator<Item = Range<u64>>) -> Self {
        let (mut bytes, mut end) = (Vec::new(), 0);
        for run in runs.into_iter().filter(|run| !run.is_empty()) {
            // Out of order, this gives a gap that no image has room for.
            varint::put(&mut bytes, run.start.wrapping_sub(end));
            varint::put(&mut bytes, run.end - run.start);
            end = run.end;
        }
        Self(bytes.into())
    }

    fn offsets_in(&self, part: Range<u64>) -> Option<Vec<Range<u64>>> {
        let (mut bytes, mut position, mut runs) = (&self.0[..], part.start, Vec::new());
        while !bytes.is_empty() {
            let mut advance = || {
                position = position.checked_add(varint::take(&mut bytes)?.checked_mul(PAGE)?)?;
                Some(position).filter(|position| *position <= part.end)
            };
            runs.push(Some(advance()?..advance()?).filter(|run| !run.is_empty())?);
        }
        Some(runs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_other_page_of_4_gib_takes_a_mebibyte() {
        let changes = Changes::new((0..1 << 19).map(|run| 2 * run..2 * run + 1), [], []);
        assert_eq!(changes.memory.0.len(), 1 << 20);
        assert_eq!(changes.check(4 << 30, 0).unwrap().memory.len(), 1 << 19);
    }

    #[test]
    fn any_bytes_give_ascending_runs_within_the_image_or_an_error() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let bytes: Vec<_> = (0..random.usize(..12)).map(|_| random.u8(..)).collect();
            let runs = Runs(bytes.into()).offsets_in(PAGE..500 * PAGE).unwrap_or_default();
            assert!(runs.is_sorted_by(|a, b| a.end <= b.start));
            assert!(runs.iter().all(|run| PAGE <= run.start && run.end <= 500 * PAGE));
        }
    }
}
