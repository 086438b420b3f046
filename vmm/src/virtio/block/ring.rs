//! Disk I/O through an io_uring, straight to and from guest memory.
//!
//! Seccomp does not see what goes through a ring, so the ring is restricted before it is enabled:
//! four operations, on its own table of files.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use io_uring::opcode::{Fallocate, Fsync, Readv, Writev};
use io_uring::register::Restriction;
use io_uring::types::{Fixed, FsyncFlags};
use io_uring::{IoUring, squeue};

use crate::memory::{Ram, usize_from};
use crate::virtio::buffers::Buffers;

/// The most operations in flight. More wait in the guest's queue.
const DEPTH: u32 = 32;
/// The most kernel threads that may do blocking work for the ring. They exist only on demand.
const WORKERS: u32 = 4;
const REGISTER_FILES_UPDATE: u8 = 6;

#[derive(Clone, Copy)]
pub struct FileIndex(u32);

pub struct Operation {
    pub action: Action,
    pub file: FileIndex,
    pub offset: u64,
}

pub enum Action {
    Read { len: usize },
    Write { len: usize },
    Sync,
    PunchHole { len: u64 },
}

/// Whoever starts an operation, and owns the memory that it reads or fills.
pub trait HasBuffers {
    fn buffers(&self) -> &Buffers;
}

/// An operation that the kernel may be working on, with all that it points to.
struct InFlight<T> {
    owner: T,
    _vectors: Vec<libc::iovec>,
    _ram: Ram,
}

// SAFETY: the vectors point into guest RAM, which belongs to no thread.
unsafe impl<T: Send> Send for InFlight<T> {}

pub struct Ring<T> {
    ring: IoUring,
    files: u32,
    /// Indexed by an operation's user data.
    slots: Vec<Option<InFlight<T>>>,
}

impl<T> Ring<T> {
    pub fn new(max_files: u32) -> io::Result<Self> {
        let ring: IoUring = IoUring::builder().setup_r_disabled().build(DEPTH)?;
        let setup = ring.submitter();
        setup.register_files(&vec![-1; usize_from(max_files.into())])?;
        setup.register_iowq_max_workers(&mut [WORKERS; 2])?;
        setup.register_restrictions(&mut [
            Restriction::sqe_op(Readv::CODE),
            Restriction::sqe_op(Writev::CODE),
            Restriction::sqe_op(Fsync::CODE),
            Restriction::sqe_op(Fallocate::CODE),
            Restriction::sqe_flags_required(squeue::Flags::FIXED_FILE.bits()),
            Restriction::register_op(REGISTER_FILES_UPDATE),
        ])?;
        setup.register_enable_rings()?;
        Ok(Self { ring, files: 0, slots: Vec::new() })
    }

    /// The ring keeps the file open by itself.
    pub fn add_file(&mut self, file: &File) -> io::Result<FileIndex> {
        self.ring.submitter().register_files_update(self.files, &[file.as_raw_fd()])?;
        self.files += 1;
        Ok(FileIndex(self.files - 1))
    }

    pub fn has_room(&self) -> bool {
        self.slots.iter().flatten().count() < usize_from(DEPTH.into())
    }

    pub fn is_idle(&self) -> bool {
        self.slots.iter().all(Option::is_none)
    }

    /// Queues an operation for the next `submit`. There must be room.
    pub fn start(&mut self, Operation { action, file, offset }: Operation, owner: T)
    where
        T: HasBuffers,
    {
        let len = if let Action::Read { len } | Action::Write { len } = action { len } else { 0 };
        let vectors: Vec<_> = (owner.buffers().peek(len))
            .map(|it| libc::iovec {
                iov_base: it.ptr_guard_mut().as_ptr().cast(),
                iov_len: it.len(),
            })
            .collect();
        let (file, count) = (Fixed(file.0), u32::try_from(vectors.len()).unwrap_or(0));
        let entry = match action {
            Action::Read { .. } => {
                // Now, since even a read that fails or is abandoned may have written something.
                owner.buffers().mark_written(len);
                Readv::new(file, vectors.as_ptr(), count).offset(offset).build()
            }
            Action::Write { .. } => {
                Writev::new(file, vectors.as_ptr(), count).offset(offset).build()
            }
            Action::Sync => Fsync::new(file).flags(FsyncFlags::DATASYNC).build(),
            Action::PunchHole { len } => {
                let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
                Fallocate::new(file, len).offset(offset).mode(mode).build()
            }
        };
        let slot = self.slots.iter().position(Option::is_none).unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        let ram = owner.buffers().ram().clone();
        self.slots[slot] = Some(InFlight { owner, _vectors: vectors, _ram: ram });
        // SAFETY: the slot keeps the vectors, and the RAM that they point into, until the
        // operation's completion is seen, even if the ring is dropped.
        let pushed = unsafe { self.ring.submission().push(&entry.user_data(slot as u64)) };
        pushed.expect("the submission queue holds as many entries as may be in flight");
    }

    /// Hands queued operations to the kernel, and says whether there were any.
    pub fn submit(&mut self) -> io::Result<bool> {
        let any = !self.ring.submission().is_empty();
        if any {
            self.enter(0)?;
        }
        Ok(any)
    }

    /// Blocks until something has completed. The ring must not be idle.
    pub fn wait(&mut self) -> io::Result<()> {
        self.enter(1)
    }

    fn enter(&self, completions: usize) -> io::Result<()> {
        loop {
            match self.ring.submit_and_wait(completions) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map(drop),
            }
        }
    }

    /// An operation's owner, and the number of bytes that it moved.
    pub fn take_completed(&mut self) -> Option<(T, io::Result<usize>)> {
        let entry = self.ring.completion().next()?;
        let owner = self.slots.get_mut(usize_from(entry.user_data()))?.take()?.owner;
        let result = entry.result();
        Some((owner, usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))))
    }

    /// Waits for all operations, and drops their results.
    pub fn abandon_all(&mut self) {
        while !self.is_idle() && self.wait().is_ok() {
            self.take_completed();
        }
    }
}

impl<T> AsFd for Ring<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        self.abandon_all();
        // If the wait failed, the kernel may yet write to these buffers.
        self.slots.drain(..).flatten().for_each(std::mem::forget);
    }
}
