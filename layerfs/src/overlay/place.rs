//! Gives each changed file its blocks: those that it had, if it still fits.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::merge::Tree;
use crate::erofs::{BLOCK, Listing};
use crate::inode::{Inode, Kind, Span};
use crate::{Error, Result, limits};

const BLOCK_SIZE: u64 = BLOCK as u64;

pub struct Layout {
    /// The blocks of the files that have not changed.
    pub kept: Vec<Range<u64>>,
    pub metadata_offset: u64,
}

/// A large file has room to grow by up to a quarter. Blocks that nothing was written to are free.
fn room(size: u64) -> u64 {
    size.next_multiple_of((size.next_power_of_two() / 8).max(BLOCK_SIZE))
}

pub fn assign(tree: &mut Tree, previous: &Listing) -> Result<Layout> {
    let (mut kept, mut changed, mut taken) = (Vec::new(), Vec::new(), BTreeMap::new());
    for (index, inode) in tree.inodes.iter().enumerate() {
        let Kind::File(Span { offset, size: size @ 1.. }) = inode.kind else { continue };
        if tree.sources.get(&index).is_some_and(|source| source.copy.is_some()) {
            changed.push((index, size));
        } else {
            kept.push(offset..offset + size.next_multiple_of(BLOCK_SIZE));
            taken.insert(offset, room(size));
        }
    }

    let namesakes = namesakes(&tree.inodes, &previous.inodes);
    changed.retain(|&(index, size)| {
        let Some(Kind::File(old)) = namesakes[index].map(|it| &it.kind) else { return true };
        let fits = room(size) <= room(old.size) && !taken.contains_key(&old.offset);
        if fits {
            taken.insert(old.offset, room(size));
            tree.inodes[index].kind = Kind::File(Span { offset: old.offset, size });
        }
        !fits
    });

    let mut space = FreeSpace::around(&taken);
    for (index, size) in changed {
        tree.inodes[index].kind = Kind::File(Span { offset: space.take(room(size))?, size });
    }
    // It seldom moves, so most of its blocks stay the same too.
    let metadata_offset = previous.metadata_offset.max(space.end.next_power_of_two());
    Ok(Layout { kept, metadata_offset })
}

/// For each inode, that of the same path in `previous`. Parents come before their children.
fn namesakes<'a>(inodes: &[Inode], previous: &'a [Inode]) -> Vec<Option<&'a Inode>> {
    let mut namesakes = vec![None; inodes.len()];
    namesakes[0] = previous.first();
    for (index, inode) in inodes.iter().enumerate() {
        let Some(namesake) = namesakes[index] else { continue };
        for (name, child) in &inode.children {
            namesakes[*child] = namesake.child(name).map(|found| &previous[found]);
        }
    }
    namesakes
}

struct FreeSpace {
    /// The length and the offset of each.
    gaps: BTreeSet<(u64, u64)>,
    end: u64,
}

impl FreeSpace {
    fn around(taken: &BTreeMap<u64, u64>) -> Self {
        let mut space = Self { gaps: BTreeSet::new(), end: BLOCK_SIZE };
        for (offset, len) in taken {
            space.gaps.extend((*offset > space.end).then(|| (offset - space.end, space.end)));
            space.end = offset + len;
        }
        space
    }

    fn take(&mut self, len: u64) -> Result<u64> {
        if let Some(&gap @ (gap_len, offset)) = self.gaps.range((len, 0)..).next() {
            self.gaps.remove(&gap);
            self.gaps.extend((gap_len > len).then_some((gap_len - len, offset + len)));
            return Ok(offset);
        }
        self.end += len;
        if self.end > limits::CHANGED_BYTES {
            return Err(Error::Invalid(format!(
                "a snapshot holds at most {} TiB of files, with their holes; \
                 remove the largest from the sandbox",
                limits::CHANGED_BYTES >> 40
            )));
        }
        Ok(self.end - len)
    }
}
