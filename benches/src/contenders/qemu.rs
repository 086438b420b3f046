//! QEMU's microvm on KVM, restored from a snapshot on tmpfs.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use rustix::io::{FdFlags, fcntl_setfd};
use tempfile::NamedTempFile;

use super::{Contender, QemuGuest};
use crate::busybox;
use crate::process::Process;

pub struct Qemu {
    idle: Vec<Process>,
    snapshot: NamedTempFile,
}

impl Qemu {
    /// Boots the guest once, and saves it.
    pub fn new(kernel: &Path) -> Result<Self> {
        let snapshot = NamedTempFile::new_in("/dev/shm")?;
        QemuGuest::boot(kernel, busybox::MEMORY_MIB)?.migrate_to(snapshot.as_file())?;
        Ok(Self { idle: Vec::new(), snapshot })
    }

    fn restore_and_run(&self) -> Result<(Process, Duration)> {
        let snapshot = File::open(&self.snapshot)?;
        fcntl_setfd(&snapshot, FdFlags::empty())?;
        let source = format!("fd:{}", snapshot.as_raw_fd());
        let mut guest =
            Process::spawn(QemuGuest::machine(busybox::MEMORY_MIB).args(["-incoming", &source]))?;
        // The restore overwrites the serial port, and with it the byte that it has taken by then.
        guest.send(&format!("  {}\n", busybox::COMMAND.join(" ")))?;
        let elapsed = guest.await_output()?;
        Ok((guest, elapsed))
    }
}

impl Contender for Qemu {
    fn name(&self) -> String {
        "QEMU microvm".into()
    }

    fn time_to_first_output(&mut self) -> Result<Duration> {
        Ok(self.restore_and_run()?.1)
    }

    fn add_idle_sandbox(&mut self) -> Result<()> {
        self.idle.push(self.restore_and_run()?.0);
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        self.idle.clear();
        Ok(())
    }
}
