//! The layer server's file system: one directory of read-only files, each named by its inode number.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, UNIX_EPOCH};
use std::{io, thread};

use dsec_layerfs::{Digest, LazyLayer, Store};
use dsec_protocol::{Error, Result};
use dsec_snapshot::{DiskReader, Snapshot};
use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen,
    Request,
};

use super::Wanted;
use super::readers::Readers;
use super::server::Duty;
use crate::{IntoCallError, lock};

/// Nothing here ever changes.
const FOREVER: Duration = Duration::from_secs(u32::MAX as u64);

/// The kernel's default of 12 would let a few slow reads hold up every sandbox.
const READS_AT_ONCE: u16 = 1024;

/// A burst of reads is followed by one write to the store, not one each.
const REMEMBER_AFTER: Duration = Duration::from_secs(1);

/// How much of a snapshot's files is fetched beyond a read.
const SNAPSHOT_AHEAD: u64 = 1 << 20;

/// Cloning is cheap.
#[derive(Clone)]
pub struct Files(Arc<Inner>);

struct Inner {
    store: Store,
    readers: Arc<Readers>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// A number is never given to other content, so the kernel may keep what it has cached.
    numbers: HashMap<Digest, u64>,
    offered: HashMap<u64, Weak<Served>>,
    /// Once for each time that it is open.
    open: HashMap<u64, Vec<Arc<Served>>>,
}

pub struct Served {
    pub number: u64,
    digest: Digest,
    source: Source,
    is_remembering: AtomicBool,
    _duty: Duty,
}

enum Source {
    Layer(LazyLayer),
    Snapshot(Snapshot),
}

impl Files {
    pub fn new(store: Store, readers: Arc<Readers>) -> Self {
        Self(Arc::new(Inner { store, readers, table: Mutex::default() }))
    }

    /// Makes a file that lasts while the result does, or while it is open.
    pub fn offer(&self, wanted: &Wanted, prefetch: bool, duty: Duty) -> Result<Arc<Served>> {
        let store = &self.0.store;
        let (digest, source) = match wanted {
            Wanted::Layer(digest) => match lock(&self.0.table).find(digest) {
                Some(served) => return Ok(served),
                None => (*digest, None),
            },
            Wanted::Snapshot(name) => {
                let missing = || Error::platform(format!("{name} is missing from the store"));
                let snapshot = Snapshot::open(store, name).or_fail()?.ok_or_else(missing)?;
                (snapshot.digest(), Some(Source::Snapshot(snapshot)))
            }
        };
        // Its image was just seen, so a layer that is missing is no mistake of the user's.
        let layer = || LazyLayer::open(store, digest).map(Source::Layer).map_err(Error::platform);
        let source = source.map_or_else(layer, Ok)?;

        let mut table = lock(&self.0.table);
        if let Some(served) = table.find(&digest) {
            return Ok(served);
        }
        let next = INodeNo::ROOT.0 + 1 + table.numbers.len() as u64;
        let number = *table.numbers.entry(digest).or_insert(next);
        let is_remembering = AtomicBool::new(false);
        let served = Arc::new(Served { number, digest, source, is_remembering, _duty: duty });
        table.offered.insert(number, Arc::downgrade(&served));
        if prefetch {
            served.in_background(|_, layer| layer.prefetch_earlier_reads());
        }
        Ok(served)
    }

    fn get(&self, number: u64) -> Option<Arc<Served>> {
        lock(&self.0.table).offered.get(&number)?.upgrade()
    }

    fn fill(&self, served: &Arc<Served>, offset: u64, size: u32) -> Result<Vec<u8>> {
        let length = served.size().saturating_sub(offset).min(size.into());
        let mut bytes = vec![0; length.try_into().unwrap_or(0)];
        let (store, range) = (&self.0.store, offset..offset + length);
        let must_wait = match &served.source {
            Source::Layer(layer) => layer.lacks(range),
            Source::Snapshot(snapshot) => {
                let disk = DiskReader::new(snapshot, store);
                store.prefetch(&disk.extents(range.start..range.end + SNAPSHOT_AHEAD));
                store.lacks(&disk.extents(range))
            }
        };
        let mut read = || match &served.source {
            Source::Layer(layer) => layer.read_at(offset, &mut bytes).or_fail(),
            Source::Snapshot(it) => {
                DiskReader::new(it, store).read_at(offset, &mut bytes).or_fail()
            }
        };
        if must_wait { self.0.readers.wait_for(served.digest, read) } else { read() }?;
        if !served.is_remembering.swap(true, Ordering::Relaxed) {
            served.in_background(|served, layer| {
                thread::sleep(REMEMBER_AFTER);
                served.is_remembering.store(false, Ordering::Relaxed);
                // A failure only makes some later run slower.
                let _ = layer.remember_reads();
            });
        }
        Ok(bytes)
    }
}

impl Table {
    fn find(&self, digest: &Digest) -> Option<Arc<Served>> {
        self.offered.get(self.numbers.get(digest)?)?.upgrade()
    }
}

impl Served {
    fn size(&self) -> u64 {
        match &self.source {
            Source::Layer(layer) => layer.size(),
            Source::Snapshot(snapshot) => snapshot.layout().disk_size(),
        }
    }

    /// Does `work` if this is a layer, and if a thread can be had.
    fn in_background(self: &Arc<Self>, work: fn(&Self, &LazyLayer)) {
        let served = self.clone();
        let _ = thread::Builder::new().spawn(move || {
            if let Source::Layer(layer) = &served.source {
                work(&served, layer);
            }
        });
    }
}

fn attributes(ino: INodeNo, size: u64) -> FileAttr {
    FileAttr {
        ino,
        size,
        blocks: size / 512,
        atime: UNIX_EPOCH,
        mtime: UNIX_EPOCH,
        ctime: UNIX_EPOCH,
        crtime: UNIX_EPOCH,
        kind: if ino == INodeNo::ROOT { FileType::Directory } else { FileType::RegularFile },
        perm: 0o500,
        nlink: 1,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}

impl Filesystem for Files {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let _ = config.set_max_background(READS_AT_ONCE);
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match name.to_str().and_then(|name| self.get(name.parse().ok()?)) {
            Some(it) => {
                reply.entry(&FOREVER, &attributes(INodeNo(it.number), it.size()), Generation(0))
            }
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.get(ino.0).map(|served| served.size()).or((ino == INodeNo::ROOT).then_some(0)) {
            Some(size) => reply.attr(&FOREVER, &attributes(ino, size)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn open(&self, _: &Request, ino: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let Some(served) = self.get(ino.0) else { return reply.error(Errno::ENOENT) };
        lock(&self.0.table).open.entry(ino.0).or_default().push(served);
        reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_NOFLUSH);
    }

    fn release(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        reply.ok();
        lock(&self.0.table).open.get_mut(&ino.0).map(Vec::pop);
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Some(served) = self.get(ino.0) else { return reply.error(Errno::EIO) };
        let (files, reader) = (self.clone(), request.pid());
        // It is handed over only once a thread exists, since a reply that is dropped is an error.
        let (hand_over, handed) = std::sync::mpsc::channel::<ReplyData>();
        let answer = move |reply: ReplyData| match files.fill(&served, offset, size) {
            Ok(bytes) => reply.data(&bytes),
            Err(error) => {
                files.0.readers.blame(reader, served.digest, &error.message);
                reply.error(Errno::EIO);
            }
        };
        let in_thread = answer.clone();
        match thread::Builder::new().spawn(move || handed.recv().map(in_thread)) {
            Ok(_) => drop(hand_over.send(reply)),
            Err(_) => answer(reply),
        }
    }
}
