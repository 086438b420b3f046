//! One sandbox: its record, and its guest while it has one.

use std::sync::{Arc, Mutex, MutexGuard};

use dsec_guest::{Guest, OpenLayer, blocking};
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
        let layers = if guest.can_checkpoint() { layers.into() } else { Arc::default() };
        Self { guest: Arc::new(guest), makeup: Arc::new(makeup.clone()), layers }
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
        let Status { record, life } = &*self.status();
        let (state, pid, failure) = match life {
            Life::Running(running) => (State::Running, running.guest.handle().pid, None),
            Life::Paused => (State::Paused, 0, None),
            Life::Over(error) => (State::Failed, 0, Some(error.clone())),
        };
        api::Sandbox {
            id: record.id.clone(),
            kind: record.makeup.kind,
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

    /// The checkpoint in which it is paused, or from which its guest pages in.
    pub(super) fn recorded_checkpoint(&self) -> Option<String> {
        match &self.status().record.state {
            Whereabouts::Paused(checkpoint) => Some(checkpoint.clone()),
            Whereabouts::Running(guest) => guest.checkpoint().map(str::to_owned),
            Whereabouts::Failed(_) => None,
        }
    }
}
