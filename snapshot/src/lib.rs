//! Memory images, and the pager that lets many clones share one.
//!
//! A VMM writes its guest's memory with [`write_sparse`], and the daemon files that in the store as
//! a [`Snapshot`]. To restore, each VMM makes a private [`Mapping`] of the snapshot's [`Pool`], a
//! sparse file that starts empty. The first clone to touch a chunk faults to the [`Pager`], which
//! puts the chunk into the pool. Later clones find it there, and never leave the kernel.
//!
//! | Module | Runs in | Job |
//! |---|---|---|
//! | `layout` | both | Which parts of memory come from the pool |
//! | `userfault` | both | The userfaultfd system calls |
//! | `mapping` | VMM | A guest's memory, blank or restored |
//! | `sparse` | both | Memory as a file with holes for its zeros |
//! | `working_set` | both | The pages that are worth mapping before a clone runs |
//! | `snapshot` | daemon | Saving to the store, and opening again |
//! | `manifest` | daemon | The stored format |
//! | `pager` | daemon | Pools, and the threads that fill them |

mod error;
mod layout;
mod manifest;
mod mapping;
mod pager;
mod snapshot;
mod sparse;
mod userfault;
mod working_set;

pub use error::{Error, Result};
pub use layout::Layout;
pub use mapping::Mapping;
pub use pager::{Pager, Pool, Registration};
pub use snapshot::Snapshot;
pub use sparse::write_sparse;
pub use userfault::Userfault;
pub use working_set::WorkingSet;

const PAGE_SIZE: usize = 4096;
const PAGE: u64 = PAGE_SIZE as u64;
const CHUNK: u64 = dsec_layerfs::CHUNK_SIZE as u64;

/// An offset in memory, as the type that indexes it.
#[allow(clippy::cast_possible_truncation)]
const fn to_usize(offset: u64) -> usize {
    const { assert!(usize::BITS == u64::BITS) };
    offset as usize
}
