//! Whether processes were killed for lack of memory, and who lacked it.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Starvation {
    /// The sandbox reached its own limit.
    Sandbox,
    /// It did not, so the killer was the host's.
    Host,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    kills: u64,
    times_at_limit: u64,
}

impl Tally {
    pub fn starvation_since(self, before: Self) -> Option<Starvation> {
        let at_limit = self.times_at_limit > before.times_at_limit;
        (self.kills > before.kills).then_some(if at_limit {
            Starvation::Sandbox
        } else {
            Starvation::Host
        })
    }
}

pub struct MemoryWatch {
    /// Has a line `oom_kill COUNT`, and on cgroup v2 also `oom COUNT`.
    events: File,
    /// On cgroup v1, an eventfd that counts in place of that second line, and its sum so far.
    alarm: Option<(File, Cell<u64>)>,
}

impl MemoryWatch {
    pub fn new(events: File, alarm: Option<File>) -> Self {
        Self { events, alarm: alarm.map(|alarm| (alarm, Cell::new(0))) }
    }

    pub fn tally(&self) -> Tally {
        let mut text = [0; 8192];
        let length = self.events.read_at(&mut text, 0).unwrap_or(0);
        let alarms = self.alarm.as_ref().map(|(alarm, sum)| {
            let mut count = [0; 8];
            let _ = rustix::io::read(alarm, &mut count);
            sum.update(|sum| sum + u64::from_ne_bytes(count));
            sum.get()
        });
        tally(str::from_utf8(&text[..length]).unwrap_or_default(), alarms)
    }
}

fn tally(events: &str, alarms: Option<u64>) -> Tally {
    let count = |name| events.lines().find_map(|line| line.strip_prefix(name)?.parse().ok());
    let kills = count("oom_kill ").unwrap_or(0);
    // In a machine of its own, every kill is the sandbox's.
    Tally { kills, times_at_limit: alarms.or_else(|| count("oom ")).unwrap_or(kills) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_is_the_sandboxs_only_if_it_reached_its_own_limit() {
        for (events, alarms, expected) in [
            ("max 9\noom 1\noom_kill 1\n", None, Some(Starvation::Sandbox)),
            ("max 9\noom 0\noom_kill 1\n", None, Some(Starvation::Host)),
            ("oom_kill_disable 0\noom_kill 1\n", Some(1), Some(Starvation::Sandbox)),
            ("oom_kill_disable 0\noom_kill 1\n", Some(0), Some(Starvation::Host)),
            ("pgfault 5\noom_kill 1\n", None, Some(Starvation::Sandbox)),
            ("oom 1\noom_kill 0\n", None, None),
        ] {
            assert_eq!(
                tally(events, alarms).starvation_since(Tally::default()),
                expected,
                "{events}"
            );
        }
    }
}
