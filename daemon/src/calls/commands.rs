//! Commands, between their clients and the journal. The other half is in `sandboxes::drive`.

use std::sync::Arc;

use dsec_protocol::api::{CallRef, Key, Request, Response};
use dsec_protocol::mux::{Channels, Input, MAX_DATA, Outlet};
use dsec_protocol::{Error, ErrorCode, Result, SandboxId};

use super::Service;
use crate::journal::Direction;
use crate::sandboxes::{Recorded, Sandbox};

impl Service {
    /// Starts the command of `request`, unless the journal has it under `key`.
    pub(super) async fn start(
        &self,
        id: &SandboxId,
        key: Option<&Key>,
        request: &Request,
    ) -> Result<(Recorded, bool)> {
        let sandbox = self.sandboxes.find(id).await?;
        loop {
            if let Some(earlier) = self.sandboxes.recall(&sandbox, key, request).await? {
                let had_ended = self.join(&sandbox, &earlier).await?;
                return Ok((earlier, had_ended));
            }
            if let Some(recorded) = self.sandboxes.start_command(&sandbox, key, request).await? {
                return Ok((recorded, false));
            }
        }
    }

    /// Finds a command, and says whether it had ended. If not, its sandbox is running on return.
    pub(super) async fn find_command(
        &self,
        id: &SandboxId,
        wanted: &CallRef,
    ) -> Result<(Recorded, bool)> {
        let sandbox = self.sandboxes.find(id).await?;
        let (found, name) = match wanted {
            CallRef::Key(key) => (
                self.sandboxes.look_up(&sandbox, key).await?,
                format!("with the key {:?}", key.name),
            ),
            CallRef::Number(number) => {
                let journal = sandbox.journal();
                (journal.call(*number)?.map(|call| Recorded { journal, call }), number.to_string())
            }
            _ => (None, "like that".to_owned()),
        };
        let found = found.filter(|it| it.call.command().is_some()).ok_or_else(|| {
            Error::new(
                ErrorCode::NotFound,
                format!("sandbox {id} has no command {name}; `dsec log {id}` lists them"),
            )
        })?;
        self.join(&sandbox, &found).await.map(|had_ended| (found, had_ended))
    }

    async fn join(&self, sandbox: &Arc<Sandbox>, Recorded { call, .. }: &Recorded) -> Result<bool> {
        let had_ended = !call.is_running();
        if !had_ended
            && let Err(error) = self.sandboxes.wake(sandbox).await
            && call.is_running()
        {
            return Err(error);
        }
        Ok(had_ended)
    }
}

/// Joins a client's `channels` to a command. The client's input belongs at `input_from`, or else after
/// what the command has had.
pub async fn follow(
    (recorded, had_ended): &(Recorded, bool),
    Channels { input, mut controls, output }: Channels,
    input_from: Option<u64>,
    output_from: u64,
) -> Result<Response> {
    let pass_input = async {
        pass_input(recorded, input, input_from).await?;
        std::future::pending().await
    };
    // This ends only when the client has gone.
    let pass_controls = async {
        while let Some(control) = controls.recv().await {
            recorded.call.steer(control);
        }
        Err(Error::platform("the client has gone"))
    };
    let mut response = tokio::select! {
        biased;
        result = pass_output(recorded, output_from, &output) => result,
        result = pass_input => result,
        result = pass_controls => result,
    }?;
    if let Response::Exit(exit) = &mut response {
        exit.recorded = *had_ended;
    }
    Ok(response)
}

async fn pass_input(recorded: &Recorded, mut input: Input, mut offset: Option<u64>) -> Result<()> {
    if !recorded.call.command().is_some_and(|command| command.stdin) {
        return Ok(());
    }
    while let Some(bytes) = input.read().await {
        feed(recorded, offset, &bytes, false).await?;
        offset = offset.map(|offset| offset + bytes.len() as u64);
    }
    feed(recorded, None, &[], input.was_closed()).await
}

/// Adds to a command's input, as fast as it reads.
pub async fn feed(
    Recorded { journal, call }: &Recorded,
    offset: Option<u64>,
    bytes: &[u8],
    close: bool,
) -> Result<()> {
    if !call.command().is_some_and(|command| command.stdin) {
        return Err(Error::invalid("the command takes no input; start it with stdin"));
    }
    for (done, piece) in (0..).step_by(MAX_DATA).zip(bytes.chunks(MAX_DATA)) {
        call.await_readers(Direction::Input).await;
        match offset {
            _ if !call.is_running() || call.is_input_closed() => return Ok(()),
            Some(offset) => journal.write_input_at(call, offset.saturating_add(done), piece)?,
            None => journal.write(call, dsec_protocol::mux::Stream::Stdin, piece)?,
        }
    }
    if close { journal.close_input(call) } else { Ok(()) }
}

async fn pass_output(
    Recorded { journal, call }: &Recorded,
    offset: u64,
    to: &Outlet,
) -> Result<Response> {
    let mut reader = journal.reader(call, Direction::Output, offset);
    loop {
        match reader.next().await {
            Ok(Some((stream, bytes))) => to.send(stream, &bytes).await.map_err(Error::platform)?,
            Ok(None) => return call.await_end().await.result,
            // The call's own failure says more, and may be the cause.
            Err(error) => return Err(call.end().and_then(|end| end.result.err()).unwrap_or(error)),
        }
    }
}
