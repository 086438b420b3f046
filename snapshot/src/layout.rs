//! Which parts of a snapshot's memory come from its pool.

use std::cmp::Reverse;
use std::ops::Range;

use dsec_layerfs::Blob;
use serde::{Deserialize, Serialize};

use crate::PAGE;

/// Each run costs system calls at every restore, and kernel memory in every clone.
const MAX_ZERO_RUNS: usize = 32;
const MIN_ZERO_RUN: u64 = 1 << 20;

/// How to map a snapshot's memory: long runs of zeros as anonymous memory, the rest from the pool.
///
/// A guest that writes to zeros in the pool has to wait for the pager, and then to copy them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    size: u64,
    pooled: Vec<Range<u64>>,
}

impl Layout {
    pub(crate) fn of(memory: &Blob) -> Self {
        let data = memory.extents.iter().map(|extent| extent.offset..extent.end());
        let mut zeros = gaps(data, memory.size);
        zeros.retain(|run| run.end - run.start >= MIN_ZERO_RUN);
        zeros.sort_by_key(|run| Reverse(run.end - run.start));
        zeros.truncate(MAX_ZERO_RUNS);
        zeros.sort_by_key(|run| run.start);
        Self { size: memory.size, pooled: gaps(zeros, memory.size) }
    }

    /// The length of the memory in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The runs to map from the pool, or `None` if they are not whole pages within the memory.
    pub(crate) fn pooled(&self) -> Option<&[Range<u64>]> {
        let fits = |run: &Range<u64>| {
            let is_aligned = run.start.is_multiple_of(PAGE) && run.end.is_multiple_of(PAGE);
            is_aligned && run.start < run.end && run.end <= self.size
        };
        self.pooled.iter().all(fits).then_some(&self.pooled)
    }
}

/// What the ascending `runs` leave of `0..size`.
fn gaps(runs: impl IntoIterator<Item = Range<u64>>, size: u64) -> Vec<Range<u64>> {
    let mut covered = 0;
    let runs = runs.into_iter().chain(std::iter::once(size..size));
    let gaps = runs.map(|run| std::mem::replace(&mut covered, run.end)..run.start);
    gaps.filter(|gap| !gap.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use dsec_layerfs::{Digest, Extent};

    use super::*;
    use crate::CHUNK;

    fn pooled_chunks(size: u64, with_data: impl IntoIterator<Item = u64>) -> Vec<Range<u64>> {
        let len = CHUNK.try_into().unwrap();
        let extent = |index| Extent { offset: index * CHUNK, len, chunk: Digest::of(b"") };
        let extents = with_data.into_iter().map(extent).collect();
        let layout = Layout::of(&Blob { size: size * CHUNK, extents });
        layout.pooled().unwrap().iter().map(|run| run.start / CHUNK..run.end / CHUNK).collect()
    }

    #[test]
    fn short_runs_of_zeros_stay_in_the_pool() {
        assert_eq!(pooled_chunks(100, [1, 3, 50]), [0..4, 50..51]);
    }

    #[test]
    fn blank_memory_needs_no_pool() {
        assert_eq!(pooled_chunks(100, []), []);
    }

    #[test]
    fn scattered_memory_keeps_only_its_longest_runs_of_zeros() {
        let pooled = pooled_chunks(20_000, (0..1000).map(|index| index * 10));
        assert_eq!(pooled.len(), MAX_ZERO_RUNS);
        assert_eq!(pooled.last().unwrap().end, 9991);
    }

    #[test]
    fn runs_outside_the_memory_or_within_a_page_are_refused() {
        for run in [0..2 * PAGE, 1..PAGE, PAGE..PAGE] {
            assert_eq!(Layout { size: PAGE, pooled: vec![run] }.pooled(), None);
        }
    }
}
