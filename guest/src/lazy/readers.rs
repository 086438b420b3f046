//! The reads that are under way, and whose they are.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io};

use dsec_layerfs::Digest;
use dsec_protocol::SandboxId;

use super::tether::{Terms, record_failure};
use super::{Reader, Waited};
use crate::lock;

/// Whoever has a read under way at the end of such a period is taken to have waited through it.
const SAMPLE_EVERY: Duration = Duration::from_millis(20);

/// A thread, and the layer that it reads.
pub type Read = (u32, Digest);

pub struct Readers {
    guests: PathBuf,
    under_way: Mutex<HashMap<Read, usize>>,
    begun: Condvar,
}

impl Readers {
    /// `guests` holds the directory of each guest.
    pub fn new(guests: PathBuf) -> Self {
        Self { guests, under_way: Mutex::default(), begun: Condvar::new() }
    }

    /// Runs `work`, and if that fails marks whoever may see the failure.
    pub fn serve<T, E: ToString>(
        &self,
        read: Read,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Option<T> {
        *lock(&self.under_way).entry(read).or_default() += 1;
        self.begun.notify_one();
        let result = work();
        lock(&self.under_way).retain(|other, count| {
            *count -= usize::from(*other == read);
            *count > 0
        });
        result.map_err(|cause| self.blame(read, &cause.to_string())).ok()
    }

    /// Waits until someone reads, and says who has waited since.
    pub(super) fn sample(&self) -> Waited {
        let busy = self.begun.wait_while(lock(&self.under_way), |reads| reads.is_empty());
        drop(busy.unwrap_or_else(PoisonError::into_inner));
        let began = Instant::now();
        std::thread::sleep(SAMPLE_EVERY);
        let reads: Vec<_> = lock(&self.under_way).keys().copied().collect();
        let readers: HashSet<_> =
            reads.into_iter().filter_map(|read| self.identify(read)).collect();
        Waited { readers: readers.into_iter().collect(), time: began.elapsed() }
    }

    fn blame(&self, read: Read, cause: &str) {
        match self.identify(read) {
            None => {}
            Some(Reader::Guest(id)) => record_failure(&self.guests.join(id.as_str()), cause),
            Some(Reader::AnyOf(layer)) => {
                let is_exposed =
                    |terms: Terms| !terms.sees_failures && terms.layers.contains(&layer);
                (fs::read_dir(&self.guests).into_iter().flatten().flatten())
                    .filter(|guest| Terms::read(&guest.path()).is_some_and(is_exposed))
                    .for_each(|guest| record_failure(&guest.path(), cause));
            }
        }
    }

    /// `None` if the thread has ended: whoever else needs the same page asks for it again.
    fn identify(&self, (thread, layer): Read) -> Option<Reader> {
        // A thread outside this process's namespace has the id 0.
        let cgroups = match fs::read_to_string(format!("/proc/{thread}/cgroup")) {
            Err(error) if thread != 0 && error.kind() == io::ErrorKind::NotFound => return None,
            cgroups => cgroups.unwrap_or_default(),
        };
        // A guest's cgroup has the name of its directory, and the workload cannot leave it.
        let mut ids = cgroups.split(['/', '\n']).filter_map(|name| name.parse::<SandboxId>().ok());
        let id = ids.find(|id| self.guests.join(id.as_str()).is_dir());
        Some(id.map_or(Reader::AnyOf(layer), Reader::Guest))
    }
}
