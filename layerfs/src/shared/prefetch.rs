//! Fetching chunks that nobody waits for yet, on threads that exist only while there are any.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread;

use super::Shared;
use crate::{Extent, lock, parallel};

/// Older wishes give way to newer ones.
const MAX_QUEUED: usize = 1 << 16;

#[derive(Debug, Default)]
pub struct Queue(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    extents: VecDeque<Extent>,
    threads: usize,
}

impl Shared {
    pub fn prefetch(self: &Arc<Self>, mut extents: Vec<Extent>) {
        extents.retain(|extent| !self.has_cached(extent));
        let mut state = lock(&self.prefetches.0);
        extents.iter().rev().for_each(|extent| state.extents.push_front(*extent));
        state.extents.truncate(MAX_QUEUED);
        for _ in 0..extents.len().min(parallel::REQUESTS - state.threads) {
            let shared = self.clone();
            let spawned = thread::Builder::new().name("fetch".into()).spawn(move || shared.work());
            state.threads += usize::from(spawned.is_ok());
        }
    }

    fn work(&self) {
        loop {
            let mut state = lock(&self.prefetches.0);
            let Some(extent) = state.extents.pop_front() else { return state.threads -= 1 };
            drop(state);
            // A failure is reported if someone does need the chunk.
            if let Err(crate::Error::Unreachable(_)) = self.fetch(&extent) {
                lock(&self.prefetches.0).extents.clear();
            }
        }
    }
}
