//! Threads that make file system calls for others, since a call on a dead share never returns.

use std::io;
use std::sync::Mutex;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::lock;
use crate::retry::{Failure, Outcome};

const MAX_IDLE: usize = 32;
/// With this many stuck, calls fail without being made until one comes back.
const MAX_STUCK: usize = 64;

/// The thread ends once this is dropped and its job is done.
struct Helper {
    jobs: Sender<Box<dyn FnOnce() + Send>>,
    thread: JoinHandle<()>,
}

impl Helper {
    fn spawn() -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let work = move || queue.into_iter().for_each(|job| job());
        Ok(Self { jobs, thread: thread::Builder::new().name("shared-store".into()).spawn(work)? })
    }
}

#[derive(Default)]
pub(super) struct Helpers {
    idle: Mutex<Vec<Helper>>,
    stuck: Mutex<Vec<JoinHandle<()>>>,
}

impl Helpers {
    /// Waits for `job` up to `limit`, after which it goes on unobserved.
    pub fn run<T: Send + 'static>(
        &self,
        limit: Duration,
        job: impl FnOnce() -> Outcome<T> + Send + 'static,
    ) -> Outcome<T> {
        let helper = self.hire()?;
        let (reply, replied) = mpsc::sync_channel(1);
        // A helper that has died drops the job, which ends the wait below.
        let _ = helper.jobs.send(Box::new(move || drop(reply.send(job()))));
        let Ok(outcome) = replied.recv_timeout(limit) else {
            lock(&self.stuck).push(helper.thread);
            return Err(hung());
        };
        let mut idle = lock(&self.idle);
        if idle.len() < MAX_IDLE {
            idle.push(helper);
        }
        outcome
    }

    fn hire(&self) -> Outcome<Helper> {
        {
            let mut stuck = lock(&self.stuck);
            stuck.retain(|thread| !thread.is_finished());
            if stuck.len() >= MAX_STUCK {
                return Err(hung());
            }
        }
        let idle = lock(&self.idle).pop();
        idle.map_or_else(Helper::spawn, Ok)
            .map_err(|error| Failure::passing(format!("no thread to be had: {error}")))
    }
}

pub(super) fn hung() -> Failure {
    Failure::passing("its file system does not answer")
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, RwLock};

    use super::*;
    use crate::retry::Patience;

    #[test]
    fn only_so_many_helpers_get_stuck_and_calls_resume_when_they_come_back() {
        let helpers = Helpers::default();
        let share = Arc::new(RwLock::new(()));
        let outage = share.write().unwrap();
        for _ in 0..2 * MAX_STUCK {
            let share = share.clone();
            let job = move || share.read().map(drop).map_err(|_| hung());
            assert!(helpers.run(Duration::from_millis(1), job).is_err());
        }
        assert_eq!(lock(&helpers.stuck).len(), MAX_STUCK);

        drop(outage);
        let patience = Patience::starting_now(Duration::from_secs(60));
        assert!(patience.run(|patience| helpers.run(patience.left(), || Ok(()))).is_ok());
    }
}
