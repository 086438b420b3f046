//! Which waiting creates may start.
//!
//! Most sandboxes use a small part of what they ask for, so running ones count at their measured
//! use. One that is starting cannot be measured yet, and counts at an estimate until it runs.

use std::collections::HashMap;
use std::time::Duration;

use crate::queue::FairQueue;

/// The operator's choices.
#[derive(Debug, Clone, Copy)]
pub struct Policy {
    /// The bytes of memory that all sandboxes together may use.
    pub memory_budget: u64,
    /// How many sandboxes may be starting at once. More would only make each of them slower.
    pub start_slots: usize,
    /// How long a create waits without any create being admitted before it is refused.
    pub patience: Duration,
}

/// What a create needs.
#[derive(Debug, Clone, Copy)]
pub struct Demand {
    /// The sandbox's memory limit, in bytes.
    pub limit: u64,
    /// The bytes that it is expected to use once it has started.
    pub footprint: u64,
}

/// The host, as last measured.
#[derive(Debug, Clone, Copy)]
pub struct Observed {
    /// The time since any fixed moment.
    pub now: Duration,
    /// The bytes of memory that the sandboxes use and that cannot simply be dropped.
    pub memory_used: u64,
}

/// Names one create from [`Admission::enqueue`] to [`Admission::release`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

/// Why a create may not start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// It could never use its limit here.
    #[error("its memory limit is above the host's whole budget")]
    NeverFits,
    /// No room came free in time.
    #[error("the host is at capacity")]
    AtCapacity,
}

/// The end of a create's wait.
pub type Verdict = (Ticket, Result<(), Refusal>);

#[derive(Debug)]
struct Waiting {
    footprint: u64,
    since: Duration,
}

/// The creates that are waiting or starting.
#[derive(Debug)]
pub struct Admission {
    policy: Policy,
    waiting: FairQueue<Waiting>,
    /// The footprint of each create that is admitted and not yet released.
    starting: HashMap<Ticket, u64>,
    last_admitted: Duration,
    tickets: u64,
}

