//! The reads that wait for the store, and those that fail.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io};

use dsec_layerfs::Digest;
use dsec_protocol::SandboxId;

use super::Waited;
use super::tether::{Terms, record_failure};
use crate::lock;

/// A layer that is being waited for at the end of such a period is taken to have been all through it.
const SAMPLE_EVERY: Duration = Duration::from_millis(20);

pub struct Readers {
    guests: PathBuf,
    waiting: Mutex<HashMap<Digest, usize>>,
    begun: Condvar,
}

impl Readers {
    /// `guests` holds the directory of each guest.
    pub fn new(guests: PathBuf) -> Self {
        Self { guests, waiting: Mutex::default(), begun: Condvar::new() }
    }

    /// Runs `read`, whose time counts as a wait for `layer`.
    pub fn wait_for<T>(&self, layer: Digest, read: impl FnOnce() -> T) -> T {
        *lock(&self.waiting).entry(layer).or_default() += 1;
        self.begun.notify_one();
        let result = read();
        lock(&self.waiting).retain(|other, count| {
            *count -= usize::from(*other == layer);
            *count > 0
        });
        result
    }

    /// Blocks until there is a wait, and for one period more.
    pub(super) fn sample(&self) -> Waited {
        let busy = self.begun.wait_while(lock(&self.waiting), |layers| layers.is_empty());
        drop(busy.unwrap_or_else(PoisonError::into_inner));
        let began = Instant::now();
        std::thread::sleep(SAMPLE_EVERY);
        Waited { layers: lock(&self.waiting).keys().copied().collect(), time: began.elapsed() }
    }

    /// Marks whoever will see that a read of `layer` by `thread` has failed. Anyone else who needs
    /// the same page asks for it again.
    pub fn blame(&self, thread: u32, layer: Digest, cause: &str) {
        // A thread outside this process's namespace has the id 0.
        let cgroups = match fs::read_to_string(format!("/proc/{thread}/cgroup")) {
            Err(error) if thread != 0 && error.kind() == io::ErrorKind::NotFound => return,
            cgroups => cgroups.unwrap_or_default(),
        };
        // A guest's cgroup has the name of its directory, and the workload cannot leave it.
        let ids = cgroups.split(['/', '\n']).filter_map(|name| name.parse::<SandboxId>().ok());
        if let Some(guest) = ids.map(|id| self.guests.join(id.as_str())).find(|it| it.is_dir()) {
            return record_failure(&guest, cause);
        }
        // It is a thread of the kernel, which may be reading for any guest.
        let is_exposed = |terms: Terms| !terms.sees_failures && terms.layers.contains(&layer);
        (fs::read_dir(&self.guests).into_iter().flatten().flatten())
            .filter(|guest| Terms::read(&guest.path()).is_some_and(is_exposed))
            .for_each(|guest| record_failure(&guest.path(), cause));
    }
}
