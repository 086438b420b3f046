//! One sandbox: its record, and its guest for as long as that lives.

use std::sync::{Arc, Mutex};

use dsec_guest::{Guest, blocking};
use dsec_protocol::api::{self, State};
use dsec_protocol::{ByteSize, Error, Result, SandboxId};

use super::defaults::Defaults;
use super::record::Record;
use crate::lock;

pub struct Sandbox {
    pub(super) record: Record,
    /// The guest, or why there is none any more.
    guest: Mutex<Result<Arc<Guest>>>,
}

impl Sandbox {
    pub(super) fn new(record: Record, guest: Result<Guest>) -> Self {
        Self { record, guest: Mutex::new(guest.map(Arc::new)) }
    }

    pub fn id(&self) -> &SandboxId {
        &self.record.sandbox.id
    }

    pub fn defaults(&self) -> &Defaults {
        &self.record.defaults
    }

    /// The most that its files can hold, apart from holes and hard links.
    pub fn capacity(&self) -> ByteSize {
        let limits = self.record.sandbox.limits;
        ByteSize(self.record.image_size.0 + limits.disk.0 + limits.memory.0)
    }

    pub fn guest(&self) -> Result<Arc<Guest>> {
        lock(&self.guest).clone()
    }

    /// Gives `error` to every later call, and returns the guest to whoever came first.
    pub(super) fn end(&self, error: Error) -> Option<Arc<Guest>> {
        let mut guest = lock(&self.guest);
        let ended = guest.clone().ok()?;
        *guest = Err(error);
        Some(ended)
    }

    pub fn describe(&self) -> api::Sandbox {
        let failure = self.guest().err();
        let state = if failure.is_some() { State::Failed } else { State::Running };
        api::Sandbox { state, failure, ..self.record.sandbox.clone() }
    }

    /// [`Self::describe`], and what takes a measurement.
    pub async fn inspect(&self) -> Result<api::Sandbox> {
        let guest = self.guest().ok();
        let memory_used = blocking(move || Ok(guest.and_then(|guest| guest.memory_used()))).await?;
        Ok(api::Sandbox { memory_used, ..self.describe() })
    }
}
