//! Takes in the upper directory that a microVM's agent sends. The guest may have forged any of it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use dsec_protocol::upper::{self, Item};
use rustix::fs::FileType;

use super::merge::drop_bookkeeping;
use super::{COPIES, Changes, check_size};
use crate::error::Context;
use crate::inode::{Attributes, Inode, Kind, Name, Span, Timestamp};
use crate::view::{Files, Sheet};
use crate::{Error, Result, limits};

/// An upper directory, as far as it has come.
pub struct Receiver {
    inodes: Vec<Inode>,
    copies: File,
    /// The length of `copies`, with its holes.
    end: u64,
    /// How many more bytes of content the sandbox's disk could hold.
    room: u64,
    /// The last directory that was named. Each has one name, given right after it came.
    last_named: usize,
    names: usize,
    metadata_bytes: usize,
}

impl Receiver {
    /// The content, at most `disk_size` of it, goes to an unnamed file in `scratch_dir`.
    pub fn new(scratch_dir: &Path, disk_size: u64) -> Result<Self> {
        let copies = tempfile::tempfile_in(scratch_dir).context("write", Path::new(COPIES))?;
        let inodes = Vec::new();
        let (end, last_named, names, metadata_bytes) = Default::default();
        Ok(Self { inodes, copies, end, room: disk_size, last_named, names, metadata_bytes })
    }

    /// Takes the next item.
    pub fn add(&mut self, item: Item) -> Result<()> {
        match item {
            Item::Inode(inode) => self.add_inode(inode),
            Item::Data { offset, bytes } => self.add_data(offset, &bytes),
            Item::Entry { parent, name, inode } => self.add_entry(parent, name.into_vec(), inode),
        }?;
        check_size(self.names.max(self.inodes.len()), self.metadata_bytes)
    }

    /// The whole, once the last item has come.
    pub fn finish(mut self) -> Result<Changes> {
        require(self.is_directory(0))?;
        for Inode { children, .. } in &mut self.inodes {
            children.sort_unstable();
            require(children.windows(2).all(|pair| pair[0].0 != pair[1].0))?;
        }
        self.copies.set_len(self.end).context("write", Path::new(COPIES))?;
        Ok(Changes(Sheet { inodes: self.inodes, files: Files::Layer(Box::new(self.copies)) }))
    }

    fn add_inode(&mut self, inode: upper::Inode) -> Result<()> {
        let upper::Inode { mode, uid, gid, mtime, size, rdev, target, xattrs } = inode;
        let sizes = xattrs.iter().map(|(name, value)| name.len() + value.len());
        self.metadata_bytes += target.len() + sizes.sum::<usize>();
        let mut attributes = Attributes {
            uid,
            gid,
            mtime: Timestamp { seconds: mtime.0, nanoseconds: mtime.1.min(999_999_999) },
            xattrs: xattrs.into_iter().map(|(name, it)| (name.into_vec(), it.into_vec())).collect(),
            ..Attributes::with_mode(mode)
        };
        drop_bookkeeping(&mut attributes);
        let kind = if FileType::from_raw_mode(mode) == FileType::RegularFile {
            let offset = self.end;
            self.end = offset.saturating_add(size);
            limits::check(self.end, limits::CHANGED_BYTES, "bytes of changed files")?;
            Kind::File(Span { offset, size })
        } else {
            // A socket is nothing without its server, but may hide a file of the image.
            Kind::special(mode, rdev, target.into_vec()).unwrap_or(Kind::WHITEOUT)
        };
        self.inodes.push(Inode { kind, attributes, children: Vec::new() });
        Ok(())
    }

    fn add_data(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let Some(Kind::File(span)) = self.inodes.last().map(|inode| &inode.kind) else {
            return require(false);
        };
        let len = bytes.len() as u64;
        require(len > 0 && len <= self.room && offset.saturating_add(len) <= span.size)?;
        self.room -= len;
        self.copies.write_all_at(bytes, span.offset + offset).context("write", Path::new(COPIES))
    }

    fn add_entry(&mut self, parent: usize, name: Name, inode: usize) -> Result<()> {
        let is_name = !matches!(&name[..], b"" | b"." | b"..") && !name.contains(&b'/');
        require(is_name && self.is_directory(parent) && inode < self.inodes.len())?;
        if self.is_directory(inode) {
            require(inode > parent.max(self.last_named))?;
            self.last_named = inode;
        }
        self.names += 1;
        self.metadata_bytes += name.len();
        self.inodes[parent].children.push((name, inode));
        Ok(())
    }

    fn is_directory(&self, index: usize) -> bool {
        self.inodes.get(index).is_some_and(|inode| inode.kind == Kind::Directory)
    }
}

fn require(is_possible: bool) -> Result<()> {
    let why = "the sandbox has sent files that no disk of its could hold";
    is_possible.then_some(()).ok_or_else(|| Error::Damaged(why.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn inode(mode: u32, size: u64) -> Item {
        let (target, xattrs) = Default::default();
        let (uid, gid, mtime, rdev) = Default::default();
        Item::Inode(upper::Inode { mode, uid, gid, mtime, size, rdev, target, xattrs })
    }

    fn receive(items: Vec<Item>) -> Result<Changes> {
        let mut receiver = Receiver::new(&std::env::temp_dir(), 4)?;
        [inode(0o040_755, 0)].into_iter().chain(items).try_for_each(|item| receiver.add(item))?;
        receiver.finish()
    }

    #[test]
    fn only_a_tree_that_fits_the_disk_is_taken() {
        let (directory, file) = (|| inode(0o040_755, 0), || inode(0o100_644, 9));
        let entry = |parent, name: &str, inode| Item::Entry {
            parent,
            name: name.as_bytes().to_vec().into(),
            inode,
        };
        let data = |offset, len| Item::Data { offset, bytes: vec![1; len].into() };
        receive(vec![file(), data(5, 4), entry(0, "a", 1), entry(0, "b", 1)]).unwrap();
        for forged in [
            vec![entry(0, "loop", 0)],
            vec![directory(), entry(0, "a", 1), entry(0, "b", 1)],
            vec![file(), entry(0, "../a", 1)],
            vec![file(), entry(0, "a", 1), entry(0, "a", 1)],
            vec![file(), entry(1, "a", 1)],
            vec![entry(0, "a", 7)],
            vec![file(), data(8, 2)],
            vec![file(), data(0, 5)],
            vec![inode(0o100_644, u64::MAX)],
        ] {
            assert!(receive(forged).is_err());
        }
    }
}
