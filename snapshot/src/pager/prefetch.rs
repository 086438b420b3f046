//! Loading the pages that earlier clones waited for, before the next clone asks.

use std::sync::mpsc;
use std::thread;

use super::Backing;
use super::backing::WeakBacking;
use crate::Result;
use crate::error::Context;

/// The pages that one turn loads.
const BATCH: usize = 16;

/// One thread for all prefetches, so that they never take a worker from a demand fault.
pub struct Prefetcher(mpsc::Sender<WeakBacking>);

impl Prefetcher {
    pub fn start() -> Result<Self> {
        let (sender, receiver) = mpsc::channel::<WeakBacking>();
        let work = move || {
            for backing in receiver {
                while backing.upgrade().is_some_and(|backing| load_batch(&backing, true)) {}
            }
        };
        thread::Builder::new().name("prefetch".into()).spawn(work).context("start the pager")?;
        Ok(Self(sender))
    }

    pub fn prefetch(&self, backing: &Backing) {
        let pages = backing.snapshot().faults().pages();
        if !pages.is_empty() {
            backing.fetch_ahead(&pages);
            backing.own_pool().expect(pages);
            // Without the thread, the clones' faults still work through the list.
            let _ = self.0.send(backing.downgrade());
        }
    }
}

/// Loads the next few expected pages, and says whether there were any. Only if it `may_wait` does
/// that include pages which a shared store has yet to send.
pub fn load_batch(backing: &Backing, may_wait: bool) -> bool {
    let next = || backing.own_pool().next_expected();
    // A page that is skipped, or that fails, is dealt with if a clone really needs it.
    let load = |page| (may_wait || !backing.lacks(page)).then(|| backing.fill(page));
    std::iter::from_fn(next).take(BATCH).map(load).fold(false, |_, _| true)
}
