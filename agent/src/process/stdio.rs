//! A process's standard streams: pipes, or a terminal.

use std::io;
use std::os::fd::OwnedFd;

use dsec_protocol::WindowSize;
use rustix::fs::{Dir, Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};

use super::Spawner;
use crate::streams::End;

/// Terminals come from one pool for the whole kernel, so each sandbox gets a share.
pub const MAX_TERMINALS: usize = 256;

/// What the child gets as descriptors 0, 1 and 2.
pub struct ChildEnds {
    pub(super) streams: [OwnedFd; 3],
    pub(super) terminal: bool,
}

/// The agent's ends of them. A terminal has no separate error stream.
pub struct ParentEnds {
    pub stdin: Option<End>,
    pub stdout: End,
    pub stderr: Option<End>,
}

impl Spawner {
    /// Pipes, but `/dev/null` for input unless there is `stdin`.
    pub fn pipes(&self, stdin: bool) -> io::Result<(ParentEnds, ChildEnds)> {
        let (child_stdin, stdin) = if stdin {
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
            (reader, Some(End::new(writer)?))
        } else {
            (self.facilities.null.try_clone()?.into(), None)
        };
        let (stdout, child_stdout) = pipe_with(PipeFlags::CLOEXEC)?;
        let (stderr, child_stderr) = pipe_with(PipeFlags::CLOEXEC)?;
        Ok((
            ParentEnds { stdin, stdout: End::new(stdout)?, stderr: Some(End::new(stderr)?) },
            ChildEnds { streams: [child_stdin, child_stdout, child_stderr], terminal: false },
        ))
    }

    pub fn terminal(&self, size: WindowSize) -> io::Result<(ParentEnds, ChildEnds)> {
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let master = match openat(&self.facilities.terminals, "ptmx", flags, Mode::empty()) {
            // The same error means that the host's own pool is empty. Beside the terminals are
            // `.`, `..` and `ptmx`.
            Err(Errno::NOSPC)
                if Dir::read_from(&self.facilities.terminals)?.count() >= MAX_TERMINALS + 3 =>
            {
                return Err(io::ErrorKind::QuotaExceeded.into());
            }
            result => result?,
        };
        unlockpt(&master)?;
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let peer = ioctl_tiocgptpeer(&master, flags)?;
        let (stdin, stdout) = (End::new(master.try_clone()?)?, End::new(master)?);
        stdout.resize(size);
        Ok((
            ParentEnds { stdin: Some(stdin), stdout, stderr: None },
            ChildEnds { streams: [peer.try_clone()?, peer.try_clone()?, peer], terminal: true },
        ))
    }
}
