//! A sandbox's journals, read as one.

use std::collections::BTreeMap;
use std::sync::Arc;

use dsec_guest::blocking;
use dsec_protocol::api::Response;
use dsec_protocol::mux::{Outlet, Stream};
use dsec_protocol::{Error, ErrorCode, Result, SandboxId, frame};
use serde::Serialize;

use super::Service;
use super::once::send_recorded;
use crate::journal::{Call, Direction};
use crate::sandboxes::Recorded;

impl Service {
    pub(super) async fn log(
        &self,
        id: &SandboxId,
        only_running: bool,
        output: &Outlet,
    ) -> Result<Response> {
        let (sandboxes, sandbox) = (self.sandboxes.clone(), self.sandboxes.find(id).await?);
        let entries = blocking(move || {
            let (present, journal) = sandbox.history();
            let mut entries = BTreeMap::new();
            // A call is in every journal that goes on from it. The present one knows best how it ended.
            let mut add = |calls: Vec<Arc<Call>>, rollbacks| {
                for call in calls {
                    let identity = (call.begin.started_us, call.begin.sandbox.clone());
                    entries
                        .entry(identity)
                        .or_insert_with(|| call.describe(rollbacks, rollbacks < present));
                }
            };
            add(if only_running { journal.running() } else { journal.calls()? }, present);
            let oldest = if only_running {
                present
            } else {
                *sandboxes.shelf().kept(&sandbox.id, present).start()
            };
            for rollbacks in oldest..present {
                if let Some(journal) = sandboxes.journal_of(&sandbox, rollbacks)? {
                    add(journal.calls()?, rollbacks);
                }
            }
            Ok(entries)
        });
        for entry in entries.await?.values() {
            send_item(output, entry).await?;
        }
        Ok(Response::Done {})
    }

    pub(super) async fn recorded(
        &self,
        id: &SandboxId,
        rollbacks: u32,
        number: u64,
        output: &Outlet,
    ) -> Result<Response> {
        let (sandboxes, sandbox) = (self.sandboxes.clone(), self.sandboxes.find(id).await?);
        let missing = || {
            Error::new(ErrorCode::NotFound, format!("the journal of sandbox {id} has no such call"))
        };
        let journal = blocking(move || sandboxes.journal_of(&sandbox, rollbacks))
            .await?
            .ok_or_else(missing)?;
        let recorded = Recorded { call: journal.call(number)?.ok_or_else(missing)?, journal };
        // One may be whole although the other is not.
        let input = send_recorded(&recorded, Direction::Input, output).await;
        input
            .and(send_recorded(&recorded, Direction::Output, output).await)
            .map(|()| Response::Done {})
    }
}

pub async fn send_item(output: &Outlet, item: &impl Serialize) -> Result<()> {
    let frame = frame::encode(item).map_err(Error::platform)?;
    output.send(Stream::Stdout, &frame).await.map_err(Error::platform)
}
