//! A slot's network namespace. Making and ending one costs more than a whole call, and few calls use
//! theirs. So it passes to the next run, unless it shows any trace of the last.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::process::Pid;

/// Every packet, and every attempt to send one, changes one of these.
const COUNTERS: [&str; 2] = ["dev", "snmp"];

pub struct Network {
    pub namespace: File,
    counters: Vec<File>,
    sockets: File,
    unused: Vec<u8>,
}

impl Network {
    /// That of `process`, which has just made it.
    pub fn of(process: Pid) -> io::Result<Self> {
        let open = |name: &str| File::open(format!("/proc/{process}/{name}"));
        let counters = COUNTERS.iter().map(|name| open(&format!("net/{name}")));
        let mut network = Self {
            namespace: open("ns/net")?,
            counters: counters.collect::<io::Result<_>>()?,
            sockets: open("net/sockstat")?,
            unused: Vec::new(),
        };
        network.unused = network.traces()?;
        Ok(network)
    }

    pub fn is_unused(&self) -> bool {
        self.traces().is_ok_and(|traces| traces == self.unused)
    }

    fn traces(&self) -> io::Result<Vec<u8>> {
        let mut buffer = [0; 4096];
        // A socket may outlive all processes, in a message to itself. The other lines count the host's.
        let length = self.sockets.read_at(&mut buffer, 0)?;
        let mut traces: Vec<_> =
            buffer[..length].iter().copied().take_while(|it| *it != b'\n').collect();
        for counters in &self.counters {
            let length = counters.read_at(&mut buffer, 0)?;
            traces.extend(&buffer[..length]);
        }
        Ok(traces)
    }
}
