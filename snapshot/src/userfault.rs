//! The userfaultfd system calls, as `linux/userfaultfd.h` defines them.

#![allow(unsafe_code)]

use std::io::IoSliceMut;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{self, Errno, ReadWriteFlags};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::error::Context;
use crate::{Error, PAGE, PAGE_SIZE, Result};

const GROUP: u8 = 0xaa;
const API_VERSION: u64 = 0xaa;
const MODE_MISSING: u64 = 1;
const MODE_WRITE_PROTECT: u64 = 2;
const EVENT_PAGEFAULT: u8 = 0x12;
const MESSAGE_SIZE: usize = 32;
const MESSAGE_ADDRESS: usize = 16;

// Every argument is a structure of 64-bit words, named here in order.
/// Version, features, and the ioctls on offer.
const API: Opcode = opcode::read_write::<[u64; 3]>(GROUP, 0x3f);
/// Start, length, mode, and the ioctls on offer.
const REGISTER: Opcode = opcode::read_write::<[u64; 4]>(GROUP, 0x00);
/// Start and length.
const WAKE: Opcode = opcode::read::<[u64; 2]>(GROUP, 0x02);
/// Destination, source, length, mode, and the bytes done.
const COPY: Opcode = opcode::read_write::<[u64; 5]>(GROUP, 0x03);
/// Start, length, mode, and the bytes done.
const POISON: Opcode = opcode::read_write::<[u64; 4]>(GROUP, 0x08);

/// The descriptor through which one process's missing pages are reported.
#[derive(Debug)]
pub struct Userfault {
    descriptor: OwnedFd,
    exact: bool,
}

impl Userfault {
    /// Opens one for the calling process, and no other: call it after the last `fork` or `exec`.
    ///
    /// It needs root, because it also reports the faults that KVM takes in the kernel.
    pub fn new() -> Result<Self> {
        // SAFETY: The descriptor affects no memory until a range is registered with it.
        let fd = unsafe { userfaultfd(UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK) };
        let this = Self::from(fd.map_err(|errno| Error::NoUserfault(errno.into()))?);
        this.call::<API, 3>(&mut [API_VERSION, 0, 0]).context("set up a userfaultfd")?;
        Ok(this)
    }

    /// Keeps the kernel from mapping a page's neighbours along with it, where it can be kept from
    /// that, so that a [`WorkingSet`](crate::WorkingSet) holds only what was touched.
    #[must_use]
    pub fn exact(self) -> Self {
        Self { exact: true, ..self }
    }

    pub(crate) fn try_clone(&self) -> Result<Self> {
        self.descriptor.try_clone().map(Self::from).context("duplicate a userfaultfd")
    }

    /// Makes whatever touches a missing page in the range wait, and be reported here.
    pub(crate) fn register(&self, start: u64, len: u64) -> io::Result<()> {
        let register = |mode| self.call::<REGISTER, 4>(&mut [start, len, mode, 0]);
        // No page is ever write-protected. The mode alone turns the kernel's fault-around off.
        if self.exact && register(MODE_MISSING | MODE_WRITE_PROTECT).is_ok() {
            return Ok(());
        }
        register(MODE_MISSING)
    }

    /// Has whatever waits in the range try again.
    pub(crate) fn wake(&self, start: u64, len: u64) -> io::Result<()> {
        self.call::<WAKE, 2>(&mut [start, len])
    }

    /// Makes every access to a missing page fail, in this process alone. Needs Linux 6.6.
    pub(crate) fn poison(&self, page: u64) -> io::Result<()> {
        self.call::<POISON, 4>(&mut [page, PAGE, 0, 0])
    }

    /// Supplies those of the pages from `start` that are missing. Each appears whole or not at all.
    pub(crate) fn supply(&self, start: u64, pages: &[u8]) -> io::Result<()> {
        let mut done = 0;
        while let Some(rest @ [_, ..]) = pages.get(done..) {
            let mut copy = [start + done as u64, rest.as_ptr() as u64, rest.len() as u64, 0, 0];
            done += match self.call::<COPY, 5>(&mut copy) {
                Ok(()) => rest.len(),
                Err(Errno::EXIST) => PAGE_SIZE,
                // The count is negative if it stopped before the first page.
                Err(Errno::AGAIN) => usize::try_from(copy[4].cast_signed()).unwrap_or(0),
                Err(errno) => return Err(errno),
            };
        }
        Ok(())
    }

    /// The page of the next unread fault, if there is one. Never blocks.
    pub(crate) fn next_fault(&self) -> io::Result<Option<u64>> {
        let mut message = [0; MESSAGE_SIZE];
        // The other process could clear O_NONBLOCK, so rely on that only where we must (before 6.10).
        let buffers = &mut [IoSliceMut::new(&mut message)];
        let read = match io::preadv2(self, buffers, u64::MAX, ReadWriteFlags::NOWAIT) {
            Err(Errno::OPNOTSUPP) => io::readv(self, buffers),
            read => read,
        };
        match (read, message[0], message[MESSAGE_ADDRESS..].first_chunk()) {
            (Ok(MESSAGE_SIZE), EVENT_PAGEFAULT, Some(address)) => {
                Ok(Some(u64::from_ne_bytes(*address) / PAGE * PAGE))
            }
            (Ok(_), ..) => Err(Errno::PROTO),
            (Err(Errno::AGAIN | Errno::INTR), ..) => Ok(None),
            (Err(errno), ..) => Err(errno),
        }
    }

    fn call<const OP: Opcode, const WORDS: usize>(
        &self,
        words: &mut [u64; WORDS],
    ) -> io::Result<()> {
        const { assert!((OP >> 16 & 0x3fff) as usize == WORDS * 8) };
        // SAFETY: The argument has the size that the opcode declares. COPY also reads its source,
        // which `supply` borrows. The only other memory affected is missing pages of registered
        // ranges, which belong to a `Mapping` and are not Rust's.
        unsafe { ioctl(self, Updater::<OP, _>::new(words)) }
    }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl From<OwnedFd> for Userfault {
    fn from(fd: OwnedFd) -> Self {
        Self { descriptor: fd, exact: false }
    }
}

impl From<Userfault> for OwnedFd {
    fn from(userfault: Userfault) -> Self {
        userfault.descriptor
    }
}
