//! Lists of ranges that ascend and do not overlap.

use std::ops::Range;

/// What `holes` leave of `whole`.
pub fn subtract(whole: Range<u64>, holes: &[Range<u64>]) -> impl Iterator<Item = Range<u64>> {
    let Range { mut start, end } = whole;
    let holes = &holes[holes.partition_point(|hole| hole.end <= start)..];
    let holes = holes.iter().take_while(move |hole| hole.start < end).cloned();
    (holes.chain(std::iter::once(end..end)))
        .map(move |hole| std::mem::replace(&mut start, hole.end)..hole.start)
        .filter(|rest| !rest.is_empty())
}

/// Empty, if they have nothing in common.
pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// Sorts `ranges`, and joins those that touch.
pub fn union(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    ranges
}

pub fn len(range: &Range<u64>) -> u64 {
    range.end - range.start
}
