//! The script and the named pipes of one command of a session. A running shell can be given no
//! descriptors, only paths.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use dsec_protocol::{Error, ErrorCode, Result};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, fchmod, fstat, mknodat, openat, unlinkat};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::streams::End;

/// The sandbox's own, in memory, and not part of a container's snapshots.
const DIRECTORY: &str = "/dev";

/// The names go when this is dropped.
pub struct Pipes {
    token: String,
    /// A reader sees the end of a pipe only once that has had a writer, and the shell may never be one.
    writers: Vec<OwnedFd>,
}

impl Pipes {
    /// Also returns the agent's ends of standard output and standard error.
    pub fn make(script: &[u8]) -> Result<(Self, [End; 2])> {
        let make = || {
            let mut random = [0; 8];
            getrandom(&mut random, GetRandomFlags::empty())?;
            let mut pipes =
                Self { token: format!("{:016x}", u64::from_ne_bytes(random)), writers: Vec::new() };
            let [source, stdout, stderr] = pipes.paths();
            File::create_new(source)?.write_all(script)?;
            let ends = [pipes.open_new(&stdout)?, pipes.open_new(&stderr)?];
            io::Result::Ok((pipes, ends))
        };
        make().map_err(|error| {
            let message = format!("cannot make a session's files in {DIRECTORY}: {error}");
            Error::new(ErrorCode::SandboxBroken, message)
        })
    }

    /// No other command has it.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Those of the script, of standard output and of standard error.
    pub fn paths(&self) -> [String; 3] {
        ["sh", "out", "err"].map(|suffix| format!("{DIRECTORY}/.dsec-{}.{suffix}", self.token))
    }

    fn open_new(&mut self, path: &str) -> io::Result<End> {
        let open = |access| {
            openat(
                CWD,
                path,
                access | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )
        };
        mknodat(CWD, path, FileType::Fifo, Mode::empty(), 0)?;
        let pipe = open(OFlags::RDONLY)?;
        if FileType::from_raw_mode(fstat(&pipe)?.st_mode) != FileType::Fifo {
            return Err(io::Error::other("a process of the sandbox has replaced one"));
        }
        fchmod(&pipe, Mode::from_raw_mode(0o622))?;
        self.writers.push(open(OFlags::WRONLY)?);
        End::new(pipe)
    }
}

impl Drop for Pipes {
    fn drop(&mut self) {
        for path in self.paths() {
            let _ = unlinkat(CWD, path, AtFlags::empty());
        }
    }
}
