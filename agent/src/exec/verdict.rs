//! Whose doing a command's end was.

use std::io;

use dsec_protocol::{Error, Limit, Outcome, Progress, Result};
use rustix::process::WaitStatus;

use crate::process::Starvation;

/// The limit of the sandbox's, if any, that kept a process from starting.
pub fn limit_behind(error: &io::Error) -> Option<Limit> {
    match error.kind() {
        io::ErrorKind::WouldBlock => Some(Limit::Processes),
        io::ErrorKind::OutOfMemory => Some(Limit::Memory),
        io::ErrorKind::QuotaExceeded => Some(Limit::Terminals),
        _ => None,
    }
}

/// Judges a command that ended with `status`, or without one timed out.
pub fn judge(
    status: Option<WaitStatus>,
    starvation: impl FnOnce() -> Option<Starvation>,
) -> Result<Outcome> {
    let byte = |number: i32| u8::try_from(number).unwrap_or(u8::MAX);
    let (signal, code) =
        status.map_or((None, None), |it| (it.terminating_signal(), it.exit_status()));
    if code == Some(0) {
        return Ok(Outcome::Exited { exit_code: 0 });
    }
    // A shell whose last command was killed passes that on as its exit code.
    let killed = signal == Some(libc::SIGKILL) || code == Some(128 + libc::SIGKILL);
    Ok(match (starvation(), signal, code) {
        (Some(Starvation::Host), ..) => {
            let message = "the host ran out of memory and killed one of the sandbox's processes; \
                           run fewer sandboxes, or lower the daemon's --memory-budget";
            return Err(Error::platform(message).with_progress(Progress::Unknown));
        }
        (Some(Starvation::Sandbox), ..) if killed => Outcome::Limit { limit: Limit::Memory },
        (_, Some(signal), _) => Outcome::Signalled { signal: byte(signal) },
        (_, _, Some(code)) => Outcome::Exited { exit_code: byte(code) },
        (_, None, None) => Outcome::TimedOut,
    })
}
