//! The processes that a session's present command has started.
//!
//! They share a cgroup with the shell, since moving that to a new one would stop every fork on the host.

use std::collections::HashSet;
use std::{fs, io};

use crate::process::Child;
use crate::sys;

pub struct Offspring {
    /// What earlier commands have left running.
    elders: HashSet<i32>,
}

impl Offspring {
    pub fn from_now(shell: &Child) -> io::Result<Self> {
        Ok(Self {
            elders: shell.processes()?.into_iter().filter(|pid| *pid != shell.pid()).collect(),
        })
    }

    /// Signals all but the shell, the elders and their descendants. Returns how many that was.
    pub fn signal(&self, shell: &Child, signal: i32) -> io::Result<usize> {
        let mut processes = shell.processes()?;
        processes.retain(|pid| {
            let mut ancestry = std::iter::successors(Some(*pid), |pid| parent_of(*pid));
            *pid != shell.pid() && !ancestry.any(|pid| self.elders.contains(&pid))
        });
        processes.iter().for_each(|pid| sys::signal_process(*pid, signal));
        Ok(processes.len())
    }
}

fn parent_of(pid: i32) -> Option<i32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name, in parentheses, may hold anything. The state and the parent follow it.
    let after_name = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    after_name.split_whitespace().nth(1)?.parse().ok().filter(|parent| *parent > 1)
}
