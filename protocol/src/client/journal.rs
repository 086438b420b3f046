//! Reading a sandbox's journal, and running it again.

use super::{Client, Items};
use crate::api::{Comparison, Entry, Request, Response};
use crate::mux::Events;
use crate::{Result, SandboxId};

impl Client {
    /// A sandbox's calls, or only those that are `running`, oldest first.
    pub async fn log(&self, id: &SandboxId, running: bool) -> Result<Items<Entry>> {
        self.items(Request::Log { id: id.clone(), running }).await
    }

    /// What is recorded of the input of `entry`, in the journal of `id`, and then of its output.
    pub async fn recorded(&self, id: &SandboxId, entry: &Entry) -> Result<Events<Response>> {
        let Entry { rollbacks, number, .. } = *entry;
        Ok(self.call(Request::Recorded { id: id.clone(), rollbacks, number }).await?.events)
    }

    /// Runs a sandbox's history in a new one. The answer is a [`Response::Replay`].
    pub async fn replay(&self, id: &SandboxId, keep: bool) -> Result<Items<Comparison>> {
        self.items(Request::Replay { id: id.clone(), keep }).await
    }
}
