//! runc with its default configuration and a memory limit. BusyBox's root is read-only.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::Contender;
use crate::busybox;
use crate::process::{self, Process};

pub struct Runc {
    idle: Vec<(String, Process)>,
    started: u32,
    config: Value,
    bundle: TempDir,
    /// On tmpfs, as runc's default is.
    state: TempDir,
    _root: Option<TempDir>,
}

impl Runc {
    pub fn new() -> Result<Self> {
        let (root, bundle) = (busybox::root()?, tempfile::tempdir()?);
        process::run(Command::new("runc").arg("spec").current_dir(&bundle))?;
        let mut runc = Self::of_bundle(bundle)?;
        runc.config["root"]["path"] = json!(root.path());
        runc._root = Some(root);
        Ok(runc)
    }

    /// For the root and the configuration in `bundle`.
    pub fn of_bundle(bundle: TempDir) -> Result<Self> {
        let mut config: Value =
            serde_json::from_slice(&fs::read(bundle.path().join("config.json"))?)?;
        config["process"]["terminal"] = json!(false);
        config["linux"]["resources"]["memory"] = json!({ "limit": busybox::MEMORY_MIB << 20 });
        let state = tempfile::tempdir_in("/dev/shm")?;
        Ok(Self { idle: Vec::new(), started: 0, config, bundle, state, _root: None })
    }

    pub fn root(&self) -> PathBuf {
        self.bundle.path().join(self.config["root"]["path"].as_str().unwrap_or("rootfs"))
    }

    /// The command that runs `argv` in a new container.
    pub fn run(&mut self, argv: &[&str]) -> Result<Command> {
        let id = self.configure(argv)?;
        Ok(self.runc(&["run", &id]))
    }

    /// Has the bundle run `argv`, and returns an id for the container that will.
    fn configure(&mut self, argv: &[&str]) -> Result<String> {
        self.config["process"]["args"] = json!(argv);
        fs::write(self.bundle.path().join("config.json"), self.config.to_string())?;
        self.started += 1;
        Ok(format!("dsec-bench-{}-{}", std::process::id(), self.started))
    }

    fn runc(&self, arguments: &[&str]) -> Command {
        let mut runc = Command::new("runc");
        runc.current_dir(&self.bundle).arg("--root").arg(self.state.path()).args(arguments);
        runc
    }
}

impl Contender for Runc {
    fn name(&self) -> String {
        "runc".into()
    }

    fn time_to_first_output(&mut self) -> Result<Duration> {
        process::time_to_first_output(&mut self.run(&busybox::COMMAND)?)
    }

    fn add_idle_sandbox(&mut self) -> Result<()> {
        let id = self.configure(&busybox::COMMAND_THEN_IDLE)?;
        // Detached, so that runc's own memory does not count against it.
        let mut sandbox = Process::spawn(&mut self.runc(&["run", "--detach", &id]))?;
        let outcome = sandbox.await_output();
        self.idle.push((id, sandbox));
        outcome.map(drop)
    }

    fn stop(&mut self) -> Result<()> {
        // Each container ends as its stdin closes.
        let ids: Vec<_> = self.idle.drain(..).map(|(id, _)| id).collect();
        ids.iter()
            .try_for_each(|id| process::run(&mut self.runc(&["delete", "--force", id])).map(drop))
    }
}

impl Drop for Runc {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            eprintln!("{error:#}");
        }
    }
}
