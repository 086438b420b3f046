//! The life cycle of sandboxes.
//!
//! ```text
//! create ──> running ──> (removed)
//!               └──> failed ──┘
//! ```
//!
//! A failed sandbox holds nothing but its record, which says why it failed.

mod create;
mod defaults;
mod record;
mod sandbox;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use dsec_guest::{Factory, blocking};
use dsec_protocol::{Error, ErrorCode, Progress, Result, SandboxId, api};
pub use sandbox::Sandbox;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::record::{Record, Records};
use crate::admission::Gate;
use crate::images::Images;
use crate::{Home, lock};

pub struct Sandboxes {
    home: Home,
    factory: Arc<Factory>,
    images: Images,
    gate: Arc<Gate>,
    records: Records,
    all: Mutex<HashMap<SandboxId, Entry>>,
    closing: CancellationToken,
    /// Creates and teardowns, which a shutdown must let finish.
    work: TaskTracker,
}

struct Entry {
    sandbox: Arc<Sandbox>,
    /// Ends the task that watches it.
    _listed: tokio_util::sync::DropGuard,
}

impl Sandboxes {
    /// Takes over the sandboxes that earlier daemons left, and removes whatever else they left.
    pub async fn adopt(
        home: Home,
        factory: Arc<Factory>,
        images: Images,
        gate: Arc<Gate>,
    ) -> Result<Arc<Self>> {
        let sandboxes = Arc::new(Self {
            records: Records::open(home.path())?,
            home,
            factory,
            images,
            gate,
            all: Mutex::default(),
            closing: CancellationToken::new(),
            work: TaskTracker::new(),
        });
        blocking(move || {
            let (ephemeral, kept): (Vec<_>, Vec<_>) =
                sandboxes.records.load()?.into_iter().partition(|record| record.ephemeral);
            ephemeral.iter().for_each(|record| sandboxes.records.delete(&record.sandbox.id));
            sandboxes
                .factory
                .remove_all_but(&kept.iter().map(|it| it.sandbox.id.clone()).collect())?;
            for record in kept {
                let guest = sandboxes.factory.adopt(&record.guest).map_err(|error| {
                    let lost = format!("sandbox {} is lost: {error}", record.sandbox.id);
                    let lost = Error::platform(lost).with_progress(Progress::SandboxLost);
                    record.sandbox.failure.clone().unwrap_or(lost)
                });
                sandboxes.enlist(Sandbox::new(record, guest), None);
            }
            Ok(sandboxes)
        })
        .await
    }

    pub fn get(&self, id: &SandboxId) -> Result<Arc<Sandbox>> {
        lock(&self.all).get(id).map(|entry| entry.sandbox.clone()).ok_or_else(|| unknown(id))
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<api::Sandbox> {
        let mut listed: Vec<_> = self.snapshot().iter().map(|sandbox| sandbox.describe()).collect();
        listed.sort_by(|a, b| (a.created_ms, &a.id).cmp(&(b.created_ms, &b.id)));
        listed
    }

    /// Kills the sandbox now, and frees what it held in the background.
    pub fn remove(&self, id: &SandboxId) -> Result<()> {
        let _busy = self.work.token();
        let entry = lock(&self.all).remove(id).ok_or_else(|| unknown(id))?;
        if let Some(guest) = entry.sandbox.end(unknown(id)) {
            self.work.spawn(guest.destroy());
        } else {
            // It may be one that this daemon could not adopt, and left running.
            let (factory, id) = (self.factory.clone(), id.clone());
            self.work.spawn_blocking(move || factory.discard(id));
        }
        self.records.delete(id);
        Ok(())
    }

    /// Lets creates finish, then destroys the sandboxes or leaves them running.
    pub async fn close(&self, destroy: bool) {
        self.closing.cancel();
        self.work.close();
        self.work.wait().await;
        for sandbox in self.snapshot() {
            if destroy || sandbox.record.ephemeral {
                let _ = self.remove(sandbox.id());
            } else if let Some(guest) = sandbox.end(stopping()) {
                guest.leave_running();
            }
        }
        self.work.wait().await;
    }

    fn snapshot(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.all).values().map(|entry| entry.sandbox.clone()).collect()
    }

    /// Lists `sandbox`, and watches for the end of its guest, and of its `owner` if it has one.
    fn enlist(self: &Arc<Self>, sandbox: Sandbox, owner: Option<CancellationToken>) {
        let (sandbox, unlisted) = (Arc::new(sandbox), CancellationToken::new());
        let entry = Entry { sandbox: sandbox.clone(), _listed: unlisted.clone().drop_guard() };
        lock(&self.all).insert(sandbox.id().clone(), entry);
        let sandboxes = self.clone();
        tokio::spawn(unlisted.run_until_cancelled_owned(async move {
            let orphaned = async {
                if let Some(owner) = owner {
                    owner.cancelled().await;
                    let _ = sandboxes.remove(sandbox.id());
                }
            };
            tokio::join!(sandboxes.await_failure(&sandbox), orphaned);
        }));
    }

    async fn await_failure(&self, sandbox: &Sandbox) {
        let Ok(guest) = sandbox.guest() else { return };
        let error = guest.ended().await;
        let _busy = self.work.token();
        // Under this lock, so that a removal cannot come between and have its record put back.
        let _listed = lock(&self.all);
        if sandbox.end(error.clone()).is_some() {
            tracing::warn!(%error, "a sandbox failed");
            let record = Record { sandbox: sandbox.describe(), ..sandbox.record.clone() };
            if let Err(error) = self.records.save(&record) {
                tracing::warn!(%error, "cannot record why");
            }
            self.work.spawn(guest.destroy());
        }
    }
}

fn unknown(id: &SandboxId) -> Error {
    Error::new(ErrorCode::NotFound, format!("there is no sandbox {id}; `dsec ls` lists them"))
}

fn stopping() -> Error {
    Error::platform("the daemon is stopping; try again")
}
