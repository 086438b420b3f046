//! DSec's scheduling policy. It does no I/O and reads no clock: the daemon tells it what it has
//! observed and what time it is, and carries out the verdicts.
//!
//! - [`Admission`]: which waiting creates may start.
//! - `queue`: the waiting line, in which jobs take turns.
#![forbid(unsafe_code)]

mod admission;
mod queue;

pub use admission::{Admission, Demand, Observed, Policy, Refusal, Ticket, Verdict};
