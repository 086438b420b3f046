//! The line in front of create. The scheduler decides; this measures for it and wakes the callers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dsec_guest::Factory;
use dsec_protocol::{ByteSize, Error, ErrorCode, Result};
use dsec_scheduler::{Admission, Demand, Observed, Policy, Refusal, Ticket};
use tokio::sync::oneshot;

use crate::lock;

/// How long a create waits for memory to come free.
const PATIENCE: Duration = Duration::from_secs(30);

/// How often memory is measured while any create waits. At other times nothing polls.
const RECHECK_EVERY: Duration = Duration::from_millis(200);

/// A start spends part of its time waiting for the kernel, so a CPU can serve several.
const STARTS_PER_CPU: usize = 4;

pub struct Gate {
    factory: Arc<Factory>,
    budget: ByteSize,
    opened: Instant,
    line: Mutex<Line>,
}

struct Line {
    admission: Admission,
    callers: HashMap<Ticket, oneshot::Sender<std::result::Result<(), Refusal>>>,
    rechecking: bool,
}

/// A place in the line, and then the right to start a guest.
pub struct Pass {
    gate: Arc<Gate>,
    ticket: Ticket,
}

impl Gate {
    pub fn new(factory: Arc<Factory>, budget: ByteSize) -> Arc<Self> {
        Self::with_slots(factory, budget, STARTS_PER_CPU * cpus())
    }

    /// One that gives out so many passes at once.
    pub fn with_slots(factory: Arc<Factory>, budget: ByteSize, start_slots: usize) -> Arc<Self> {
        let admission =
            Admission::new(Policy { memory_budget: budget.0, start_slots, patience: PATIENCE });
        let line = Mutex::new(Line { admission, callers: HashMap::new(), rechecking: false });
        Arc::new(Self { factory, budget, opened: Instant::now(), line })
    }

    /// Refuses at once what [`Self::admit`] never would admit.
    pub fn check(&self, demand: Demand) -> Result<()> {
        lock(&self.line).admission.check(demand).map_err(|refusal| self.refuse(refusal, demand))
    }

    /// Waits for the scheduler's leave. Cancelling this leaves the line.
    pub async fn admit(self: &Arc<Self>, job: &str, demand: Demand) -> Result<Pass> {
        let (caller, verdict) = oneshot::channel();
        let pass = {
            let mut line = lock(&self.line);
            let ticket = line.admission.enqueue(job, demand, self.opened.elapsed());
            let ticket = ticket.map_err(|refusal| self.refuse(refusal, demand))?;
            line.callers.insert(ticket, caller);
            self.decide(&mut line);
            Pass { gate: self.clone(), ticket }
        };
        verdict.await.map_err(Error::platform)?.map_err(|refusal| self.refuse(refusal, demand))?;
        Ok(pass)
    }

    fn decide(self: &Arc<Self>, line: &mut Line) {
        if !line.admission.has_waiters() {
            return;
        }
        let memory_used = self.factory.memory_used(self.budget.0 / 2).unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot measure memory; admitting nothing");
            u64::MAX
        });
        for (ticket, verdict) in
            line.admission.decide(Observed { now: self.opened.elapsed(), memory_used })
        {
            let _ = line.callers.remove(&ticket).map(|caller| caller.send(verdict));
        }
        if line.admission.has_waiters() && !std::mem::replace(&mut line.rechecking, true) {
            let gate = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(RECHECK_EVERY).await;
                let mut line = lock(&gate.line);
                line.rechecking = false;
                gate.decide(&mut line);
            });
        }
    }

    fn refuse(&self, refusal: Refusal, demand: Demand) -> Error {
        let (budget, limit) = (self.budget, ByteSize(demand.limit));
        match refusal {
            Refusal::NeverFits => Error::invalid(format!(
                "{limit} of memory is more than this host's whole budget of {budget}; \
                 ask for less, or raise the daemon's --memory-budget"
            )),
            Refusal::AtCapacity => Error::new(
                ErrorCode::AtCapacity,
                format!(
                    "the host is at capacity: sandboxes have used its {budget} of memory for {PATIENCE:?}; \
                     remove some, or raise the daemon's --memory-budget"
                ),
            ),
        }
    }
}

pub fn cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut line = lock(&self.gate.line);
        line.callers.remove(&self.ticket);
        line.admission.release(self.ticket);
        self.gate.decide(&mut line);
    }
}
