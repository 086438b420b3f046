//! Commands and files, between a client and an agent. Each side's credit holds the other back, so
//! the daemon keeps at most a window of each stream, and it holds the agent to the call's limits.

use std::pin::pin;
use std::time::Duration;

use dsec_guest::Guest;
use dsec_guest::agent::{Request, Response};
use dsec_protocol::mux::{Call, Channels, Event, Events, Outlet, Stream};
use dsec_protocol::{ByteSize, Command, Error, Exit, Progress, Result};
use serde_bytes::ByteBuf;
use tokio::time::Instant;

use crate::sandboxes::Running;

/// How long an agent may stay silent after a command's timeout has passed.
const SILENCE_PATIENCE: Duration = Duration::from_secs(60);

/// The least time between two looks at a frozen guest.
const RECHECK: Duration = Duration::from_secs(10);

/// What an honest agent stays within.
struct Bounds {
    bytes_per_stream: u64,
    /// The error for more than that.
    too_much: Error,
    /// How long it may keep the daemon waiting, in all.
    time: Option<Duration>,
}

pub async fn exec(sandbox: &Running, mut command: Command, channels: Channels) -> Result<Exit> {
    command.validate()?;
    sandbox.makeup.defaults.apply(&mut command);
    let bounds = Bounds {
        bytes_per_stream: command.output_limit(),
        too_much: agent_fault("sent more output than the limit allows"),
        time: command.timeout_ms.map(Duration::from_millis),
    };
    match relay(sandbox, &Request::Exec(command), channels, bounds).await? {
        Response::Exit(exit) => Ok(exit),
        Response::Done {} => Err(agent_fault("did not say how the command ended")),
    }
}

pub async fn upload(
    sandbox: &Running,
    path: ByteBuf,
    name: ByteBuf,
    channels: Channels,
) -> Result<()> {
    let request = Request::Upload { actor: sandbox.makeup.defaults.actor(), path, name };
    let bounds =
        Bounds { bytes_per_stream: 0, too_much: agent_fault("answered with a file"), time: None };
    relay(sandbox, &request, channels, bounds).await.map(drop)
}

pub async fn download(sandbox: &Running, path: ByteBuf, channels: Channels) -> Result<()> {
    let request = Request::Download { actor: sandbox.makeup.defaults.actor(), path };
    // Else one sparse file, or one file under many names, could fill the client's disk.
    let most = ByteSize(2 * sandbox.makeup.capacity().0);
    let too_much = format!(
        "the copy is larger than {most}, twice what the sandbox can hold; copy less at once"
    );
    let too_much = Error::invalid(too_much).with_progress(Progress::Unknown);
    let bounds = Bounds { bytes_per_stream: most.0, too_much, time: None };
    relay(sandbox, &request, channels, bounds).await.map(drop)
}

async fn relay(
    sandbox: &Running,
    request: &Request,
    channels: Channels,
    bounds: Bounds,
) -> Result<Response> {
    let guest = &sandbox.guest;
    let Call { input: to_agent, controller, events } = guest.call(request).await?;
    let Channels { mut input, mut controls, output } = channels;
    let pass_input = async {
        while let Some(bytes) = input.read().await
            && to_agent.write(&bytes).await.is_ok()
        {}
        to_agent.close().await;
    };
    // This ends only when the client has gone.
    let pass_controls = async {
        while let Some(control) = controls.recv().await {
            controller.send(control).await;
        }
    };
    let result = tokio::select! {
        result = pass_output(guest, events, &output, bounds) => result,
        _ = async { tokio::join!(pass_input, pass_controls) } => Err(Error::platform("the client has gone")),
    };
    guest.verify()?;
    match result {
        Ok(response) => Ok(response),
        Err(error) => Err(guest.explain(error).await),
    }
}

async fn pass_output(
    guest: &Guest,
    mut events: Events<Response>,
    output: &Outlet,
    mut bounds: Bounds,
) -> Result<Response> {
    let (mut stdout, mut stderr) = (0u64, 0u64);
    loop {
        // Time spent waiting for the client to read is not the agent's silence.
        let event = match &mut bounds.time {
            Some(left) => within(left, guest, events.next()).await,
            None => Some(events.next().await),
        };
        let (stream, bytes) = match event {
            Some(Event::Output(stream, bytes)) => (stream, bytes),
            Some(Event::Done(result)) => return result,
            None => return Err(agent_fault("has stopped answering")),
        };
        let (stream, passed) = match stream {
            Stream::Stderr => (Stream::Stderr, &mut stderr),
            _ => (Stream::Stdout, &mut stdout),
        };
        *passed += bytes.len() as u64;
        if *passed > bounds.bytes_per_stream {
            return Err(bounds.too_much);
        }
        let _ = output.send(stream, &bytes).await;
    }
}

/// Waits for `event`, and takes the wait from `left`. Time for which `guest` is frozen is free.
async fn within<T>(
    left: &mut Duration,
    guest: &Guest,
    event: impl Future<Output = T>,
) -> Option<T> {
    let (began, frozen_before, mut event) = (Instant::now(), guest.time_frozen(), pin!(event));
    let waited = || began.elapsed().saturating_sub(guest.time_frozen() - frozen_before);
    while let Some(patience) = left.saturating_add(SILENCE_PATIENCE).checked_sub(waited()) {
        if let Ok(event) = tokio::time::timeout(patience.max(RECHECK), &mut event).await {
            *left = left.saturating_sub(waited());
            return Some(event);
        }
    }
    None
}

fn agent_fault(what: &str) -> Error {
    Error::platform(format!("the sandbox's agent {what}")).with_progress(Progress::Unknown)
}
