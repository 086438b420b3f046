//! How processes have ended, whoever has reaped them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use dsec_protocol::ByteSize;
use rustix::process::Pid;
use tokio::io::Interest;
use tokio::sync::oneshot;

use crate::exec::Ending;
use crate::sys;

#[derive(Clone, Copy)]
pub struct Obituary {
    pub ending: Ending,
    pub peak_memory: ByteSize,
}

pub type Awaited = oneshot::Receiver<Obituary>;

/// Those who wait, each under a number.
#[derive(Default)]
pub struct Mourners(RefCell<HashMap<i64, oneshot::Sender<Obituary>>>);

impl Mourners {
    pub fn add(&self, number: i64) -> Awaited {
        let (sender, receiver) = oneshot::channel();
        self.0.borrow_mut().insert(number, sender);
        receiver
    }

    /// `status` is as `wait` gives it.
    pub fn tell(&self, number: i64, status: i32, peak_kib: u64) {
        if libc::WIFSTOPPED(status) {
            return;
        }
        let ending = match libc::WIFSIGNALED(status) {
            true => Ending::Signalled(libc::WTERMSIG(status)),
            false => Ending::Exited(libc::WEXITSTATUS(status)),
        };
        if let Some(mourner) = self.0.borrow_mut().remove(&number) {
            let _ = mourner.send(Obituary { ending, peak_memory: ByteSize(peak_kib << 10) });
        }
    }
}

/// Reaps the agent's own children.
pub struct Reaper(Mourners);

impl Reaper {
    pub fn start() -> io::Result<Rc<Self>> {
        let signals = sys::watch(sys::child_signals()?, Interest::READABLE)?;
        let reaper = Rc::new(Self(Mourners::default()));
        let reaping = reaper.clone();
        tokio::task::spawn_local(async move {
            let read = |signals: &OwnedFd| Ok(rustix::io::read(signals, &mut [0; 128])?);
            while signals.async_io(Interest::READABLE, read).await.is_ok() {
                while let Some((pid, status, peak_kib)) = sys::reap() {
                    reaping.0.tell(pid.into(), status, peak_kib);
                }
            }
        });
        Ok(reaper)
    }

    pub fn await_child(&self, pid: Pid) -> Awaited {
        self.0.add(pid.as_raw_nonzero().get().into())
    }
}
