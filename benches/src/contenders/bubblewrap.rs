//! bubblewrap with every namespace. It sets up no cgroup, seccomp filter or writable layer.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use tempfile::TempDir;

use super::Contender;
use crate::busybox;
use crate::process::{self, Process};

pub struct Bubblewrap {
    idle: Vec<Process>,
    root: TempDir,
}

impl Bubblewrap {
    pub fn new() -> Result<Self> {
        Ok(Self { idle: Vec::new(), root: busybox::root()? })
    }

    /// Runs `argv` on the files in `root`.
    pub fn command(root: &Path, argv: &[&str]) -> Command {
        let mut bwrap = Command::new("bwrap");
        bwrap.args(["--unshare-all", "--die-with-parent", "--ro-bind"]).arg(root);
        bwrap.args(["/", "--proc", "/proc", "--dev", "/dev"]).args(argv);
        bwrap
    }

    fn run(&self, argv: &[&str]) -> Command {
        Self::command(self.root.path(), argv)
    }
}

impl Contender for Bubblewrap {
    fn name(&self) -> String {
        "bubblewrap".into()
    }

    fn time_to_first_output(&mut self) -> Result<Duration> {
        process::time_to_first_output(&mut self.run(&busybox::COMMAND))
    }

    fn add_idle_sandbox(&mut self) -> Result<()> {
        let mut sandbox = Process::spawn(&mut self.run(&busybox::COMMAND_THEN_IDLE))?;
        sandbox.await_output()?;
        self.idle.push(sandbox);
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        self.idle.clear();
        Ok(())
    }
}
