//! The fixed records of the on-disk format, as in Linux's `fs/erofs/erofs_fs.h`.

use std::ops::Range;

use crate::inode::{Attributes, Device, Kind};
use crate::{Digest, Error, Result};

const BLOCK_BITS: u8 = 12;
pub const BLOCK: usize = 1 << BLOCK_BITS;
pub const SUPERBLOCK_OFFSET: u64 = 1024;
/// An inode's number, its nid, is its offset in the metadata in these units.
pub const INODE_SLOT: usize = 32;
pub const INODE_SIZE: usize = 64;

const MAGIC: u32 = 0xE0F5_E1E2;
const FEATURE_COMPAT_MTIME: u32 = 2;
/// The form of inode that has 32-bit owners, a 64-bit size and its own mtime.
const INODE_EXTENDED: u16 = 1;

pub struct Superblock {
    pub root_nid: u16,
    pub inodes: u64,
    pub size: u64,
    pub metadata_offset: u64,
    /// The source of the UUID. overlayfs turns `xino` off if its layers have null or equal ones.
    pub identity: Digest,
}

impl Superblock {
    /// Every field after the UUID is zero: we use no feature that a kernel could lack.
    pub fn encode(&self) -> Result<Vec<u8>> {
        Ok([
            &MAGIC.to_le_bytes()[..],
            &[0; 4], // checksum
            &FEATURE_COMPAT_MTIME.to_le_bytes(),
            &[BLOCK_BITS, 0],
            &self.root_nid.to_le_bytes(),
            &self.inodes.to_le_bytes(),
            &[0; 12], // build time
            &block_number(self.size)?.to_le_bytes(),
            &block_number(self.metadata_offset)?.to_le_bytes(),
            &[0; 4], // shared xattrs
            &self.identity.as_bytes()[..16],
        ]
        .concat())
    }
}

/// Where the metadata is, in a layer with this `superblock`.
pub fn metadata_range(superblock: &[u8]) -> Option<Range<u64>> {
    let word = |at| field(superblock, at).map(u32::from_le_bytes);
    let [end, start] = [word(36)?, word(40)?].map(|block| u64::from(block) << BLOCK_BITS);
    (word(0)? == MAGIC && start < end).then_some(start..end)
}

/// The `N` bytes at `offset` of a record.
pub fn field<const N: usize>(record: &[u8], offset: usize) -> Option<[u8; N]> {
    record.get(offset..)?.first_chunk().copied()
}

/// Where an inode's content is.
#[derive(Clone, Copy)]
pub enum Location {
    /// In whole blocks, from this offset in the layer.
    Blocks(u64),
    /// Straight after the inode and its xattrs, within the same block.
    Inline,
}

pub struct InodeRecord<'a> {
    pub kind: &'a Kind,
    pub attributes: &'a Attributes,
    pub serial: usize,
    pub links: u32,
    pub size: u64,
    pub location: Location,
    pub xattr_words: u16,
}

impl InodeRecord<'_> {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let Attributes { permissions, uid, gid, mtime, .. } = self.attributes;
        let (layout, first_block): (u16, u32) = match self.location {
            Location::Blocks(offset) => (0, block_number(offset)?),
            Location::Inline => (2, 0),
        };
        let block_or_device = match self.kind {
            Kind::CharDevice(device) | Kind::BlockDevice(device) => device_number(*device),
            _ => first_block,
        };
        Ok([
            &(INODE_EXTENDED | layout << 1).to_le_bytes()[..],
            &self.xattr_words.to_le_bytes(),
            &(type_codes(self.kind).0 | permissions).to_le_bytes(),
            &[0; 2],
            &self.size.to_le_bytes(),
            &block_or_device.to_le_bytes(),
            &narrow::<u32>(self.serial)?.to_le_bytes(),
            &uid.to_le_bytes(),
            &gid.to_le_bytes(),
            &mtime.seconds.to_le_bytes(),
            &mtime.nanoseconds.to_le_bytes(),
            &self.links.to_le_bytes(),
            &[0; 16],
        ]
        .concat())
    }
}

/// The type as a mode spells it, and as a directory entry does.
pub fn type_codes(kind: &Kind) -> (u16, u8) {
    match kind {
        Kind::File(_) => (0o100_000, 1),
        Kind::Directory => (0o040_000, 2),
        Kind::CharDevice(_) => (0o020_000, 3),
        Kind::BlockDevice(_) => (0o060_000, 4),
        Kind::Fifo => (0o010_000, 5),
        Kind::Symlink(_) => (0o120_000, 7),
    }
}

/// Fits a number into its field. The import limits keep every one of them in range.
pub fn narrow<T>(number: impl TryInto<T>) -> Result<T> {
    number.try_into().map_err(|_| Error::Invalid("a layer is too large for EROFS; split it".into()))
}

fn block_number(offset: u64) -> Result<u32> {
    narrow(offset >> BLOCK_BITS)
}

/// The kernel's `new_encode_dev`.
fn device_number(Device { major, minor }: Device) -> u32 {
    (minor & 0xff) | (major & 0xfff) << 8 | (minor & !0xff) << 12
}
