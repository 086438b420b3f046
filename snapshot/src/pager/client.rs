//! One clone, as the pager sees it. Nothing that it says is trusted.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::{Pool, lock};
use crate::error::Context;
use crate::{Error, Result, Userfault};

type OnFailure = Box<dyn FnOnce(Error) + Send>;

pub struct Client {
    pub userfault: Userfault,
    pool: Arc<Pool>,
    base: u64,
    faults: AtomicU64,
    on_failure: Mutex<Option<OnFailure>>,
}

impl Client {
    pub fn new(
        pool: Arc<Pool>,
        userfault: Userfault,
        base: u64,
        on_failure: OnFailure,
    ) -> Result<Self> {
        // A fault is reported once. Those that a dead pager had read must be taken again.
        // The kernel also checks here that this is a userfaultfd, and the range a possible one.
        userfault.wake(base, pool.size()).context("take over a VMM's page faults")?;
        let on_failure = Mutex::new(Some(on_failure));
        Ok(Self { userfault, pool, base, faults: AtomicU64::new(0), on_failure })
    }

    pub fn faults(&self) -> u64 {
        self.faults.load(Ordering::Relaxed)
    }

    /// Ends the wait for the page at `address`, with the snapshot's bytes or with an error.
    pub fn answer(&self, address: u64) {
        self.faults.fetch_add(1, Ordering::Relaxed);
        if let Err(error) = self.page_in(address) {
            self.fail(error);
            // Left waiting, one of KVM's workers would keep even a killed VMM from exiting.
            let _ = self.userfault.poison(address);
        }
    }

    pub fn fail(&self, error: Error) {
        let on_failure = lock(&self.on_failure).take();
        if let Some(on_failure) = on_failure {
            on_failure(error);
        }
    }

    fn page_in(&self, address: u64) -> Result<()> {
        let offset = address.checked_sub(self.base).filter(|offset| *offset < self.pool.size());
        let chunk = self.pool.fill(offset.ok_or(Error::StrayFault(address))?)?;
        // Even if the page was there: a sibling's fault may have filled it after this one began.
        self.userfault.wake(self.base + chunk.start, chunk.end - chunk.start).context("wake a VMM")
    }
}
