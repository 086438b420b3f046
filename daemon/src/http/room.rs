//! A budget for the memory that bodies hold.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const CAPACITY: usize = 256 << 20;

/// Even the smallest body takes one, for all else that a request holds. So at most 4,096 fit.
const UNIT: usize = 64 << 10;

pub struct Room(Arc<Semaphore>);

/// Dropping it gives the room back.
pub struct Place(OwnedSemaphorePermit);

impl Room {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(CAPACITY / UNIT)))
    }

    /// Waits its turn.
    pub async fn take(&self, bytes: usize) -> Option<Place> {
        self.0.clone().acquire_many_owned(units(bytes).try_into().ok()?).await.ok().map(Place)
    }

    pub fn try_take(&self, bytes: usize) -> Option<Place> {
        self.0.clone().try_acquire_many_owned(units(bytes).try_into().ok()?).ok().map(Place)
    }
}

impl Place {
    pub fn shrink_to(&mut self, bytes: usize) {
        drop(self.0.split(self.0.num_permits().saturating_sub(units(bytes))));
    }
}

fn units(bytes: usize) -> usize {
    bytes.div_ceil(UNIT).max(1)
}
