//! One sandbox: its record, and its guest while it has one.

use std::sync::{Arc, Mutex, MutexGuard};

use dsec_guest::{Guest, OpenLayer, blocking, capabilities};
use dsec_protocol::api::{self, State};
use dsec_protocol::{Error, Result, SandboxId};

use super::record::{Makeup, SandboxRecord, Whereabouts};
use crate::lock;

pub struct Sandbox {
    pub id: SandboxId,
    status: Mutex<Status>,
    /// Held through a snapshot, a pause, a resume or a rollback, and waited for by new calls.
    pub(super) changing: tokio::sync::Mutex<()>,
}

pub(super) struct Status {
    pub record: SandboxRecord,
    pub life: Life,
}

#[derive(Clone)]
pub(super) enum Life {
    /// It has a guest, whose workload is frozen if its record says so.
    Running(Running),
    /// Its record names the checkpoint.
    Paused,
    /// It has failed, or it is no longer this daemon's. Every call gets this.
    Over(Error),
}

#[derive(Clone)]
pub struct Running {
    pub guest: Arc<Guest>,
    pub makeup: Arc<Makeup>,
    /// While these are open the store keeps them, for its snapshots.
    pub(super) layers: Arc<[OpenLayer]>,
}

impl Running {
    pub(super) fn new(guest: Guest, makeup: &Makeup, layers: Vec<OpenLayer>) -> Self {
        Self { guest: Arc::new(guest), makeup: Arc::new(makeup.clone()), layers: layers.into() }
    }
}

impl Status {
    /// Its guest, unless it is paused.
    pub fn active(&self) -> Result<Option<Running>> {
        match &self.life {
            Life::Running(running) if !self.is_frozen() => Ok(Some(running.clone())),
            Life::Running(_) | Life::Paused => Ok(None),
            Life::Over(error) => Err(error.clone()),
        }
    }

    pub fn is_frozen(&self) -> bool {
        matches!(self.record.state, Whereabouts::Frozen(_))
    }
}

impl Sandbox {
    pub(super) fn new(record: SandboxRecord, life: Life) -> Self {
        Self {
            id: record.id.clone(),
            status: Mutex::new(Status { record, life }),
            changing: Default::default(),
        }
    }

    pub(super) fn status(&self) -> MutexGuard<'_, Status> {
        lock(&self.status)
    }

    pub fn describe(&self) -> api::Sandbox {
        let status = self.status();
        let Status { record, life } = &*status;
        let (state, pid, failure) = match life {
            Life::Running(running) if status.is_frozen() => {
                (State::Paused, running.guest.handle().pid, None)
            }
            Life::Running(running) => (State::Running, running.guest.handle().pid, None),
            Life::Paused => (State::Paused, 0, None),
            Life::Over(error) => (State::Failed, 0, Some(error.clone())),
        };
        api::Sandbox {
            id: record.id.clone(),
            kind: record.makeup.kind,
            capabilities: capabilities(record.makeup.kind),
            state,
            failure,
            image: record.makeup.image.clone(),
            image_digest: record.makeup.image_digest.clone(),
            limits: record.makeup.limits,
            job: record.job.clone(),
            created_ms: record.created_ms,
            pid,
            memory_used: None,
        }
    }

    /// [`Self::describe`], and what takes a measurement.
    pub async fn inspect(&self) -> Result<api::Sandbox> {
        let Life::Running(running) = self.status().life.clone() else { return Ok(self.describe()) };
        let memory_used = blocking(move || Ok(running.guest.memory_used())).await?;
        Ok(api::Sandbox { memory_used, ..self.describe() })
    }

    /// Fails if it has processes that no snapshot holds, of which `consequence` speaks.
    pub(super) async fn refuse_to_lose_processes(&self, consequence: &str) -> Result<()> {
        let Life::Running(running) = self.status().life.clone() else { return Ok(()) };
        match running.guest.unsaved_processes().await? {
            0 => Ok(()),
            count => Err(Error::invalid(format!(
                "sandbox {} has live processes ({count}), and {consequence}: a {}'s snapshots hold \
                 only its files; end them first, or pass --files-only",
                self.id, running.makeup.kind
            ))),
        }
    }

    /// The checkpoint in which it is paused, or from which its guest came.
    pub(super) fn recorded_checkpoint(&self) -> Option<String> {
        match &self.status().record.state {
            Whereabouts::Paused(checkpoint) => Some(checkpoint.clone()),
            state => state.guest()?.checkpoint().map(str::to_owned),
        }
    }
}
