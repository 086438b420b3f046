//! Sends what a microVM's workload has written, for a commit. It follows no link, and takes two
//! descriptors at any depth.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use dsec_protocol::frame;
use dsec_protocol::mux::{MAX_DATA, Outlet, Stream};
use dsec_protocol::upper::{Inode, Item};
use rustix::fs::{Mode, OFlags, SeekFrom, lgetxattr, llistxattr, openat, seek};
use rustix::io::Errno;
use serde_bytes::ByteBuf;

/// Linux's bound on both a list of xattr names and one value.
const XATTR_MAX: usize = 64 << 10;

pub async fn send(root: &OwnedFd, output: &Outlet) -> io::Result<()> {
    let mut sender = Sender {
        directory: root.try_clone()?,
        output,
        unsent: Vec::new(),
        buffer: vec![0; XATTR_MAX],
        inodes: 0,
        linked: HashMap::new(),
    };
    let mut ancestry = vec![(sender.send_inode(".".as_ref()).await?.0, sender.names()?)];
    while let Some((parent, unread)) = ancestry.last_mut() {
        let Some(name) = unread.pop() else {
            ancestry.pop();
            sender.enter("..".as_ref())?;
            continue;
        };
        let (inode, is_directory) = sender.send_inode(name.as_ref()).await?;
        sender
            .put(&Item::Entry { parent: *parent, name: name.clone().into_vec().into(), inode })
            .await?;
        if is_directory {
            sender.enter(name.as_ref())?;
            ancestry.push((inode, sender.names()?));
        }
    }
    sender.flush().await
}

struct Sender<'a> {
    /// The one that is being read.
    directory: OwnedFd,
    output: &'a Outlet,
    unsent: Vec<u8>,
    buffer: Vec<u8>,
    inodes: usize,
    /// The number of each inode that has several names.
    linked: HashMap<u64, usize>,
}

impl Sender<'_> {
    fn enter(&mut self, name: &Path) -> io::Result<()> {
        self.directory = self.open(name, OFlags::DIRECTORY)?;
        Ok(())
    }

    fn open(&self, name: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        Ok(openat(
            &self.directory,
            name,
            flags | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?)
    }

    fn path(&self, name: &Path) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.directory.as_raw_fd())).join(name)
    }

    fn names(&self) -> io::Result<Vec<OsString>> {
        fs::read_dir(self.path(".".as_ref()))?.map(|entry| Ok(entry?.file_name())).collect()
    }

    /// Returns the number of the entry `name` of the current directory, and whether it is a directory.
    async fn send_inode(&mut self, name: &Path) -> io::Result<(usize, bool)> {
        let (path, number) = (self.path(name), self.inodes);
        let stat = fs::symlink_metadata(&path)?;
        if stat.nlink() > 1 && !stat.is_dir() {
            let first = *self.linked.entry(stat.ino()).or_insert(number);
            if first != number {
                return Ok((first, false));
            }
        }
        self.inodes += 1;
        let inode = self.describe(&path, &stat)?;
        self.put(&Item::Inode(inode)).await?;
        if stat.is_file() {
            self.send_content(&self.open(name, OFlags::NONBLOCK)?.into(), stat.len()).await?;
        }
        Ok((number, stat.is_dir()))
    }

    fn describe(&mut self, path: &Path, stat: &Metadata) -> io::Result<Inode> {
        let target = if stat.is_symlink() { fs::read_link(path)? } else { PathBuf::new() };
        let length = llistxattr(path, &mut self.buffer[..])?;
        let names = self.buffer[..length].to_vec();
        let read = |name: &[u8]| {
            let length = lgetxattr(path, name, &mut self.buffer[..])?;
            Ok((ByteBuf::from(name), ByteBuf::from(&self.buffer[..length])))
        };
        let xattrs = names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(read);
        Ok(Inode {
            mode: stat.mode(),
            uid: stat.uid(),
            gid: stat.gid(),
            mtime: (stat.mtime(), stat.mtime_nsec().try_into().unwrap_or(0)),
            size: stat.len(),
            rdev: stat.rdev(),
            target: target.into_os_string().into_vec().into(),
            xattrs: xattrs.collect::<io::Result<_>>()?,
        })
    }

    async fn send_content(&mut self, file: &File, size: u64) -> io::Result<()> {
        let mut end = 0;
        while end < size {
            let start = match seek(file, SeekFrom::Data(end)) {
                Err(Errno::NXIO) => break,
                start => start?,
            };
            end = seek(file, SeekFrom::Hole(start))?.min(size);
            for offset in (start..end).step_by(MAX_DATA) {
                let length = usize::try_from(end - offset).unwrap_or(MAX_DATA).min(MAX_DATA);
                let mut bytes = vec![0; length];
                file.read_exact_at(&mut bytes, offset)?;
                self.put(&Item::Data { offset, bytes: bytes.into() }).await?;
            }
        }
        Ok(())
    }

    async fn put(&mut self, item: &Item) -> io::Result<()> {
        self.unsent.extend(frame::encode(item)?);
        if self.unsent.len() >= MAX_DATA { self.flush().await } else { Ok(()) }
    }

    async fn flush(&mut self) -> io::Result<()> {
        let unsent = std::mem::take(&mut self.unsent);
        self.output.send(Stream::Stdout, &unsent).await.map_err(io::Error::other)
    }
}
