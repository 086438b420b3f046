//! Reads back the inodes of a layer that this crate wrote.

use std::collections::HashMap;
use std::ops::Range;

use super::format::{BLOCK, INODE_SIZE, INODE_SLOT, SUPERBLOCK_OFFSET, field};
use super::metadata::ROOT_NID;
use super::{directory, format, xattr};
use crate::inode::{Attributes, Device, Inode, Kind, Span, Timestamp};
use crate::{Error, Result};

/// A layer's inodes, with the root first and each directory's names in order.
#[derive(Default)]
pub struct Listing {
    pub inodes: Vec<Inode>,
    pub metadata_offset: u64,
}

fn malformed() -> Error {
    Error::Corrupt("a layer".into())
}

/// Where a layer has its metadata. `read_at` fills a buffer from an offset of the layer.
pub fn metadata_range<E: From<Error>>(
    read_at: impl FnOnce(u64, &mut [u8]) -> Result<(), E>,
) -> Result<Range<u64>, E> {
    let mut superblock = [0; 128];
    read_at(SUPERBLOCK_OFFSET, &mut superblock)?;
    Ok(format::metadata_range(&superblock).ok_or_else(malformed)?)
}

pub fn read<E: From<Error>>(
    mut read_at: impl FnMut(u64, &mut [u8]) -> Result<(), E>,
) -> Result<Listing, E> {
    let range = metadata_range(&mut read_at)?;
    let mut bytes = vec![0; format::narrow(range.end - range.start)?];
    read_at(range.start, &mut bytes)?;
    let inodes = Metadata { bytes: &bytes, start: range.start }.inodes().ok_or_else(malformed)?;
    Ok(Listing { inodes, metadata_offset: range.start })
}

struct Metadata<'a> {
    bytes: &'a [u8],
    /// Where it is in the layer.
    start: u64,
}

impl Metadata<'_> {
    fn inodes(&self) -> Option<Vec<Inode>> {
        let (mut inodes, mut nids) = (Vec::new(), vec![u64::from(ROOT_NID)]);
        let mut indexes = HashMap::from([(nids[0], 0)]);
        while let Some(nid) = nids.get(inodes.len()) {
            let (mut inode, entries) = self.inode(*nid)?;
            for entry in entries.iter().filter(|entry| !matches!(entry.name, b"." | b"..")) {
                let index = *indexes.entry(entry.nid).or_insert_with(|| {
                    nids.push(entry.nid);
                    nids.len() - 1
                });
                inode.children.push((entry.name.to_vec(), index));
            }
            inodes.push(inode);
        }
        Some(inodes)
    }

    /// The inverse of [`format::InodeRecord::encode`], and a directory's entries.
    fn inode(&self, nid: u64) -> Option<(Inode, Vec<directory::Entry<'_>>)> {
        let at = usize::try_from(nid).ok()?.checked_mul(INODE_SLOT)?;
        let (record, rest) = self.bytes.get(at..)?.split_at_checked(INODE_SIZE)?;
        let short = |at| field(record, at).map(u16::from_le_bytes);
        let word = |at| field(record, at).map(u32::from_le_bytes);
        let (xattrs, inline) = rest.split_at_checked(xattr::size(short(2)?))?;
        let (is_inline, mode, block) = (short(0)? >> 1 != 0, short(4)?, word(16)?);
        let offset = u64::from(block) * BLOCK as u64;
        let size = u64::from_le_bytes(field(record, 8)?);
        let content = || {
            let in_blocks =
                || self.bytes.get(usize::try_from(offset.checked_sub(self.start)?).ok()?..);
            (if is_inline { inline } else { in_blocks()? }).get(..usize::try_from(size).ok()?)
        };
        let device =
            Device { major: block >> 8 & 0xfff, minor: block & 0xff | block >> 12 & !0xff };

        let (kind, entries) = match mode & 0o170_000 {
            0o100_000 => (Kind::File(Span { offset, size }), Vec::new()),
            0o040_000 => (Kind::Directory, directory::decode(content()?)?),
            0o120_000 => (Kind::Symlink(content()?.to_vec()), Vec::new()),
            0o020_000 => (Kind::CharDevice(device), Vec::new()),
            0o060_000 => (Kind::BlockDevice(device), Vec::new()),
            0o010_000 => (Kind::Fifo, Vec::new()),
            _ => return None,
        };
        let seconds = i64::from_le_bytes(field(record, 32)?);
        let attributes = Attributes {
            uid: word(24)?,
            gid: word(28)?,
            mtime: Timestamp { seconds, nanoseconds: word(40)? },
            xattrs: xattr::decode(xattrs)?,
            ..Attributes::with_mode(mode.into())
        };
        Some((Inode { kind, attributes, children: Vec::new() }, entries))
    }
}
