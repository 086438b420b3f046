//! The calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::ops::Range;
use std::{io, ptr};

use crate::{ranges, to_usize};

/// Fills `into` with `runs` of the memory that `pid` has at `base`. They must be as long as it is.
pub fn read_memory(pid: i32, base: u64, runs: &[Range<u64>], into: &mut [u8]) -> io::Result<()> {
    let vector = |run: &Range<u64>| libc::iovec {
        iov_base: ptr::without_provenance_mut(to_usize(base + run.start)),
        iov_len: to_usize(ranges::len(run)),
    };
    let remote: Vec<_> = runs.iter().map(vector).collect();
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    // SAFETY: The kernel writes only to `into`, and checks the other process's addresses itself.
    let done = unsafe {
        libc::process_vm_readv(pid, &raw const local, 1, remote.as_ptr(), remote.len() as u64, 0)
    };
    match usize::try_from(done) {
        Ok(done) if done == into.len() => Ok(()),
        // It stops at the first page that it cannot have.
        Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

/// Has the allocator give the kernel back the pages that it holds free.
pub fn return_free_memory() {
    // SAFETY: It touches only memory that nothing owns.
    unsafe { libc::malloc_trim(0) };
}
