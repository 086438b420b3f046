//! A group whose processes stand still.

use std::fs::{self, File};
use std::io;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Cgroup, Controller, write};

/// A process stops once it leaves the kernel, where it may be waiting for a slow disk.
const FREEZE_PATIENCE: Duration = Duration::from_secs(120);

impl Cgroup {
    /// Waits until the processes of a group that was told to freeze have done so.
    pub fn await_frozen(&self) -> io::Result<()> {
        let events = File::open(self.unified.join("cgroup.events"))?;
        let (began, mut text) = (Instant::now(), [0; 64]);
        loop {
            let length = rustix::io::pread(&events, &mut text, 0)?;
            if text[..length].split(|byte| *byte == b'\n').any(|line| line == b"frozen 1") {
                return Ok(());
            }
            if began.elapsed() > FREEZE_PATIENCE {
                return Err(io::Error::other("its processes do not stop"));
            }
            // The kernel holds back a second notice within 10 ms, which would be most of the wait.
            let pause =
                (began.elapsed() / 4).clamp(Duration::from_micros(200), Duration::from_secs(1));
            let pause = Timespec::try_from(pause).map_err(io::Error::other)?;
            let _ = poll(&mut [PollFd::new(&events, PollFlags::PRI)], Some(&pause));
        }
    }

    /// Drops the group's cached files, and swaps the rest out where the host has swap.
    pub fn reclaim(&self) -> io::Result<()> {
        if let Some(path) = self.v1.get(&Controller::Memory) {
            return write(&path.join("memory.force_empty"), "0");
        }
        // A running workload has no swap, which would extend its limit.
        let allow_swap = |most| write(&self.unified.join("memory.swap.max"), most);
        let has_swap = allow_swap("max").is_ok();
        let reclaimed =
            write(&self.unified.join("memory.reclaim"), &self.memory_charged()?.to_string());
        if has_swap {
            allow_swap("0")?;
        }
        match reclaimed {
            // It gave what it could.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            result => result,
        }
    }

    /// How many live processes the groups right below this one have.
    pub fn count_processes_below(&self) -> io::Result<usize> {
        let count = |group: io::Result<fs::DirEntry>| {
            // Its other entries are files, and a group may go at any time.
            let pids = fs::read_to_string(group?.path().join("cgroup.procs"));
            Ok(pids.map_or(0, |pids| pids.lines().count()))
        };
        fs::read_dir(&self.unified)?.map(count).sum()
    }
}
