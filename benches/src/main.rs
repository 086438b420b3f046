//! DSec's benchmarks, beside their peers. `./dev bench` runs them, and they print Markdown.
//!
//! Each contender is driven through its command line, and DSec also as a trainer would drive it.
//!
//! | Module | Job |
//! |---|---|
//! | `suites` | Who is compared with whom, and the targets |
//! | `contenders` | DSec, runc, bubblewrap and QEMU behind one interface |
//! | `measures` | Time to first output, memory when idle, the guest's page cache |
//! | `snapshots`, `trainer` | Snapshots, restores and forks, through the Rust client |
//! | `calls` | Function calls: their latency, and how many a second |
//! | `images` | A large image: its import, a cold start and a cached one |
//! | `busybox` | The root file system and the command that all contenders get |
//! | `host` | What the machine is, when it is quiet, and its disk |
//! | `process` | Running programs, with a limit on the wait |

#![forbid(unsafe_code)]

mod busybox;
mod calls;
mod contenders;
mod host;
mod images;
mod measures;
mod process;
mod snapshots;
mod suites;
mod trainer;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum, value_parser};

/// Measures dsec beside its peers.
#[derive(Parser)]
struct Options {
    part: Part,
    /// Timed starts of each contender [default: 120 calls, 100 containers, 2000 execs, 10 microVMs, 5 snapshots, 3 images]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    samples: Option<u32>,
    /// Idle sandboxes to weigh [default: 100 containers, 8 microVMs]
    #[arg(long, value_parser = value_parser!(u32).range(2..))]
    idle: Option<u32>,
    /// One measure of the snapshots part [default: all]
    #[arg(long)]
    only: Option<snapshots::Measure>,
    /// The executable to measure [default: the dsec beside this program]
    #[arg(long)]
    dsec: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Function calls, beside a bare fork and bubblewrap
    Calls,
    /// Beside runc and bubblewrap
    Containers,
    /// A command from Python, beside a local one
    Exec,
    /// A large image, beside skopeo, umoci and runc; drops the host's page cache
    Images,
    /// Beside QEMU's microvm; needs a working KVM
    Microvms,
    /// Of microVMs, beside QEMU's; needs a working KVM
    Snapshots,
}

fn main() -> Result<()> {
    let options = Options::parse();
    ensure!(rustix::process::geteuid().is_root(), "the benchmarks need root; use ./dev bench");
    host::unwind_on_interrupt()?;
    let dsec = match options.dsec {
        Some(path) => path,
        None => std::env::current_exe()?.with_file_name("dsec"),
    };
    let Options { samples, idle, only, .. } = options;
    match options.part {
        Part::Calls => calls::run(&dsec, samples.unwrap_or(120)),
        Part::Containers => suites::containers(&dsec, samples.unwrap_or(100), idle.unwrap_or(100)),
        Part::Exec => suites::exec(&dsec, samples.unwrap_or(2000)),
        Part::Images => images::run(&dsec, samples.unwrap_or(3)),
        Part::Microvms => suites::microvms(&dsec, samples.unwrap_or(10), idle.unwrap_or(8)),
        Part::Snapshots => snapshots::run(&dsec, only, samples.unwrap_or(5)),
    }
}
