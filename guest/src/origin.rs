//! What a guest is restored from: a template, or a checkpoint of another guest.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use dsec_layerfs::{ErrorKind, Store};
use dsec_protocol::Result;
use dsec_snapshot::{Snapshot, WorkingSet};

use crate::{IntoCallError, lock};

/// Its name is not removed from the store while anything holds it.
pub struct Origin {
    pub name: String,
    pub snapshot: Snapshot,
    /// Unset until a template's rehearsal has found it.
    pub working_set: OnceLock<WorkingSet>,
    /// Until this is in the store itself, an ancestor keeps the pages that they share.
    /// Locked while it is being persisted.
    parent: Mutex<Option<Arc<Self>>>,
    damaged: AtomicBool,
}

impl Origin {
    pub fn new(name: &str, snapshot: Snapshot, parent: Option<Arc<Self>>) -> Self {
        Self {
            name: name.to_owned(),
            working_set: snapshot.working_set().cloned().map_or_else(OnceLock::new, OnceLock::from),
            snapshot,
            // A child has its own hold on pages that are only in memory, so failures build no chain.
            parent: Mutex::new(parent.map(|parent| parent.ancestor().unwrap_or(parent))),
            damaged: AtomicBool::new(false),
        }
    }

    /// Once this returns, it survives a power cut.
    pub fn persist(&self, store: &Store) -> Result<()> {
        let mut parent = lock(&self.parent);
        self.snapshot.persist(store, &self.name).or_fail()?;
        *parent = None;
        Ok(())
    }

    /// Its nearest ancestor in the store, unless it is there itself or on its way.
    pub fn ancestor(&self) -> Option<Arc<Self>> {
        self.parent.try_lock().ok().and_then(|parent| parent.clone())
    }

    /// Remembers if `error` shows that it is damaged.
    pub fn note_failure(&self, error: &dsec_snapshot::Error) {
        if matches!(error, dsec_snapshot::Error::Store(cause) if cause.kind() != ErrorKind::Io) {
            self.damaged.store(true, Ordering::Relaxed);
        }
    }

    pub fn is_damaged(&self) -> bool {
        self.damaged.load(Ordering::Relaxed)
    }
}
