//! Commands and files, between a client and an agent. Each side's credit holds the other back, so
//! the daemon keeps at most a window of each stream, and it holds the agent to the call's limits.

use std::time::Duration;

use dsec_guest::agent::{Request, Response};
use dsec_protocol::mux::{Call, Channels, Event, Events, Outlet, Stream};
use dsec_protocol::{ByteSize, Command, Error, Exit, Outcome, Progress, Result};
use serde_bytes::ByteBuf;
use tokio::time::Instant;

use crate::Home;
use crate::sandboxes::Sandbox;

/// How long an agent may stay silent after a command's timeout has passed.
const SILENCE_PATIENCE: Duration = Duration::from_secs(60);

/// With less than this free, the host may have failed a sandbox's writes.
const FULL_DISK: ByteSize = ByteSize::mib(1);

/// What an honest agent stays within.
#[derive(Clone, Copy)]
struct Bounds {
    bytes_per_stream: u64,
    deadline: Option<Instant>,
}

const UNBOUNDED: Bounds = Bounds { bytes_per_stream: u64::MAX, deadline: None };

pub async fn exec(
    sandbox: &Sandbox,
    mut command: Command,
    channels: Channels,
    home: &Home,
) -> Result<Exit> {
    command.validate()?;
    sandbox.defaults().apply(&mut command);
    let deadline = |millis| Instant::now().checked_add(Duration::from_millis(millis));
    let bounds = Bounds {
        bytes_per_stream: command.output_limit(),
        deadline: command.timeout_ms.and_then(deadline),
    };
    let Response::Exit(exit) = relay(sandbox, &Request::Exec(command), channels, bounds).await?
    else {
        return Err(agent_fault("did not say how the command ended"));
    };
    if exit.outcome != (Outcome::Exited { exit_code: 0 })
        && home.free_space().is_ok_and(|free| free < FULL_DISK)
    {
        let message = format!(
            "the command failed while the host's disk was full, which may be why; free some space under {}",
            home.path().display()
        );
        return Err(Error::platform(message).with_progress(Progress::Unknown));
    }
    Ok(exit)
}

pub async fn upload(
    sandbox: &Sandbox,
    path: ByteBuf,
    name: ByteBuf,
    channels: Channels,
) -> Result<()> {
    let request = Request::Upload { actor: sandbox.defaults().actor(), path, name };
    relay(sandbox, &request, channels, UNBOUNDED).await.map(drop)
}

pub async fn download(sandbox: &Sandbox, path: ByteBuf, channels: Channels) -> Result<()> {
    let request = Request::Download { actor: sandbox.defaults().actor(), path };
    relay(sandbox, &request, channels, UNBOUNDED).await.map(drop)
}

async fn relay(
    sandbox: &Sandbox,
    request: &Request,
    channels: Channels,
    bounds: Bounds,
) -> Result<Response> {
    let guest = sandbox.guest()?;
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
        result = pass_output(events, &output, bounds) => result,
        _ = async { tokio::join!(pass_input, pass_controls) } => Err(Error::platform("the client has gone")),
    };
    match result {
        Ok(response) => Ok(response),
        Err(error) => Err(guest.explain(error).await),
    }
}

async fn pass_output(
    mut events: Events<Response>,
    output: &Outlet,
    bounds: Bounds,
) -> Result<Response> {
    let (mut stdout, mut stderr) = (0u64, 0u64);
    loop {
        // Time spent waiting for the client to read is not the agent's silence.
        let give_up =
            bounds.deadline.and_then(|at| at.max(Instant::now()).checked_add(SILENCE_PATIENCE));
        let event = match give_up {
            Some(at) => tokio::time::timeout_at(at, events.next()).await.ok(),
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
            return Err(agent_fault("sent more output than the limit allows"));
        }
        let _ = output.send(stream, &bytes).await;
    }
}

fn agent_fault(what: &str) -> Error {
    Error::platform(format!("the sandbox's agent {what}")).with_progress(Progress::Unknown)
}
