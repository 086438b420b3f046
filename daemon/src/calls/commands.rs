//! Commands, between their clients and the journal. The other half is in `sandboxes::drive`.

use std::sync::Arc;

use dsec_protocol::api::{CallRef, Key, Request, Response};
use dsec_protocol::mux::{Channels, Input, MAX_DATA, Outlet, Stream};
use dsec_protocol::{Error, ErrorCode, Progress, Result, SandboxId};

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

    /// Adds to a command's input, as fast as it reads, and at most once under `key`.
    pub(super) async fn feed(
        &self,
        (id, key): (&SandboxId, Option<&Key>),
        wanted: &CallRef,
        bytes: &[u8],
        close: bool,
    ) -> Result<()> {
        let (Recorded { journal, call: command }, _) = self.find_command(id, wanted).await?;
        if !command.command().is_some_and(|command| command.stdin) {
            return Err(Error::invalid("the command takes no input; start it with stdin"));
        }
        if bytes.len() > MAX_DATA {
            return Err(Error::invalid(format!(
                "one feed takes at most {MAX_DATA} bytes; send several"
            )));
        }
        let key = key.cloned().map(|mut key| {
            key.input = Some(format!("{} {close} {}", command.begin.number, blake3::hash(bytes)));
            key
        });
        command.await_readers(Direction::Input).await;
        let request = Request::Feed {
            id: id.clone(),
            call: CallRef::Number(command.begin.number),
            bytes: Default::default(),
            close,
            offset: command.length(Direction::Input),
        };
        let earlier = key.as_ref().map(|key| journal.find(&key.name)).transpose()?.flatten();
        if let Some((earlier, key)) = earlier.zip(key.as_ref()) {
            return earlier.check_is(key, &request);
        }
        if !command.is_running() {
            return Ok(());
        }
        let Some(feed) = journal.begin(id, key.as_ref(), &request)? else { return Ok(()) };
        let written = journal.write(&command, Stream::Stdin, bytes);
        let written =
            written.and_then(|()| if close { journal.close_input(&command) } else { Ok(()) });
        journal.end(&feed, written.clone().map(|()| Response::Done {})).and(written)
    }

    async fn join(&self, sandbox: &Arc<Sandbox>, Recorded { call, .. }: &Recorded) -> Result<bool> {
        let had_ended = !call.is_running();
        if !had_ended
            && let Err(error) = self.sandboxes.wake(sandbox).await
            && call.is_running()
        {
            let may_have_run = if error.progress == Progress::SandboxLost {
                error.progress
            } else {
                Progress::Unknown
            };
            return Err(error.with_progress(may_have_run));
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

async fn pass_input(
    Recorded { journal, call }: &Recorded,
    mut input: Input,
    mut offset: Option<u64>,
) -> Result<()> {
    if !call.command().is_some_and(|command| command.stdin) {
        return Ok(());
    }
    while let Some(bytes) = input.read().await {
        call.await_readers(Direction::Input).await;
        match offset {
            _ if !call.is_running() || call.is_input_closed() => {}
            Some(offset) => journal.write_input_at(call, offset, &bytes)?,
            None => journal.write(call, Stream::Stdin, &bytes)?,
        }
        offset = offset.map(|offset| offset + bytes.len() as u64);
    }
    if input.was_closed() { journal.close_input(call) } else { Ok(()) }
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
