//! Pools of snapshot memory, and the threads that fill them.
//!
//! All that the pager knows is in the kernel: the pools are files on a tmpfs that outlives it, and
//! unanswered faults wait in their VMMs. So a new pager can take over from one that was killed.

mod client;
mod pool;
mod tmpfs;
mod workers;

use std::collections::HashMap;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use dsec_layerfs::Store;

use crate::error::Context;
use crate::{Error, Result, Snapshot};
use client::Client;
pub use pool::Pool;
pub use workers::Registration;
use workers::Workers;

/// Serves the page faults of every clone on this host.
pub struct Pager {
    store: Store,
    directory: PathBuf,
    pools: Mutex<HashMap<PathBuf, Weak<Pool>>>,
    workers: Arc<Workers>,
}

impl Pager {
    /// Starts a pager with its pools in `pool_dir`, mounting a tmpfs there unless an earlier one did.
    pub fn open(store: Store, pool_dir: &Path) -> Result<Self> {
        tmpfs::mount(pool_dir)?;
        let workers = Arc::new(Workers::start()?);
        Ok(Self { store, directory: pool_dir.to_owned(), pools: Mutex::default(), workers })
    }

    /// Undoes the mount, if it is there. Each pool's memory is freed when its last user ends.
    pub fn unmount(pool_dir: &Path) -> Result<()> {
        tmpfs::unmount(pool_dir)
    }

    /// The one pool of `snapshot`. Keep it between clones, as opening one checks all that it holds.
    pub fn pool(&self, snapshot: &Snapshot) -> Result<Arc<Pool>> {
        let path = self.directory.join(snapshot.digest().to_string());
        let mut pools = lock(&self.pools);
        if let Some(pool) = pools.get(&path).and_then(Weak::upgrade) {
            return Ok(pool);
        }
        let pool = Arc::new(Pool::open(&path, &self.store, snapshot)?);
        pools.insert(path, Arc::downgrade(&pool));
        Ok(pool)
    }

    /// Serves a clone that has mapped `pool` at `base_address`, until the registration is dropped.
    ///
    /// If a page cannot be had, `on_failure` is called, once and on a thread of the pager. Then the
    /// access fails in the clone, with `SIGBUS` or `EFAULT`.
    pub fn serve(
        &self,
        pool: Arc<Pool>,
        uffd: OwnedFd,
        base_address: u64,
        on_failure: impl FnOnce(Error) + Send + 'static,
    ) -> Result<Registration> {
        self.workers.register(Client::new(pool, uffd.into(), base_address, Box::new(on_failure))?)
    }

    /// Frees the memory of every pool that no clone maps, and returns how many bytes that was.
    pub fn trim(&self) -> Result<u64> {
        const ACTION: &str = "release unused memory pools";
        let mut pools = lock(&self.pools);
        pools.retain(|_, pool| pool.strong_count() > 0);
        let mut freed = 0;
        for entry in fs::read_dir(&self.directory).context(ACTION)? {
            let path = entry.context(ACTION)?.path();
            let Some(bytes) = pool::empty_if_unmapped(&path).context(ACTION)? else { continue };
            freed += bytes;
            if !pools.contains_key(&path) {
                fs::remove_file(&path).context(ACTION)?;
            }
        }
        Ok(freed)
    }
}

/// No lock in the pager guards anything that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
