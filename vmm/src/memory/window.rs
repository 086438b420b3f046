//! The host's side of the pmem window: read-only zeros, with layer files mapped over parts of it.
#![allow(unsafe_code)]

use std::fs::File;
use std::{io, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use super::usize_from;
use crate::error::{HostError, Purpose};
use crate::layout::HUGE_PAGE;

/// Address space that only KVM reads. Rust never refers to its content.
pub struct LayerWindow {
    reservation: usize,
    len: u64,
}

impl LayerWindow {
    pub fn new(len: u64) -> Result<Self, HostError> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks an unused address.
        let start =
            unsafe { mmap_anonymous(ptr::null_mut(), Self::reserved(len), ProtFlags::READ, flags) };
        Ok(Self { reservation: start.to("reserve the layer window")?.expose_provenance(), len })
    }

    /// KVM can use huge pages only where host and guest addresses are aligned alike.
    fn reserved(len: u64) -> usize {
        usize_from(len + HUGE_PAGE)
    }

    pub fn host_address(&self) -> u64 {
        (self.reservation as u64).next_multiple_of(HUGE_PAGE)
    }

    /// Maps the first `len` bytes of `file` at `offset`. KVM notices by itself, so the memory slot
    /// stays as it is and the guest need not pause.
    pub fn map(&self, file: &File, offset: u64, len: u64) -> Result<(), HostError> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(io::ErrorKind::InvalidInput).to("map a layer outside its window");
        }
        let at = ptr::with_exposed_provenance_mut(usize_from(self.host_address() + offset));
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: the range was just checked to lie within the reservation.
        unsafe { mmap(at, usize_from(len), ProtFlags::READ, flags, file, 0) }.to("map a layer")?;
        Ok(())
    }
}

impl Drop for LayerWindow {
    fn drop(&mut self) {
        let start = ptr::with_exposed_provenance_mut(self.reservation);
        // SAFETY: this is the range that `new` mapped, and nothing refers to it.
        let _ = unsafe { munmap(start, Self::reserved(self.len)) };
    }
}
