//! Guest RAM: one host mapping, split around the PCI hole.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use dsec_snapshot::Mapping;
use rustix::mm::{Advice, madvise};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use super::usize_from;
use crate::error::{HostError, Purpose};
use crate::layout::{self, PAGE};

/// A shared handle that keeps the guest's RAM mapped.
#[derive(Clone)]
pub struct Ram(Arc<Inner>);

struct Inner {
    guest: GuestMemoryMmap,
    mapping: Mapping,
}

impl Ram {
    pub fn new(mapping: Mapping) -> Result<Self, HostError> {
        let guest = Self::split(&mapping).to("lay out the guest's memory")?;
        Ok(Self(Arc::new(Inner { guest, mapping })))
    }

    fn split(mapping: &Mapping) -> io::Result<GuestMemoryMmap> {
        let mut regions = Vec::new();
        let mut host = mapping.as_ptr();
        for range in layout::ram_ranges(mapping.len() as u64) {
            let len = usize_from(range.end - range.start);
            let protection = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: the ranges add up to the mapping, which `Inner` keeps as long as the regions.
            let region = unsafe { MmapRegion::build_raw(host, len, protection, libc::MAP_PRIVATE) };
            let region = region.map_err(io::Error::other)?;
            regions.extend(GuestRegionMmap::new(region, GuestAddress(range.start)));
            host = host.wrapping_add(len);
        }
        GuestMemoryMmap::from_regions(regions).map_err(io::Error::other)
    }

    /// Checked access by guest address. Clone the `Ram`, never this: it does not own the mapping.
    pub fn guest(&self) -> &GuestMemoryMmap {
        &self.0.guest
    }

    /// Frees the host's private copies of whole pages. Anything else is ignored.
    ///
    /// The pages then read as zeros after a boot, but as the snapshot's bytes after a restore, so
    /// this is only for memory whose content the guest has given up.
    pub fn discard(&self, start: GuestAddress, len: usize) {
        let whole_pages = start.0.is_multiple_of(PAGE) && (len as u64).is_multiple_of(PAGE);
        if let (true, Ok(pages)) = (whole_pages, self.guest().get_slice(start, len)) {
            // SAFETY: the range lies in guest RAM, whose content may change at any time anyway.
            // A failure only leaves the pages in use.
            let _ = unsafe {
                madvise(pages.ptr_guard_mut().as_ptr().cast(), len, Advice::LinuxDontNeed)
            };
        }
    }

    /// # Safety
    ///
    /// Nothing may write to the guest's memory while the slice lives.
    pub unsafe fn as_bytes(&self) -> &[u8] {
        // SAFETY: the mapping is readable and outlives `self`, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.0.mapping.as_ptr(), self.0.mapping.len()) }
    }
}
