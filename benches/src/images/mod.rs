//! What a large image costs to import, to start on a cold host, and to run once it is cached.

mod cached;
mod cold;
mod imports;
mod layout;
mod peers;
#[path = "../../../remote/tests/support/servers.rs"]
mod servers;
mod stores;

use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dsec_protocol::api::Kind;

use self::layout::Layout;
use self::peers::Peers;
use self::stores::Store;
use crate::contenders::{Dsec, Spares};
use crate::host::{self, Settling};

const IMAGE: &str = "large";
const COMMAND: [&str; 3] = ["python3", "-c", "import numpy"];

/// The targets are set for an image of at least this many bytes, unpacked.
const MIN_SIZE: u64 = 2_000_000_000;

const SETTLING: Settling = Settling { window: Duration::from_millis(250), attempts: 20 };

/// Each round measures everything once, so that a change in the host's speed touches all alike.
pub fn run(dsec: &Path, rounds: u32) -> Result<()> {
    println!("## Images\n\n{}\n", host::describe()?);
    let layout = Layout::open(host::fixture("DSEC_TEST_LARGE_IMAGE")?)?;
    let (peers, s3) = (Peers::serving(&layout)?, Store::s3()?);
    // Only to fill it: the time would be mostly that of a server on the same CPUs.
    imports::time(dsec, &layout, Some(&s3))?;

    let (mut imports, mut starts, mut unpacked) = (Vec::new(), Vec::new(), None);
    for _ in 0..rounds {
        let directory = Store::directory()?;
        let local = imports::time(dsec, &layout, None)?;
        let shared = imports::time(dsec, &layout, Some(&directory))?;
        let ours = [cold::start_twice(dsec, &s3)?, cold::start_twice(dsec, &directory)?];
        let (steps, runc) = peers.start_cold()?;
        imports.push(imports::Round { local, shared, umoci: steps.unpack });
        starts.push(cold::Round { ours, peers: steps });
        unpacked = Some(runc);
    }

    let mut runc = unpacked.context("there were no rounds")?;
    let size = host::size_of_tree(&runc.root())?;
    ensure!(size >= MIN_SIZE, "the image has only {size} bytes; add packages in scripts/fixture");
    let (layers, compressed) = (layout.layers, layout.compressed_size);
    println!("The image is Debian with scientific Python and compilers: {} MB", size / 1_000_000);
    println!("unpacked, and {} MB in {layers} gzip layers.", compressed / 1_000_000);
    println!("The command is `python3 -c \"import numpy\"`, in a container with all CPUs.\n");
    cold::print_times(&starts);
    cold::print_bytes(&starts, size, compressed);
    imports::print(&imports);
    cached::compare(&new_host(dsec, Some(&s3))?, &mut runc)
}

/// A running daemon with an empty home.
fn new_host(dsec: &Path, store: Option<&Store>) -> Result<Dsec> {
    let mut host = Dsec::new(dsec, Kind::Container, Spares::Default)?;
    match store {
        Some(store) => host.start_sharing(&store.url, &store.variables)?,
        None => host.start_with("")?,
    }
    Ok(host)
}

/// The peers see all the host's CPUs, and numpy starts a thread for each that it sees.
fn sandbox(host: &Dsec, verb: &str) -> Command {
    let mut dsec = host.sandbox(verb, IMAGE);
    dsec.arg(format!("--cpus={}", thread::available_parallelism().map_or(1, usize::from)));
    dsec
}

fn dsec_run(host: &Dsec) -> Command {
    let mut run = sandbox(host, "run");
    run.arg("--").args(COMMAND);
    run
}
