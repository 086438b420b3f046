//! A set of page numbers.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::memory::usize_from;

const WORDS_PER_LEAF: u64 = 32;
type Leaf = [u64; usize_from(WORDS_PER_LEAF)];

/// A bitmap with only the leaves that are in use. Its cost follows what it holds, and whatever a
/// guest does it stays near one bit a page.
#[derive(Default)]
pub struct PageSet(BTreeMap<u64, Leaf>);

impl PageSet {
    pub fn contains(&self, page: u64) -> bool {
        let (word, bit) = (page / 64, page % 64);
        let leaf = self.0.get(&(word / WORDS_PER_LEAF));
        leaf.is_some_and(|leaf| leaf[usize_from(word % WORDS_PER_LEAF)] >> bit & 1 == 1)
    }

    pub fn insert(&mut self, Range { mut start, end }: Range<u64>) {
        while start < end {
            let count = (end - start).min(64 - start % 64);
            self.insert_word(start / 64, u64::MAX >> (64 - count) << (start % 64));
            start += count;
        }
    }

    /// Adds a bitmap whose first bit is the page `first`, a multiple of 64.
    pub fn insert_bitmap(&mut self, first: u64, bitmap: &[u64]) {
        for (word, bits) in (first / 64..).zip(bitmap).filter(|(_, bits)| **bits != 0) {
            self.insert_word(word, *bits);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (index, leaf) in &other.0 {
            let ours = self.0.entry(*index).or_default();
            ours.iter_mut().zip(leaf).for_each(|(ours, theirs)| *ours |= theirs);
        }
    }

    /// In ascending order, each as long as it can be.
    pub fn runs(&self) -> impl Iterator<Item = Range<u64>> {
        let words = self.0.iter().flat_map(|(index, leaf)| (index * WORDS_PER_LEAF..).zip(leaf));
        let mut pieces = words.flat_map(|(word, bits)| runs_in(word * 64, *bits)).peekable();
        std::iter::from_fn(move || {
            let mut run = pieces.next()?;
            while let Some(next) = pieces.next_if(|next| next.start == run.end) {
                run.end = next.end;
            }
            Some(run)
        })
    }

    fn insert_word(&mut self, word: u64, bits: u64) {
        self.0.entry(word / WORDS_PER_LEAF).or_default()[usize_from(word % WORDS_PER_LEAF)] |= bits;
    }
}

fn runs_in(first: u64, mut bits: u64) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        let start = bits.trailing_zeros();
        let end = start + bits.checked_shr(start)?.trailing_ones();
        bits &= u64::MAX.checked_shl(end).unwrap_or(0);
        Some(first + u64::from(start)..first + u64::from(end))
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut set, mut model) = (PageSet::default(), BTreeSet::new());
        for _ in 0..100 {
            let start = random.u64(..20_000);
            let run = start..start + random.u64(..200);
            set.insert(run.clone());
            model.extend(run);
        }
        assert!(set.runs().flatten().eq(model.iter().copied()));
        assert!(set.runs().is_sorted_by(|run, next| run.end < next.start));
        assert!((0..21_000).all(|page| set.contains(page) == model.contains(&page)));
    }
}
