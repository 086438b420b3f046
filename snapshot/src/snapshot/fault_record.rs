//! The pages that a snapshot's clones had to wait for, in that order. It is only ever a hint.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use dsec_layerfs::{Digest, Store};

use crate::{PAGE, lock, varint};

/// Each page stands for its chunk, so a prefetch loads at most 512 MiB.
const MAX_PAGES: usize = 2048;

#[derive(Default)]
pub struct FaultRecord {
    pages: Mutex<Vec<u64>>,
    is_unsaved: AtomicBool,
}

impl FaultRecord {
    pub fn load(store: &Store, snapshot: &Digest) -> Self {
        let note = store.note(snapshot).unwrap_or_default();
        let mut rest = &note[..];
        let pages = std::iter::from_fn(|| varint::take(&mut rest)?.checked_mul(PAGE));
        Self { pages: Mutex::new(pages.take(MAX_PAGES).collect()), is_unsaved: false.into() }
    }

    /// Leaves the child room to learn pages of its own.
    pub fn for_child(&self) -> Self {
        let pages = lock(&self.pages);
        let pages = pages[..pages.len().min(MAX_PAGES / 2)].to_vec();
        Self { is_unsaved: (!pages.is_empty()).into(), pages: Mutex::new(pages) }
    }

    pub fn add(&self, page: u64) {
        let mut pages = lock(&self.pages);
        if pages.len() < MAX_PAGES && !pages.contains(&page) {
            pages.push(page);
            self.is_unsaved.store(true, Ordering::Relaxed);
        }
    }

    pub fn pages(&self) -> Vec<u64> {
        lock(&self.pages).clone()
    }

    /// A failure only makes some later restore slower.
    pub fn save(&self, store: &Store, snapshot: &Digest) {
        // Other hosts have no use for a note on a snapshot that they cannot have.
        let is_stored = || !store.is_remote(snapshot) || store.has_blob(snapshot);
        if is_stored() && self.is_unsaved.swap(false, Ordering::Relaxed) {
            let mut note = Vec::new();
            self.pages().iter().for_each(|page| varint::put(&mut note, page / PAGE));
            let _ = store.set_note(snapshot, &note);
        }
    }
}
