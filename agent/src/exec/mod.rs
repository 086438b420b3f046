//! One command, from its fork to its verdict.

mod verdict;

use std::future::pending;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use dsec_protocol::mux::{Channels, Input, Stream};
use dsec_protocol::{Command, Control, Error, Exit, Outcome, Progress, Result, Truncated};
use rustix::process::WaitStatus;
use tokio::sync::{Notify, mpsc, watch};
pub use verdict::limit_behind;

use crate::api::Actor;
use crate::process::{Child, ParentEnds, Spawner, program};
use crate::streams::{Clock, End};

/// Sent by the caller, these ask for the command's end and not just for its attention.
const ENDING_SIGNALS: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

/// Twice: the first only hands over a line that has no newline.
const TERMINAL_END_OF_FILE: &[u8] = b"\x04\x04";

/// Tells of each output stream that the caller has closed it.
#[derive(Default)]
struct Unwanted([Notify; 2]);

impl Unwanted {
    fn of(&self, stream: Stream) -> &Notify {
        &self.0[usize::from(stream == Stream::Stderr)]
    }
}

pub async fn run(spawner: &Spawner, command: &Command, channels: Channels) -> Result<Exit> {
    let Channels { input, controls, output } = channels;
    let (clock, memory_before) = (Clock::start(&spawner.freezes), spawner.memory_tally());
    let (ParentEnds { stdin, stdout, stderr }, mut child) = match spawn(spawner, command) {
        Ok(spawned) => spawned,
        Err(error) => {
            let limit = limit_behind(&error)
                .ok_or_else(|| Error::platform(format!("cannot start the command: {error}")))?;
            return Ok(Exit::new(
                Outcome::Limit { limit },
                Truncated::default(),
                Duration::ZERO,
                Duration::ZERO,
            ));
        }
    };

    let (stdout, unwanted) = (Rc::new(stdout), Unwanted::default());
    let terminal = command.terminal.map(|_| stdout.clone());
    let has_ended = watch::Sender::new(false);
    let supervised = async {
        let ending = tokio::select! {
            ending = supervise(&mut child, timeout(command, &clock), controls, terminal.as_deref(), &unwanted) => ending,
            never = feed(stdin, input, command) => match never {},
        };
        has_ended.send_replace(true);
        // The verdict is settled now, however long the caller takes to read the output.
        let starvation = || spawner.memory_tally().starvation_since(memory_before);
        let outcome = match (ending, child.set_up_failure()) {
            (_, Some(failure)) => {
                Err(Error::platform(format!("cannot start the command: {failure}")))
            }
            (Ok(status), None) => verdict::judge(status, starvation),
            (Err(error), None) => {
                Err(Error::platform(format!("lost track of the command: {error}"))
                    .with_progress(Progress::Unknown))
            }
        };
        (outcome, clock.read())
    };
    let forward = async |end: Option<Rc<End>>, stream| {
        let ended = async { has_ended.subscribe().wait_for(|ended| *ended).await.is_ok() };
        let Some(end) = end else { return 0 };
        tokio::select! {
            left_out = end.forward(stream, &output, command.output_limit(), &clock, ended) => {
                end.discard_rest();
                left_out
            }
            // Dropping the end breaks the pipe.
            () = unwanted.of(stream).notified() => 0,
        }
    };
    let ((outcome, (duration, stalled)), stdout_cut, stderr_cut) = tokio::join!(
        supervised,
        forward(Some(stdout), Stream::Stdout),
        forward(stderr.map(Rc::new), Stream::Stderr),
    );
    Ok(Exit::new(outcome?, Truncated { stdout: stdout_cut, stderr: stderr_cut }, duration, stalled))
}

fn spawn<'a>(spawner: &'a Spawner, command: &Command) -> io::Result<(ParentEnds, Child<'a>)> {
    let (ours, theirs) = match command.terminal {
        Some(size) => spawner.terminal(size)?,
        None => spawner.pipes(command.stdin)?,
    };
    let actor = Actor { user: command.user.clone(), workdir: command.workdir.clone() };
    let child = spawner.spawn(&actor, theirs, |account| program::execute(command, account))?;
    Ok((ours, child))
}

async fn timeout(command: &Command, clock: &Clock<'_>) {
    match command.timeout_ms {
        Some(millis) => clock.reach(Duration::from_millis(millis)).await,
        None => pending().await,
    }
}

async fn feed(stdin: Option<End>, mut input: Input, command: &Command) -> std::convert::Infallible {
    if let Some(stdin) = stdin.filter(|_| command.stdin) {
        stdin.feed(&mut input).await;
        if stdin.is_reading_lines() {
            let _ = stdin.write(TERMINAL_END_OF_FILE).await;
        }
    }
    pending().await
}

/// Obeys the caller until the command ends. Returns `None` if it timed out.
async fn supervise(
    child: &mut Child<'_>,
    timeout: impl Future<Output = ()>,
    mut controls: mpsc::Receiver<Control>,
    terminal: Option<&End>,
    unwanted: &Unwanted,
) -> io::Result<Option<WaitStatus>> {
    let mut timeout = std::pin::pin!(timeout);
    let mut asked_to_end = false;
    let status = loop {
        tokio::select! {
            biased;
            status = child.wait() => break Some(status?),
            () = &mut timeout => break None,
            Some(control) = controls.recv() => match control {
                Control::Signal(libc::SIGKILL) => child.kill_all().await?,
                Control::Signal(signal) => {
                    asked_to_end |= ENDING_SIGNALS.contains(&signal);
                    child.signal(signal);
                }
                Control::Resize(size) => terminal.iter().for_each(|it| it.resize(size)),
                Control::CloseOutput(_) if terminal.is_some() => {
                    asked_to_end = true;
                    child.signal(libc::SIGHUP);
                }
                Control::CloseOutput(stream) => unwanted.of(stream).notify_one(),
                _ => {}
            },
        }
    };
    if asked_to_end || status.is_none() {
        child.kill_all().await?;
    }
    Ok(status)
}