impl Admission {
    /// Starts with nobody waiting.
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            waiting: FairQueue::new(),
            starting: HashMap::new(),
            last_admitted: Duration::ZERO,
            tickets: 0,
        }
    }

    /// Refuses a create that no amount of waiting would help.
    pub fn check(&self, demand: Demand) -> Result<(), Refusal> {
        if demand.limit > self.policy.memory_budget { Err(Refusal::NeverFits) } else { Ok(()) }
    }

    /// Puts a create of `job` in line. Call [`Self::decide`] next.
    pub fn enqueue(&mut self, job: &str, demand: Demand, now: Duration) -> Result<Ticket, Refusal> {
        self.check(demand)?;
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        let footprint = demand.footprint.min(demand.limit);
        self.waiting.push(ticket, job, Waiting { footprint, since: now });
        Ok(ticket)
    }

    /// Forgets a create that has started, failed or been given up. Call [`Self::decide`] next.
    pub fn release(&mut self, ticket: Ticket) {
        self.waiting.remove(ticket);
        self.starting.remove(&ticket);
    }

    /// Whether any create is waiting, so that [`Self::decide`] may have more to say later.
    pub fn has_waiters(&self) -> bool {
        self.waiting.oldest().is_some()
    }

    /// Admits what fits, and refuses what has waited too long for memory.
    pub fn decide(&mut self, observed: Observed) -> Vec<Verdict> {
        let mut verdicts = Vec::new();
        let mut committed = observed.memory_used.saturating_add(self.starting.values().sum());
        while let Some((ticket, &Waiting { footprint, .. })) = self.waiting.next() {
            if self.starting.len() >= self.policy.start_slots {
                // The line is moving as fast as the host can go: a burst queues, it does not fail.
                return verdicts;
            }
            committed = committed.saturating_add(footprint);
            if committed > self.policy.memory_budget {
                break;
            }
            self.waiting.advance();
            self.starting.insert(ticket, footprint);
            self.last_admitted = observed.now;
            verdicts.push((ticket, Ok(())));
        }
        while let Some((ticket, oldest)) = self.waiting.oldest()
            && observed.now.saturating_sub(oldest.since.max(self.last_admitted))
                >= self.policy.patience
        {
            self.waiting.remove(ticket);
            verdicts.push((ticket, Err(Refusal::AtCapacity)));
        }
        verdicts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEMAND: Demand = Demand { limit: 80, footprint: 10 };

    fn admission(start_slots: usize) -> Admission {
        Admission::new(Policy {
            memory_budget: 100,
            start_slots,
            patience: Duration::from_secs(30),
        })
    }

    fn at(seconds: u64, memory_used: u64) -> Observed {
        Observed { now: Duration::from_secs(seconds), memory_used }
    }

    fn enqueue(admission: &mut Admission, job: &str) -> Ticket {
        admission.enqueue(job, DEMAND, Duration::ZERO).unwrap()
    }

    #[test]
    fn sandboxes_count_at_their_use_and_not_at_their_limit() {
        let mut admission = admission(100);
        for _ in 0..20 {
            enqueue(&mut admission, "a");
        }
        assert_eq!(admission.decide(at(0, 30)).len(), 7);
    }

    #[test]
    fn a_limit_above_the_budget_is_refused_at_once() {
        let demand = Demand { limit: 101, ..DEMAND };
        assert_eq!(admission(1).enqueue("a", demand, Duration::ZERO), Err(Refusal::NeverFits));
    }

    #[test]
    fn jobs_take_turns_and_a_slow_burst_never_fails() {
        let mut admission = admission(1);
        let [a1, a2, a3, b1, b2] =
            ["a", "a", "a", "b", "b"].map(|job| enqueue(&mut admission, job));
        for (minute, ticket) in (0..).zip([a1, b1, a2, b2, a3]) {
            assert_eq!(admission.decide(at(minute * 60, 0)), [(ticket, Ok(()))]);
            assert_eq!(admission.decide(at(minute * 60 + 59, 0)), []);
            admission.release(ticket);
        }
    }

    #[test]
    fn a_full_host_makes_creates_wait_and_then_refuses_them() {
        let mut admission = admission(4);
        let (first, second) = (enqueue(&mut admission, "a"), enqueue(&mut admission, "a"));
        assert_eq!(admission.decide(at(29, 95)), []);
        assert_eq!(admission.decide(at(29, 85)), [(first, Ok(()))]);
        assert_eq!(admission.decide(at(58, 85)), []);
        assert_eq!(admission.decide(at(59, 85)), [(second, Err(Refusal::AtCapacity))]);
        assert!(!admission.has_waiters());
    }

    #[test]
    fn every_create_gets_one_verdict_and_the_budget_holds() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut admission = admission(5);
        let (mut waiting, mut starting) = (Vec::new(), Vec::new());
        for second in 0..5000 {
            let now = Duration::from_secs(second);
            if second < 4000 && rng.bool() {
                waiting
                    .push(admission.enqueue(["a", "b", "c"][rng.usize(..3)], DEMAND, now).unwrap());
            }
            let leaving = if rng.u8(..10) == 0 { &mut waiting } else { &mut starting };
            if !leaving.is_empty() && rng.bool() {
                admission.release(leaving.swap_remove(rng.usize(..leaving.len())));
            }
            let used = if second % 200 < 60 { 100 } else { rng.u64(..100) };
            for (ticket, verdict) in admission.decide(at(second, used)) {
                waiting.swap_remove(waiting.iter().position(|other| *other == ticket).unwrap());
                if verdict.is_ok() {
                    starting.push(ticket);
                    assert!(starting.len() <= 5 && used + 10 * starting.len() as u64 <= 100);
                }
            }
        }
        assert_eq!(waiting, []);
    }
}
