//! Reads an upper directory, and copies the files that have changed.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{BufWriter, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, SeekFrom, openat, seek};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::merge::{Tree, drop_bookkeeping};
use super::{COPIES, Known, Scan, check_size, owners};
use crate::error::Context;
use crate::import::directory::{XATTR_MAX, attributes, open, special_kind};
use crate::inode::{Inode, Kind, Name, Span};
use crate::{CHUNK_SIZE, Result};

/// What errors call the directory. Its real path is a descriptor's.
const UPPER: &str = "a sandbox's files";

/// The upper directory of a container that stands still.
pub struct Upper<'a> {
    /// The directory.
    pub directory: OwnedFd,
    /// The host's id for the container's root, from which its other ids count.
    pub first_id: u32,
    /// Whether a file is open for writing. If so, it can change through a mapping without a sign.
    pub is_being_written: &'a dyn Fn(&File) -> bool,
}

/// A file with the same stamp has the same content.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stamp {
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

/// Where a regular file of the upper directory gets its content.
pub struct Source {
    /// `None` if the previous layer has it.
    pub copy: Option<Vec<Piece>>,
    /// `None` if it could change and keep its stamp.
    pub stamp: Option<Stamp>,
}

/// Up to a chunk of a file, from the start of a block.
pub struct Piece {
    pub offset: u64,
    pub in_copies: u64,
    pub len: usize,
}

impl Upper<'_> {
    /// Lists it, and copies the files that are not `known` to an unnamed file in `scratch_dir`.
    /// It follows no link, and takes two descriptors at any depth.
    pub fn scan(self, known: &Known, scratch_dir: &Path) -> Result<Scan> {
        let copies = tempfile::tempfile_in(scratch_dir).context("write", Path::new(COPIES))?;
        let now = clock_gettime(ClockId::RealtimeCoarse);
        let mut scanner = Scanner {
            upper: self,
            known,
            began: (now.tv_sec, now.tv_nsec),
            tree: Tree::default(),
            linked: HashMap::new(),
            names: 0,
            metadata_bytes: 0,
            copies: BufWriter::with_capacity(CHUNK_SIZE, &copies),
            copied: 0,
            buffer: vec![0; CHUNK_SIZE.max(XATTR_MAX)],
        };
        scanner.walk()?;
        scanner.copies.flush().context("write", Path::new(COPIES))?;
        let tree = std::mem::take(&mut scanner.tree);
        drop(scanner);
        Ok(Scan { tree, copies })
    }
}

struct Scanner<'a> {
    /// Its directory is the one that is being read.
    upper: Upper<'a>,
    known: &'a Known,
    began: (i64, i64),
    tree: Tree,
    /// The index of each inode that has several names.
    linked: HashMap<u64, usize>,
    names: usize,
    metadata_bytes: usize,
    copies: BufWriter<&'a File>,
    copied: u64,
    buffer: Vec<u8>,
}

impl Scanner<'_> {
    fn walk(&mut self) -> Result<()> {
        let root = self.add(b".")?;
        let mut ancestry = vec![(root, self.names()?)];
        while let Some((parent, unread)) = ancestry.last_mut() {
            let Some(name) = unread.pop() else {
                ancestry.pop();
                self.enter(b"..")?;
                continue;
            };
            let index = self.add(&name)?;
            self.tree.inodes[*parent].children.push((name.clone(), index));
            if self.tree.inodes[index].kind == Kind::Directory {
                self.enter(&name)?;
                ancestry.push((index, self.names()?));
            }
        }
        Ok(())
    }

    fn enter(&mut self, name: &[u8]) -> Result<()> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let next = openat(&self.upper.directory, name, flags, Mode::empty());
        self.upper.directory = next.context("open", Path::new(UPPER))?;
        Ok(())
    }

    fn path(&self, name: &[u8]) -> PathBuf {
        let directory = format!("/proc/self/fd/{}/", self.upper.directory.as_raw_fd());
        std::ffi::OsString::from_vec([directory.as_bytes(), name].concat()).into()
    }

    fn names(&self) -> Result<Vec<Name>> {
        let list =
            |entries: fs::ReadDir| entries.map(|it| Ok(it?.file_name().into_vec())).collect();
        fs::read_dir(self.path(b".")).and_then(list).context("list", Path::new(UPPER))
    }

    /// Returns the index of the entry `name` of the current directory.
    fn add(&mut self, name: &[u8]) -> Result<usize> {
        let (path, index) = (self.path(name), self.tree.inodes.len());
        let stat = fs::symlink_metadata(&path).context("read", Path::new(UPPER))?;
        self.names += 1;
        self.count(name.len())?;
        if stat.nlink() > 1 && !stat.is_dir() {
            let first = *self.linked.entry(stat.ino()).or_insert(index);
            if first != index {
                return Ok(first);
            }
        }

        let mut attributes = attributes(&path, &stat, &mut self.buffer)?;
        drop_bookkeeping(&mut attributes);
        owners::unshift(&mut attributes, self.upper.first_id);
        self.count(attributes.xattrs.iter().map(|(name, value)| name.len() + value.len()).sum())?;
        let kind = match stat.is_file() {
            true => Kind::File(self.add_content(index, &path, &stat)?),
            // A socket is nothing without its server, but may hide a file of the image.
            false => special_kind(&path, &stat)?.unwrap_or(Kind::WHITEOUT),
        };
        if let Kind::Symlink(target) = &kind {
            self.count(target.len())?;
        }
        self.tree.inodes.push(Inode { kind, attributes, children: Vec::new() });
        Ok(index)
    }

    fn count(&mut self, metadata_bytes: usize) -> Result<()> {
        self.metadata_bytes += metadata_bytes;
        check_size(self.names, self.metadata_bytes)
    }

    fn add_content(&mut self, index: usize, path: &Path, stat: &Metadata) -> Result<Span> {
        let size = stat.len();
        let stamp = Stamp { inode: stat.ino(), size, changed: (stat.ctime(), stat.ctime_nsec()) };
        if let Some(&offset) = self.known.0.get(&stamp) {
            self.tree.sources.insert(index, Source { copy: None, stamp: Some(stamp) });
            return Ok(Span { offset, size });
        }
        let file = open(path)?;
        // A change within the clock's present tick would leave the time as it is.
        let is_settled = stamp.changed < self.began && !(self.upper.is_being_written)(&file);
        let source = Source { copy: Some(self.copy(&file)?), stamp: is_settled.then_some(stamp) };
        self.tree.sources.insert(index, source);
        Ok(Span { offset: 0, size })
    }

    fn copy(&mut self, file: &File) -> Result<Vec<Piece>> {
        let (mut pieces, mut end) = (Vec::new(), 0);
        loop {
            let start = match seek(file, SeekFrom::Data(end)) {
                Err(Errno::NXIO) => return Ok(pieces),
                start => start.context("read", Path::new(UPPER))?,
            };
            end = seek(file, SeekFrom::Hole(start)).context("read", Path::new(UPPER))?;
            for offset in (start..end).step_by(CHUNK_SIZE) {
                let len = usize::try_from(end - offset).unwrap_or(CHUNK_SIZE).min(CHUNK_SIZE);
                let bytes = &mut self.buffer[..len];
                file.read_exact_at(bytes, offset).context("read", Path::new(UPPER))?;
                self.copies.write_all(bytes).context("write", Path::new(COPIES))?;
                pieces.push(Piece { offset, in_copies: self.copied, len });
                self.copied += len as u64;
            }
        }
    }
}
