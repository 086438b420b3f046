//! A command's own time: the clock stops while its output waits for the caller, so that a slow
//! reader cannot turn a success into a timeout.

use std::cell::Cell;
use std::time::Duration;

use tokio::time::{Instant, sleep};

/// How often a stopped clock is looked at by someone who waits for it.
const RECHECK: Duration = Duration::from_millis(100);

pub struct Clock {
    started: Instant,
    /// How many streams are waiting, and since when any has been.
    waiting: Cell<(u8, Instant)>,
    stalled: Cell<Duration>,
}

impl Clock {
    pub fn start() -> Self {
        let started = Instant::now();
        Self { started, waiting: Cell::new((0, started)), stalled: Cell::default() }
    }

    /// How long it has run, and how long it has stood still.
    pub fn read(&self) -> (Duration, Duration) {
        let (waiting, since) = self.waiting.get();
        let stalled =
            self.stalled.get() + if waiting > 0 { since.elapsed() } else { Duration::ZERO };
        (self.started.elapsed().saturating_sub(stalled), stalled)
    }

    /// Waits until it has run for `limit`.
    pub async fn reach(&self, limit: Duration) {
        while let Some(left) = limit.checked_sub(self.read().0) {
            sleep(if self.waiting.get().0 > 0 { left.max(RECHECK) } else { left }).await;
        }
    }

    /// Stops it until the result is dropped.
    pub fn stop(&self) -> Stopped<'_> {
        self.waiting
            .update(|(count, since)| (count + 1, if count == 0 { Instant::now() } else { since }));
        Stopped(self)
    }
}

pub struct Stopped<'a>(&'a Clock);

impl Drop for Stopped<'_> {
    fn drop(&mut self) {
        let (count, since) = self.0.waiting.get();
        self.0.waiting.set((count - 1, since));
        if count == 1 {
            self.0.stalled.update(|stalled| stalled + since.elapsed());
        }
    }
}
