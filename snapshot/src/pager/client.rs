//! One clone, as the pager sees it. Nothing that it says is trusted.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::{Backing, prefetch};
use crate::error::Context;
use crate::{Error, PAGE, Result, Userfault, lock};

const TELL_EVERY: Duration = Duration::from_millis(20);

type OnFailure = Box<dyn FnOnce(Error) + Send>;

pub struct Client {
    pub userfault: Userfault,
    pub backing: Backing,
    base: u64,
    faults: AtomicU64,
    on_failure: Mutex<Option<OnFailure>>,
    pub on_wait: OnceLock<Box<dyn Fn(Duration) + Send + Sync>>,
}

impl Client {
    pub fn new(
        backing: Backing,
        userfault: Userfault,
        base: u64,
        on_failure: OnFailure,
    ) -> Result<Self> {
        // A fault is reported once. Those that a dead pager had read must be taken again.
        // The kernel also checks here that this is a userfaultfd, and the range a possible one.
        userfault.wake(base, backing.layout().size()).context("take over a VMM's page faults")?;
        let on_failure = Mutex::new(Some(on_failure));
        Ok(Self {
            userfault,
            backing,
            base,
            faults: AtomicU64::new(0),
            on_failure,
            on_wait: OnceLock::new(),
        })
    }

    pub fn faults(&self) -> u64 {
        self.faults.load(Ordering::Relaxed)
    }

    /// Ends the wait for the page at `address`, with the snapshot's bytes or with an error.
    pub fn answer(self: Arc<Self>, address: u64) {
        self.faults.fetch_add(1, Ordering::Relaxed);
        if !self.backing.lacks(address.wrapping_sub(self.base)) {
            return self.settle(address);
        }
        // The workers are few, and serve all clones.
        let client = self.clone();
        if thread::Builder::new().spawn(move || client.settle_slowly(address)).is_err() {
            self.settle(address);
        }
    }

    fn settle_slowly(&self, address: u64) {
        let (working, done) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let _ = thread::Builder::new().spawn_scoped(scope, move || {
                let mut is_waiting = true;
                while is_waiting {
                    let began = Instant::now();
                    is_waiting = done.recv_timeout(TELL_EVERY) == Err(RecvTimeoutError::Timeout);
                    self.on_wait.get().inspect(|tell| tell(began.elapsed()));
                }
            });
            self.settle(address);
            drop(working);
        });
    }

    fn settle(&self, address: u64) {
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
        let page = address.checked_sub(self.base).ok_or(Error::StrayFault(address))?;
        if !self.backing.fill(page)? {
            return Err(Error::StrayFault(address));
        }
        self.backing.snapshot().faults().add(page);
        // A clone that has caught up with the prefetch would otherwise stop again at every chunk.
        prefetch::load_batch(&self.backing, false);

        // Even if the page was there: a sibling's fault may have filled it after this one began.
        self.userfault.wake(address, PAGE).context("wake a VMM")
    }
}
