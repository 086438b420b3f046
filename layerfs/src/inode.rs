//! A file as the importers describe it and the EROFS writer stores it.

use std::collections::BTreeMap;

use rustix::fs::FileType;

/// A file name or path. Linux takes any bytes, so these are not strings.
pub type Name = Vec<u8>;

#[derive(Clone, Debug, Default)]
pub struct Attributes {
    /// The low 12 bits of a mode.
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Timestamp,
    pub xattrs: BTreeMap<Name, Vec<u8>>,
}

impl Attributes {
    /// Owned by root and dated at the epoch, so that what we make up is reproducible.
    pub fn with_mode(mode: u32) -> Self {
        Self { permissions: (mode & 0o7777) as u16, ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timestamp {
    pub seconds: i64,
    pub nanoseconds: u32,
}

impl Timestamp {
    pub fn modified(stat: &impl std::os::unix::fs::MetadataExt) -> Self {
        Self { seconds: stat.mtime(), nanoseconds: stat.mtime_nsec().try_into().unwrap_or(0) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Directory,
    File(Span),
    Symlink(Name),
    CharDevice(Device),
    BlockDevice(Device),
    Fifo,
}

impl Kind {
    /// How overlayfs marks a name as deleted.
    pub const WHITEOUT: Self = Self::CharDevice(Device { major: 0, minor: 0 });

    /// That of anything but a regular file. `None` for a socket and for a whiteout.
    pub fn special(mode: u32, rdev: u64, target: Name) -> Option<Self> {
        let device = Device { major: rustix::fs::major(rdev), minor: rustix::fs::minor(rdev) };
        let kind = match FileType::from_raw_mode(mode) {
            FileType::Directory => Self::Directory,
            FileType::Symlink => Self::Symlink(target),
            FileType::CharacterDevice => Self::CharDevice(device),
            FileType::BlockDevice => Self::BlockDevice(device),
            FileType::Fifo => Self::Fifo,
            _ => return None,
        };
        Some(kind).filter(|kind| *kind != Self::WHITEOUT)
    }
}

/// Where a file's content lies in its layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub offset: u64,
    pub size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

/// One element of a layer's inode table, which starts with the root.
#[derive(Clone, Debug)]
pub struct Inode {
    pub kind: Kind,
    pub attributes: Attributes,
    /// A directory's names, each with its index in the table.
    pub children: Vec<(Name, usize)>,
}

impl Inode {
    /// The index of the entry `name`, in a directory whose names are in order.
    pub fn child(&self, name: &[u8]) -> Option<usize> {
        let position = self.children.binary_search_by(|(other, _)| other[..].cmp(name)).ok()?;
        Some(self.children[position].1)
    }
}

/// A name as it appears in a message.
pub fn quoted(name: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&name[..name.len().min(200)]))
}
