//! Which pool each part of an image comes from.
//!
//! A pool is named after a snapshot, and holds nothing but that snapshot's bytes. So a descendant
//! may map, and fill, any part of it that has not changed since.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use dsec_layerfs::Digest;
use serde::{Deserialize, Serialize};

use crate::{PAGE, ranges};

/// Each run costs system calls at every restore, and kernel memory in every clone.
const MAX_ZERO_RUNS: usize = 32;
const MAX_INHERITED_RUNS: usize = 32;
const MAX_ANCESTORS: usize = 7;
const MIN_RUN: u64 = 1 << 20;

/// Of the memory, and of the disk. Both together fit in one file on ext4.
const MAX_SIZE: u64 = 4 << 40;

/// How to map a snapshot: long runs of zeros as anonymous memory, long runs that an ancestor has too
/// from that one's pool, and the rest from its own. That is at most 129 mappings of 8 pools.
///
/// A guest that writes to zeros in a pool has to wait for the pager, and then to copy them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    memory_size: u64,
    disk_size: u64,
    /// In ascending order, without overlaps.
    segments: Vec<Segment>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub range: Range<u64>,
    /// The snapshot's own pool is 0, and its ancestors' follow.
    pub pool: usize,
}

impl Layout {
    /// The most pools that one clone maps.
    pub const MAX_POOLS: usize = MAX_ANCESTORS + 1;

    /// Lays out an image that is zeros outside `data`, and equals an ancestor in each of `unchanged`.
    /// Also returns the ancestors whose pools it uses.
    pub(crate) fn plan(
        memory_size: u64,
        disk_size: u64,
        data: &[Range<u64>],
        unchanged: impl Iterator<Item = (Range<u64>, Digest)>,
    ) -> (Self, Vec<Digest>) {
        let whole = 0..memory_size + disk_size;
        let zeros = ranges::subtract(whole.clone(), data).map(|run| (run, ()));
        let zeros = longest(zeros, MAX_ZERO_RUNS).into_iter().map(|(run, ())| run).collect();
        let zeros = ranges::union(zeros);

        let inherited = unchanged
            .flat_map(|(run, pool)| ranges::subtract(run, &zeros).map(move |run| (run, pool)));
        let inherited = longest(inherited, MAX_INHERITED_RUNS);
        let ancestors = most_useful(&inherited);
        let mut segments = Vec::new();
        for (range, ancestor) in inherited {
            let index = ancestors.iter().position(|kept| *kept == ancestor);
            segments.extend(index.map(|index| Segment { range, pool: index + 1 }));
        }

        let taken =
            ranges::union(segments.iter().map(|it| it.range.clone()).chain(zeros).collect());
        segments.extend(ranges::subtract(whole, &taken).map(|range| Segment { range, pool: 0 }));
        segments.sort_by_key(|segment| segment.range.start);
        (Self { memory_size, disk_size, segments }, ancestors)
    }

    /// The bytes of RAM, with which the image starts.
    pub fn memory_size(&self) -> u64 {
        self.memory_size
    }

    /// The bytes of disk, which follow the RAM.
    pub fn disk_size(&self) -> u64 {
        self.disk_size
    }

    pub(crate) fn size(&self) -> u64 {
        self.memory_size + self.disk_size
    }

    pub(crate) fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// The parts of `range` that come from a pool.
    pub(crate) fn segments_in(&self, range: Range<u64>) -> impl Iterator<Item = Segment> {
        let first = self.segments.partition_point(|segment| segment.range.end <= range.start);
        (self.segments[first..].iter())
            .map(move |it| Segment { range: ranges::overlap(&it.range, &range), pool: it.pool })
            .take_while(|segment| !segment.range.is_empty())
    }

    /// Whether it describes whole pages of a possible image, from that many `pools`.
    pub(crate) fn is_valid(&self, pools: usize) -> bool {
        let fits = |Segment { range, pool }: &Segment| {
            let is_aligned = range.start.is_multiple_of(PAGE) && range.end.is_multiple_of(PAGE);
            is_aligned && !range.is_empty() && range.end <= self.size() && *pool < pools
        };
        Self::check_sizes(self.memory_size, self.disk_size).is_ok()
            && self.segments.iter().all(fits)
            && self.segments.is_sorted_by(|a, b| a.range.end <= b.range.start)
    }

    pub(crate) fn check_sizes(memory_size: u64, disk_size: u64) -> crate::Result<()> {
        for size in [memory_size, disk_size] {
            if !size.is_multiple_of(PAGE) || size > MAX_SIZE {
                return Err(crate::Error::BadSize(size));
            }
        }
        Ok(())
    }
}

fn longest<T>(runs: impl Iterator<Item = (Range<u64>, T)>, most: usize) -> Vec<(Range<u64>, T)> {
    let mut runs: Vec<_> = runs.filter(|(run, _)| ranges::len(run) >= MIN_RUN).collect();
    runs.sort_by_key(|(run, _)| Reverse(ranges::len(run)));
    runs.truncate(most);
    runs
}

fn most_useful(inherited: &[(Range<u64>, Digest)]) -> Vec<Digest> {
    let mut bytes = BTreeMap::<Digest, u64>::new();
    for (run, ancestor) in inherited {
        *bytes.entry(*ancestor).or_default() += ranges::len(run);
    }
    let mut ancestors: Vec<_> = bytes.keys().copied().collect();
    ancestors.sort_by_key(|ancestor| Reverse(bytes[ancestor]));
    ancestors.truncate(MAX_ANCESTORS);
    ancestors
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scattered_image_with_many_ancestors_has_few_mappings() {
        let run = |index: u64| 4 * index * MIN_RUN..(4 * index + 2) * MIN_RUN;
        let data: Vec<_> = (0..1000).map(run).collect();
        let unchanged = (0..1000).map(|index| (run(index), Digest::of(&index.to_le_bytes())));
        let (layout, ancestors) = Layout::plan(4000 * MIN_RUN, 1 << 40, &data, unchanged);
        assert!(layout.is_valid(Layout::MAX_POOLS) && layout.segments.len() <= 97);
        assert_eq!(ancestors.len(), MAX_ANCESTORS);
        assert_eq!(layout.segments.last().unwrap().range.end, run(999).end);
    }

    #[test]
    fn runs_outside_the_image_within_a_page_or_of_no_pool_are_refused() {
        for (range, pool) in [(0..2 * PAGE, 0), (1..PAGE, 0), (PAGE..PAGE, 0), (0..PAGE, 1)] {
            let segments = vec![Segment { range, pool }];
            assert!(!Layout { memory_size: PAGE, disk_size: 0, segments }.is_valid(1));
        }
    }
}
