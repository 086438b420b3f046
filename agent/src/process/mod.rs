//! The workload's processes: starting them, and ending them with all that they started.

mod account;
mod child;
mod groups;
pub mod program;
mod stdio;

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

pub use account::Account;
use rustix::process::{Pid, WaitOptions, WaitStatus};
pub use stdio::{ChildEnds, ParentEnds};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

use self::groups::{Group, Groups};
use crate::api::Actor;
use crate::context::Context;
use crate::sys;

/// What starting a process takes, opened before the workload could replace any of it.
pub struct Facilities {
    groups: Groups,
    /// Any file with a line `oom_kill COUNT`.
    memory_events: File,
    null: File,
    terminals: File,
    /// Present where the out-of-memory killer could pick the agent.
    proc: Option<File>,
}

impl Facilities {
    /// Opens them in the stage, and gives the agent the settings that its children inherit.
    pub fn open(cgroup: OwnedFd, memory_events: File) -> io::Result<Self> {
        child::restrict_descendants().cannot("restrict the workload")?;
        let (null, terminals) = (File::open("dev/null")?, File::open("dev/pts")?);
        Ok(Self { groups: Groups::new(cgroup)?, memory_events, null, terminals, proc: None })
    }

    /// For an agent under the workload's memory limit: any of its children is killed before it.
    pub fn sharing_memory_limit(self) -> io::Result<Self> {
        Ok(Self { proc: Some(File::open("proc")?), ..self })
    }
}

/// Starts processes and, as PID 1 must, reaps every one.
pub struct Spawner {
    facilities: Facilities,
    awaited: RefCell<HashMap<Pid, oneshot::Sender<WaitStatus>>>,
}

impl Spawner {
    pub fn new(facilities: Facilities) -> io::Result<Rc<Self>> {
        let signals = sys::watch(sys::child_signals()?, Interest::READABLE)?;
        let spawner = Rc::new(Self { facilities, awaited: RefCell::default() });
        tokio::task::spawn_local(spawner.clone().reap(signals));
        Ok(spawner)
    }

    async fn reap(self: Rc<Self>, signals: AsyncFd<OwnedFd>) {
        let read = |signals: &OwnedFd| Ok(rustix::io::read(signals, &mut [0; 128])?);
        while signals.async_io(Interest::READABLE, read).await.is_ok() {
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                if let Some(waiter) = self.awaited.borrow_mut().remove(&pid) {
                    let _ = waiter.send(status);
                }
            }
        }
    }

    /// Runs `job` in a new process, as `actor` and with no more privilege than the workload has.
    /// If that cannot be arranged, `job` gets the reason instead of the account.
    pub fn spawn(
        &self,
        actor: &Actor,
        stdio: ChildEnds,
        job: impl FnOnce(io::Result<Account>) -> u8,
    ) -> io::Result<Child<'_>> {
        let Facilities { groups, proc, .. } = &self.facilities;
        let group = groups.take()?;
        let enter = || job(child::enter_workload(actor, &stdio, proc.as_ref()));
        let pid = sys::fork_into(group.as_fd(), enter)?;
        let (sender, status) = oneshot::channel();
        self.awaited.borrow_mut().insert(pid, sender);
        Ok(Child { pid, status, group })
    }

    /// How many processes the kernel has killed here for lack of memory.
    pub fn oom_kills(&self) -> Option<u64> {
        let mut text = [0; 8192];
        let length = self.facilities.memory_events.read_at(&mut text, 0).ok()?;
        let mut lines = str::from_utf8(&text[..length]).ok()?.lines();
        lines.find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    }
}

/// A process, and all that it starts. Dropping this leaves them running.
pub struct Child<'a> {
    pid: Pid,
    status: oneshot::Receiver<WaitStatus>,
    group: Group<'a>,
}

impl Child<'_> {
    /// Waits for the first process to end. It can be cancelled, and completes once.
    pub async fn wait(&mut self) -> io::Result<WaitStatus> {
        (&mut self.status).await.map_err(io::Error::other)
    }

    /// Signals its process group.
    pub fn signal(&self, signal: i32) {
        sys::signal_group(self.pid, signal);
    }

    /// Kills every process, however it has detached itself, and waits until they are gone.
    pub async fn kill_all(&mut self) -> io::Result<()> {
        self.group.kill().await
    }
}
