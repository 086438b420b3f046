//! The time and the bytes that a host needs to run a command in an image that it has never seen.

use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::peers::Steps;
use super::stores::Store;
use super::{SETTLING, dsec_run, new_host};
use crate::measures::ratios::{median, millis, print_header, print_row};
use crate::measures::verdict;
use crate::{host, process};

/// The most of the peers' time that a start may take.
const TIME_TARGET: f64 = 0.05;
/// The most of the image that it may fetch, in percent.
const BYTES_TARGET: f64 = 5.0;

/// Longer than a daemon waits before it records what was read.
const AFTERMATH: Duration = Duration::from_secs(4);

const STORES: [&str; 2] = ["S3", "Shared directory"];
const RUNS: [&str; 2] = ["first run ever", "with the record of earlier reads"];

pub struct Round {
    /// In the order of [`STORES`], and then of [`RUNS`].
    pub ours: [[Start; 2]; 2],
    pub peers: Steps,
}

pub struct Start {
    time: Duration,
    bytes: u64,
}

/// Runs the image for the first time ever, and then on another host.
pub fn start_twice(dsec: &Path, store: &Store) -> Result<[Start; 2]> {
    store.forget_reads()?;
    let first = start(dsec, store)?;
    ensure!(!store.records()?.is_empty(), "a run left no record of its reads in {}", store.url);
    Ok([first, start(dsec, store)?])
}

fn start(dsec: &Path, store: &Store) -> Result<Start> {
    let before = store.bytes_sent();
    let host = new_host(dsec, Some(store))?;
    host::drop_page_cache()?;
    SETTLING.wait()?;
    let time = process::time_to_exit(&mut dsec_run(&host))?;
    // A prefetch may outlast the command, and its bytes count too. A trickle is housekeeping.
    loop {
        let so_far = store.bytes_sent() - before;
        thread::sleep(AFTERMATH);
        let bytes = store.bytes_sent() - before;
        if bytes - so_far <= so_far / 100 {
            return Ok(Start { time, bytes });
        }
    }
}

pub fn print_times(rounds: &[Round]) {
    let peers =
        |of: fn(&Steps) -> Duration| rounds.iter().map(|it| millis(of(&it.peers))).collect();
    let [copy, unpack, run] =
        [peers(|it| it.copy), peers(|it| it.unpack), peers(|it| it.run)].map(median);
    println!("To the command's end on a cold host: a running daemon with an empty home, or an");
    println!("empty directory, and the page cache dropped. SeaweedFS and docker-registry are on");
    println!("loopback. The peers' time is the sum of skopeo copy ({copy:.0} ms), umoci unpack");
    println!("({unpack:.0} ms) and runc ({run:.0} ms), without the flush to disk after each.");
    println!("Medians of {}, interleaved.", rounds.len());
    print_header("ms", "dsec run", "skopeo + umoci + runc");
    for (store, store_name) in STORES.into_iter().enumerate() {
        for (run, run_name) in RUNS.into_iter().enumerate() {
            let ours = rounds.iter().map(|it| millis(it.ours[store][run].time)).collect();
            let series = [ours, peers(|it| it.copy + it.unpack + it.run)];
            print_row(&format!("{store_name}, {run_name}"), series, TIME_TARGET);
        }
    }
    println!();
}

pub fn print_bytes(rounds: &[Round], unpacked: u64, compressed: u64) {
    println!("All that S3 sent to such a host, counted on the wire by a proxy: headers, metadata");
    println!("and prefetch too, from the daemon's start until it had stopped fetching.\n");
    println!("| | MB | Of the unpacked image | Target | Of its gzip layers | Target |");
    println!("|---|--:|--:|---|--:|---|");
    for (run, name) in RUNS.into_iter().enumerate() {
        let bytes = median(rounds.iter().map(|it| it.ours[0][run].bytes as f64).collect());
        let [of_unpacked, of_compressed] = [unpacked, compressed].map(|size| {
            let percent = 100.0 * bytes / size as f64;
            format!("{percent:.2}% | {BYTES_TARGET}%: {}", verdict(percent <= BYTES_TARGET))
        });
        println!("| S3, {name} | {:.1} | {of_unpacked} | {of_compressed} |", bytes / 1e6);
    }
    println!();
}
