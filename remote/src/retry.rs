//! Which failures are tried again, and for how long.

use std::fmt;
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(40);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How long [`Retry::Briefly`] lasts.
const BRIEF: Duration = Duration::from_secs(2);
/// Even the last attempt gets a chance to succeed.
const SHORTEST_WAIT: Duration = Duration::from_millis(200);
const LONGEST_STALL: Duration = Duration::from_secs(20);
/// Keeps a patience of `Duration::MAX` from overflowing an `Instant`.
const LONGEST_PATIENCE: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// The result of one attempt.
pub(crate) type Outcome<T> = Result<T, Failure>;

/// Whether another attempt is worth making.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Retry {
    Never,
    /// More likely a mistake than an outage, so the user should hear of it soon.
    Briefly,
    Patiently,
}

/// Why one attempt failed.
pub(crate) struct Failure {
    /// The variant that the caller gets if this failure is the last.
    pub class: fn(String) -> Error,
    pub cause: String,
    pub retry: Retry,
    /// How long the server asked to be left alone.
    pub retry_after: Duration,
}

impl Failure {
    pub fn lasting(class: fn(String) -> Error, cause: impl Into<String>) -> Self {
        Self { class, cause: cause.into(), retry: Retry::Never, retry_after: Duration::ZERO }
    }

    pub fn passing(cause: impl Into<String>) -> Self {
        Self::lasting(Error::Unavailable, cause).retried(Retry::Patiently)
    }

    pub fn retried(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    /// The same failure, where even a likely mistake is waited out.
    pub fn patiently(self) -> Self {
        if self.retry == Retry::Briefly { self.retried(Retry::Patiently) } else { self }
    }

    pub fn advise(self, cure: &str) -> Self {
        Self { cause: format!("{}; {cure}", self.cause), ..self }
    }

    /// `action` completes "cannot ...".
    pub fn into_error(self, action: impl fmt::Display) -> Error {
        (self.class)(format!("cannot {action}: {}", self.cause))
    }
}

/// The time that one call has, over all its attempts.
pub(crate) struct Patience {
    whole: Duration,
    start: Instant,
    pause: Duration,
    /// Whether some failure so far looked like an outage, of which a refused connection may be part.
    outage: bool,
}

impl Patience {
    pub fn starting_now(whole: Duration) -> Self {
        let whole = whole.min(LONGEST_PATIENCE);
        Self { whole, start: Instant::now(), pause: FIRST_PAUSE, outage: false }
    }

    /// As much again, for a call that has made progress.
    pub fn renewed(&self) -> Self {
        Self::starting_now(self.whole)
    }

    /// The longest that an attempt may take from now.
    pub fn left(&self) -> Duration {
        self.whole.saturating_sub(self.start.elapsed()).max(SHORTEST_WAIT)
    }

    /// The longest that an attempt may make no progress, however much patience is left.
    pub fn stall(&self) -> Duration {
        (self.whole / 3).clamp(SHORTEST_WAIT, LONGEST_STALL)
    }

    /// Repeats `attempt` until it succeeds, fails for good, or has had its time.
    pub fn run<T>(mut self, mut attempt: impl FnMut(&Self) -> Outcome<T>) -> Outcome<T> {
        loop {
            match attempt(&self) {
                Ok(value) => return Ok(value),
                Err(failure) => self.wait_out(failure)?,
            }
        }
    }

    /// Sleeps until the next attempt is due, or gives the failure back if there will be none.
    pub fn wait_out(&mut self, failure: Failure) -> Outcome<()> {
        self.outage |= failure.retry == Retry::Patiently;
        let limit = match failure.retry {
            Retry::Never => return Err(failure),
            Retry::Briefly if !self.outage => self.whole.min(BRIEF),
            Retry::Briefly | Retry::Patiently => self.whole,
        };
        let spent = self.start.elapsed();
        let left = limit.saturating_sub(spent);
        if left.is_zero() {
            let cause = format!("{} (tried for {:.1} s)", failure.cause, spent.as_secs_f64());
            return Err(Failure { cause, ..failure });
        }
        if failure.retry_after > left {
            let seconds = failure.retry_after.as_secs();
            return Err(failure.advise(&format!("try again in {seconds} s")));
        }
        // Without jitter, the threads and hosts that failed together would come back together.
        let pause = self.pause.mul_f64(0.5 + fastrand::f64() / 2.0);
        thread::sleep(pause.max(failure.retry_after).min(left));
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        Ok(())
    }
}
