//! QEMU's microvm on KVM, restored from a snapshot on tmpfs.
//!
//! The guest is BusyBox in an initramfs, whose shell waits on the serial port. It has no other device.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use dsec_vmm::linux::{Initramfs, Kernel};
use rustix::io::{FdFlags, fcntl_setfd};
use tempfile::TempDir;

use super::Contender;
use crate::busybox;
use crate::process::Process;

const CMDLINE: &str = "console=ttyS0 loglevel=0 reboot=t panic=-1";
const INIT: &str = "#!/bin/sh
stty raw -echo
echo ready
while read -r line; do $line; done
";

pub struct Qemu {
    idle: Vec<Process>,
    directory: TempDir,
}

impl Qemu {
    /// Boots the guest once, and saves it.
    pub fn new(kernel: &Path) -> Result<Self> {
        let this = Self { idle: Vec::new(), directory: tempfile::tempdir_in("/dev/shm")? };
        let at = |name| this.directory.path().join(name);
        // As for dsec, the ELF: a bzImage would leave its litter in the snapshot.
        io::copy(&mut Kernel::at(kernel)?.elf()?, &mut File::create(at("vmlinux"))?)?;
        io::copy(&mut initramfs()?, &mut File::create(at("initramfs"))?)?;

        let mut boot = this.machine();
        boot.args(["-kernel", "vmlinux", "-initrd", "initramfs", "-append", CMDLINE]);
        let mut guest = Process::spawn(boot.args(["-monitor", "unix:monitor,server=on,wait=off"]))?;
        guest.await_output()?;
        // Saved while it runs, so that it resumes by itself when restored.
        let mut monitor = UnixStream::connect(at("monitor"))?;
        monitor.write_all(b"migrate_set_parameter max-bandwidth 100G\n")?;
        monitor.write_all(b"migrate \"exec:cat >snapshot\"\nquit\n")?;
        guest.finish()?;
        fs::remove_file(at("vmlinux"))?;
        Ok(this)
    }

    fn machine(&self) -> Command {
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.current_dir(&self.directory);
        // Without option ROMs, a restore need not load the kernel again.
        qemu.args(["-M", "microvm,x-option-roms=off", "-accel", "kvm", "-cpu", "host"]);
        qemu.args(["-m", &busybox::MEMORY_MIB.to_string(), "-nodefaults", "-no-user-config"]);
        qemu.args(["-display", "none", "-no-reboot", "-serial", "stdio"]);
        qemu
    }

    fn restore_and_run(&self) -> Result<(Process, Duration)> {
        let snapshot = File::open(self.directory.path().join("snapshot"))?;
        fcntl_setfd(&snapshot, FdFlags::empty())?;
        let source = format!("fd:{}", snapshot.as_raw_fd());
        let mut guest = Process::spawn(self.machine().args(["-incoming", &source]))?;
        // The restore overwrites the serial port, and with it the byte that it has taken by then.
        guest.send(&format!("  {}\n", busybox::COMMAND.join(" ")))?;
        let elapsed = guest.await_output()?;
        Ok((guest, elapsed))
    }
}

fn initramfs() -> Result<File> {
    let mut root = Initramfs::new();
    for directory in busybox::DIRECTORIES {
        root.dir(directory);
    }
    for applet in busybox::APPLETS {
        root.symlink(&format!("bin/{applet}"), "busybox");
    }
    root.file("bin/busybox", 0o755, busybox::executable()?).file("init", 0o755, INIT);
    Ok(root.char_device("dev/console", 5, 1).finish()?)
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
