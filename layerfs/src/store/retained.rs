//! The blobs that this process is using.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use super::Store;
use crate::{Digest, Result, lock};

#[derive(Debug, Default)]
pub(super) struct Counts {
    counts: Mutex<HashMap<Digest, usize>>,
    /// How many pins have been committed on blobs of the shared store.
    pub remote_pins: AtomicU64,
    pub spared: Mutex<Spared>,
}

/// The blobs in the directory that no root keeps.
#[derive(Debug, Default)]
pub(super) enum Spared {
    /// An earlier process may have retained any of them.
    Everything,
    #[default]
    Unknown,
    These(Vec<Digest>),
}

impl Counts {
    pub fn all(&self) -> Vec<Digest> {
        lock(&self.counts).keys().copied().collect()
    }
}

/// While this lives, its process neither collects its blobs nor lets go of them in the shared store.
#[derive(Debug)]
pub struct Retained {
    owner: Arc<Counts>,
    blobs: Vec<Digest>,
}

impl Store {
    /// Keeps `blobs`, which something else must keep at the time of the call.
    pub fn retain(&self, blobs: Vec<Digest>) -> Retained {
        let mut counts = lock(&self.retained.counts);
        blobs.iter().for_each(|blob| *counts.entry(*blob).or_default() += 1);
        Retained { owner: self.retained.clone(), blobs }
    }

    /// Ends the wait that [`Store::take_over`] has begun.
    pub fn resume_collecting(&self) {
        *lock(&self.retained.spared) = Spared::Unknown;
    }

    /// Collects garbage if a blob that was kept only because it was retained no longer is. Returns
    /// those blobs.
    pub fn collect_released(&self) -> Result<Vec<Digest>> {
        let released = match &*lock(&self.retained.spared) {
            Spared::Everything => return Ok(Vec::new()),
            Spared::Unknown => None,
            Spared::These(blobs) => {
                Some(blobs.iter().filter(|it| !self.is_retained(it)).copied().collect::<Vec<_>>())
            }
        };
        if released.as_ref().is_none_or(|released| !released.is_empty()) {
            self.collect_garbage()?;
        }
        Ok(released.unwrap_or_default())
    }

    pub(super) fn is_retained(&self, blob: &Digest) -> bool {
        lock(&self.retained.counts).contains_key(blob)
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        let mut counts = lock(&self.owner.counts);
        for blob in &self.blobs {
            match counts.entry(*blob) {
                Entry::Occupied(count) if *count.get() == 1 => _ = count.remove(),
                count => _ = count.and_modify(|count| *count -= 1),
            }
        }
    }
}
