//! The life cycle of sandboxes.
//!
//! ```text
//! create, fork ──> running <──> paused
//!                     └──> failed
//! ```
//!
//! A sandbox can be removed or rolled back in any state. A failed one holds nothing but its record.
//!
//! - `create`, `adopt`: how a sandbox comes to be listed.
//! - `snapshots`, `pause`: saving one, and going on from what was saved.
//! - `sandbox`, `record`, `defaults`: one sandbox, in memory and on disk.

mod adopt;
mod create;
mod defaults;
mod pause;
mod record;
mod sandbox;
mod snapshots;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use dsec_guest::{Factory, Guest};
use dsec_protocol::{Error, ErrorCode, Progress, Result, SandboxId, api};
pub use sandbox::Running;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use self::record::{SandboxRecord, SnapshotRecord, Whereabouts};
use self::sandbox::{Life, Sandbox};
use crate::admission::Gate;
use crate::images::Images;
use crate::records::Records;
use crate::{Home, lock};

pub struct Sandboxes {
    home: Home,
    factory: Arc<Factory>,
    images: Images,
    gate: Arc<Gate>,
    records: Records<SandboxRecord>,
    all: Mutex<HashMap<SandboxId, Entry>>,
    snapshot_records: Records<SnapshotRecord>,
    snapshots: Mutex<BTreeMap<String, SnapshotRecord>>,
    /// Says that the store may hold something that nothing needs any more.
    pub litter: Notify,
    /// Says that memory which a paused sandbox shared may now be nobody's.
    pub vacated: Notify,
    /// A checkpoint holds its pages in memory until it is stored, so few are taken at once.
    saving: Arc<Semaphore>,
    closing: CancellationToken,
    /// Creates, saves and teardowns, which a shutdown must let finish.
    work: TaskTracker,
}

struct Entry {
    sandbox: Arc<Sandbox>,
    /// Ends the task that waits for its owner to leave.
    _listed: DropGuard,
}

impl Sandboxes {
    pub fn get(&self, id: &SandboxId) -> Result<Arc<Sandbox>> {
        lock(&self.all).get(id).map(|entry| entry.sandbox.clone()).ok_or_else(|| unknown(id))
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<api::Sandbox> {
        let mut listed: Vec<_> = self.all().iter().map(|sandbox| sandbox.describe()).collect();
        listed.sort_by(|a, b| (a.created_ms, &a.id).cmp(&(b.created_ms, &b.id)));
        listed
    }

    /// Kills the sandbox now, and frees what it held in the background.
    pub fn remove(self: &Arc<Self>, id: &SandboxId) -> Result<()> {
        let _busy = self.work.token();
        let entry = lock(&self.all).remove(id).ok_or_else(|| unknown(id))?;
        let mut status = entry.sandbox.status();
        let life = std::mem::replace(&mut status.life, Life::Over(unknown(id)));
        let removed = Error::new(ErrorCode::NotFound, format!("sandbox {id} was removed"));
        self.retire(life, &status.record.state, removed.with_progress(Progress::SandboxLost));
        self.records.delete(id.as_str());
        Ok(())
    }

    /// Lets creates finish, then destroys the sandboxes or leaves them running.
    pub async fn close(self: &Arc<Self>, destroy: bool) {
        self.closing.cancel();
        self.work.close();
        self.work.wait().await;
        for sandbox in self.all() {
            if destroy || sandbox.status().record.ephemeral {
                let _ = self.remove(&sandbox.id);
            }
        }
        self.work.wait().await;
        self.sweep().await;
        for sandbox in self.all() {
            if let Life::Running(running) =
                std::mem::replace(&mut sandbox.status().life, Life::Over(stopping()))
            {
                running.guest.leave_running();
            }
        }
    }

    /// Waits for a turn to take and store a checkpoint, which a shutdown will then let finish.
    async fn turn_to_save(&self) -> Result<(TaskTrackerToken, OwnedSemaphorePermit)> {
        let busy = self.work.token();
        let turn = self.closing.run_until_cancelled(self.saving.clone().acquire_owned()).await;
        Ok((busy, turn.ok_or_else(stopping)?.map_err(Error::platform)?))
    }

    fn all(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.all).values().map(|entry| entry.sandbox.clone()).collect()
    }

    /// Lists a sandbox, until it is removed or its `owner`, if it has one, is gone.
    fn enlist(
        self: &Arc<Self>,
        record: SandboxRecord,
        life: Life,
        owner: Option<CancellationToken>,
    ) -> Arc<Sandbox> {
        let (sandbox, unlisted) =
            (Arc::new(Sandbox::new(record, life.clone())), CancellationToken::new());
        let entry = Entry { sandbox: sandbox.clone(), _listed: unlisted.clone().drop_guard() };
        lock(&self.all).insert(sandbox.id.clone(), entry);
        self.watch(&sandbox, &life);
        if let Some(owner) = owner {
            let (sandboxes, id) = (self.clone(), sandbox.id.clone());
            tokio::spawn(unlisted.run_until_cancelled_owned(async move {
                owner.cancelled().await;
                let _ = sandboxes.remove(&id);
            }));
        }
        sandbox
    }

    /// Marks `sandbox` as failed if the guest that it has in this `life` ends unasked.
    fn watch(self: &Arc<Self>, sandbox: &Arc<Sandbox>, life: &Life) {
        let Life::Running(Running { guest, .. }) = life else { return };
        let (sandboxes, sandbox, guest) = (self.clone(), sandbox.clone(), guest.clone());
        tokio::spawn(async move {
            let error = guest.ended().await;
            sandboxes.fail(&sandbox, &guest, error);
        });
    }

    fn fail(self: &Arc<Self>, sandbox: &Sandbox, guest: &Arc<Guest>, error: Error) {
        let _busy = self.work.token();
        let mut status = sandbox.status();
        if !matches!(&status.life, Life::Running(running) if Arc::ptr_eq(&running.guest, guest)) {
            return;
        }
        tracing::warn!(%error, "a sandbox failed");
        let life = std::mem::replace(&mut status.life, Life::Over(error.clone()));
        self.retire(life, &status.record.state, error.clone());
        status.record.state = Whereabouts::Failed(error);
        if let Err(error) = self.records.save(sandbox.id.as_str(), &status.record) {
            tracing::warn!(%error, "cannot record why");
        }
    }

    /// Frees what a sandbox held in a `life` that is over. Its running calls get `reason`.
    fn retire(self: &Arc<Self>, life: Life, recorded: &Whereabouts, reason: Error) {
        let sandboxes = self.clone();
        match (life, recorded) {
            (Life::Running(Running { guest, .. }), _) => {
                let destroyed = guest.destroy(reason);
                self.work.spawn(async move {
                    destroyed.await;
                    sandboxes.litter.notify_one();
                });
            }
            // This daemon could not adopt it, and may have left it running.
            (_, Whereabouts::Running(handle) | Whereabouts::Frozen(handle)) => {
                let id = handle.id.clone();
                self.work.spawn_blocking(move || sandboxes.factory.discard(id));
            }
            (_, Whereabouts::Paused(_)) => self.litter.notify_one(),
            (_, Whereabouts::Failed(_)) => {}
        }
    }
}

fn unknown(id: &SandboxId) -> Error {
    Error::new(ErrorCode::NotFound, format!("there is no sandbox {id}; `dsec ls` lists them"))
}

fn stopping() -> Error {
    Error::platform("the daemon is stopping; try again")
}
