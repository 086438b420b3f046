//! The pages that a clone touches as it starts.
//!
//! Each first touch costs a guest an exit to the host. Mapping those pages before it runs costs a
//! fraction of that, and can be done before anyone waits.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::{PAGE, Result};

/// Bits of an entry in `/proc/PID/pagemap`.
const PRESENT: u64 = 1 << 63;
const FILE: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;

const ENTRY_SIZE: usize = 8;
const ENTRIES_AT_ONCE: u64 = 8192;

/// Runs of whole pages, as offsets in a snapshot's memory. It is only ever a hint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkingSet {
    touched: Vec<(u64, u64)>,
    written: Vec<(u64, u64)>,
}

impl WorkingSet {
    /// What the process `pid` has touched of the `size` bytes that it mapped at `base`. It is exact
    /// if the mapping has a [`Userfault::exact`](crate::Userfault::exact), and else too large.
    pub fn observe(pid: i32, base: u64, size: u64) -> Result<Self> {
        const ACTION: &str = "see which pages a clone has touched";
        let pagemap = File::open(format!("/proc/{pid}/pagemap")).context(ACTION)?;
        let mut set = Self::default();
        let mut entries = Vec::new();
        for first in (0..size / PAGE).step_by(crate::to_usize(ENTRIES_AT_ONCE)) {
            let count = ENTRIES_AT_ONCE.min(size / PAGE - first);
            entries.resize(crate::to_usize(count) * ENTRY_SIZE, 0);
            let position = (base / PAGE + first) * ENTRY_SIZE as u64;
            pagemap.read_exact_at(&mut entries, position).context(ACTION)?;
            for (page, entry) in (first..).zip(entries.as_chunks::<ENTRY_SIZE>().0) {
                let entry = u64::from_ne_bytes(*entry);
                if entry & PRESENT != 0 {
                    extend(&mut set.touched, page * PAGE);
                }
                // A page that was only read is the pool's, or the kernel's one page of zeros.
                if entry & (PRESENT | FILE | EXCLUSIVE) == PRESENT | EXCLUSIVE {
                    extend(&mut set.written, page * PAGE);
                }
            }
        }
        Ok(set)
    }

    /// The pages that were read or written, in order.
    pub fn touched(&self) -> impl Iterator<Item = Range<u64>> {
        self.touched.iter().map(|&(start, end)| start..end)
    }

    /// The pages that were written, in order.
    pub fn written(&self) -> impl Iterator<Item = Range<u64>> {
        self.written.iter().map(|&(start, end)| start..end)
    }
}

fn extend(runs: &mut Vec<(u64, u64)>, page: u64) {
    match runs.last_mut() {
        Some((_, end)) if *end == page => *end += PAGE,
        _ => runs.push((page, page + PAGE)),
    }
}
