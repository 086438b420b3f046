//! Running programs, with a limit on the wait.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::busybox;

/// Long enough to boot a guest in the lab.
const PATIENCE: Timespec = Timespec { tv_sec: 300, tv_nsec: 0 };

/// Runs a command that is not being timed, and returns what it printed.
pub fn run(command: &mut Command) -> Result<String> {
    let mut process = Process::spawn(command)?;
    let output = process.read_to_end()?;
    process.finish().map(|()| output)
}

/// Runs a command that must succeed, and returns the time from its spawn to its exit.
pub fn time_to_exit(command: &mut Command) -> Result<Duration> {
    let mut process = Process::spawn(command)?;
    let started = process.started;
    process.read_to_end()?;
    process.finish().map(|()| started.elapsed())
}

/// Runs a command that prints [`busybox::OUTPUT`] and exits, and returns the time to its first byte.
pub fn time_to_first_output(command: &mut Command) -> Result<Duration> {
    let mut process = Process::spawn(command)?;
    let elapsed = process.await_output()?;
    process.finish()?;
    Ok(elapsed)
}

/// A child that is killed on drop. Its stdin is a pipe that stays open.
pub struct Process {
    description: String,
    child: Child,
    stdout: ChildStdout,
    stderr: File,
    started: Instant,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let description = format!("{command:?}");
        let stderr = tempfile::tempfile()?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.try_clone()?);
        let started = Instant::now();
        let mut child = command.spawn().with_context(|| format!("cannot run {description}"))?;
        let stdout = child.stdout.take().context("stdout is a pipe")?;
        Ok(Self { description, child, stdout, stderr, started })
    }

    pub fn send(&mut self, input: &str) -> Result<()> {
        Ok(self.child.stdin.as_mut().context("stdin is a pipe")?.write_all(input.as_bytes())?)
    }

    /// Waits for [`busybox::OUTPUT`], and returns the time from the spawn to its first byte.
    pub fn await_output(&mut self) -> Result<Duration> {
        let (mut output, mut first_byte) = (Vec::new(), None);
        while output.len() < busybox::OUTPUT.len() && self.read_into(&mut output)? > 0 {
            first_byte.get_or_insert_with(Instant::now);
        }
        match first_byte {
            Some(first_byte) if output == busybox::OUTPUT.as_bytes() => {
                Ok(first_byte - self.started)
            }
            _ => bail!(self.complaint(&format!("printed \"{}\"", output.escape_ascii()))),
        }
    }

    /// All that it prints until it closes its stdout.
    pub fn read_to_end(&mut self) -> Result<String> {
        let mut output = Vec::new();
        while self.read_into(&mut output)? > 0 {}
        Ok(String::from_utf8(output)?)
    }

    /// Closes stdin, and waits for a successful exit.
    pub fn finish(mut self) -> Result<()> {
        let status = self.child.wait()?;
        ensure!(status.success(), self.complaint(&format!("ended with {status}")));
        Ok(())
    }

    fn read_into(&mut self, output: &mut Vec<u8>) -> Result<usize> {
        let ready = poll(&mut [PollFd::new(&self.stdout, PollFlags::IN)], Some(&PATIENCE))?;
        ensure!(ready > 0, self.complaint("hung"));
        let mut buffer = [0; 4096];
        let length = self.stdout.read(&mut buffer)?;
        output.extend(&buffer[..length]);
        Ok(length)
    }

    /// Says that it did `what`, with all that it wrote to stderr.
    pub fn complaint(&mut self, what: &str) -> String {
        let stderr = self.stderr.rewind().and_then(|()| io::read_to_string(&self.stderr));
        format!("{} {what}\n{}", self.description, stderr.unwrap_or_default())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
