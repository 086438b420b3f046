//! Checkpoints: guests as they were at one moment.
//!
//! A checkpoint can be restored from as soon as it is taken, and is written to the store later.
//! There it stays while its owner lists it, or while any guest or later checkpoint needs it.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, RwLock, Weak};

use dsec_layerfs::Store;
use dsec_protocol::{ByteSize, Error, Result};
use dsec_snapshot::{Snapshot, WorkingSet};

use crate::origin::Origin;
use crate::{IntoCallError, lock, sys};

const PREFIX: &str = "checkpoint-";

/// The id of the checkpoint that has this name in the store, if it is a checkpoint's.
pub(crate) fn id_in(name: &str) -> Option<&str> {
    name.strip_prefix(PREFIX)
}

/// A guest's state at one moment. Cloning is cheap.
#[derive(Clone)]
pub struct Checkpoint(pub(crate) Arc<Origin>);

impl Checkpoint {
    /// What [`Checkpoints::open`] finds it by.
    pub fn id(&self) -> &str {
        &self.0.name[PREFIX.len()..]
    }

    /// Whether it is in the store, or on its way there.
    pub fn is_stored(&self) -> bool {
        self.0.ancestor().is_none()
    }

    /// What it adds to the checkpoint before it, before compression.
    pub fn size(&self) -> ByteSize {
        ByteSize(self.0.snapshot.added_bytes())
    }
}

/// The checkpoints of one store. Every method blocks.
pub struct Checkpoints {
    store: Store,
    held: Mutex<HashMap<String, Weak<Origin>>>,
    /// Keeps a checkpoint from being opened while it is being removed.
    sweeping: RwLock<()>,
}

impl Checkpoints {
    pub(crate) fn new(store: Store) -> Self {
        Self { store, held: Mutex::default(), sweeping: RwLock::default() }
    }

    pub(crate) fn store(&self) -> &Store {
        &self.store
    }

    /// Names a snapshot that was just taken.
    pub(crate) fn add(&self, snapshot: Snapshot, parent: Arc<Origin>) -> Result<Checkpoint> {
        let name = format!("{PREFIX}{:016x}", u64::from_ne_bytes(sys::random().or_fail()?));
        Ok(self.hold(Origin::new(&name, snapshot, Some(parent))))
    }

    /// The same state under another id, so that each can be removed without the other.
    pub fn duplicate(&self, checkpoint: &Checkpoint) -> Result<Checkpoint> {
        self.add(checkpoint.0.snapshot.clone(), checkpoint.0.clone())
    }

    /// Writes `checkpoint` to the store. Once this returns, it survives a power cut.
    pub fn persist(&self, checkpoint: &Checkpoint) -> Result<()> {
        checkpoint.0.persist(&self.store)
    }

    /// The checkpoint `id`. One that is damaged, or from a newer version, is refused.
    pub fn open(&self, id: &str) -> Result<Checkpoint> {
        let (name, _no_sweep) = (format!("{PREFIX}{id}"), self.sweeping.read());
        if let Some(origin) = lock(&self.held).get(&name).and_then(Weak::upgrade) {
            return Ok(Checkpoint(origin));
        }
        let missing = || Error::platform(format!("snapshot {id} is missing from the store"));
        let snapshot = Snapshot::open(&self.store, &name).or_fail()?.ok_or_else(missing)?;
        Ok(self.hold(Origin::new(&name, snapshot, None)))
    }

    /// Removes from the store those that nothing holds and that are not `listed`.
    ///
    /// Whoever lists a checkpoint holds it until it is listed, so the list is asked for last.
    pub fn sweep(&self, listed: impl FnOnce() -> BTreeSet<String>) -> Result<()> {
        let _sweeping = self.sweeping.write();
        let mut unused = Snapshot::names(&self.store).or_fail()?;
        let mut held = lock(&self.held);
        held.retain(|_, origin| origin.strong_count() > 0);
        unused.retain(|name| !held.contains_key(name));
        drop(held);
        let listed = listed();
        unused.retain(|name| id_in(name).is_some_and(|id| !listed.contains(id)));
        Snapshot::remove_all(&self.store, &unused).or_fail()
    }

    fn hold(&self, origin: Origin) -> Checkpoint {
        // Only templates are rehearsed.
        let _ = origin.working_set.set(WorkingSet::default());
        let mut held = lock(&self.held);
        Checkpoint(held.get(&origin.name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let origin = Arc::new(origin);
            held.insert(origin.name.clone(), Arc::downgrade(&origin));
            origin
        }))
    }
}
