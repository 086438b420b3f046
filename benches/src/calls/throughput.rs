//! Calls a second, kept up for long enough that no pool of prepared children can hide their cost.

use std::thread;
use std::time::Instant;

use anyhow::{Result, anyhow};
use tokio::task::JoinSet;

use super::{Peers, SETTLING, call_and_check};
use crate::measures::verdict;
use crate::trainer::Trainer;

const CALLS: u32 = 10_000;
const PEER_RUNS_PER_WORKER: u32 = 25;
/// So that no CPU idles while a result is on its way.
const WORKERS_PER_CPU: u32 = 2;
/// The least that our rate may be, in the peer's.
const TARGET: f64 = 15.0;

pub fn compare(trainer: &Trainer, peers: &Peers) -> Result<()> {
    let workers = WORKERS_PER_CPU * u32::try_from(thread::available_parallelism()?.get())?;
    let calls_per_worker = CALLS.div_ceil(workers);
    let (runs, calls) = (workers * PEER_RUNS_PER_WORKER, workers * calls_per_worker);
    run_peers(peers, workers, 1)?;
    let theirs = rate(runs, || run_peers(peers, workers, PEER_RUNS_PER_WORKER))?;
    let ours = rate(calls, || make_calls(trainer, workers, calls_per_worker))?;

    println!("The same program, {workers} at a time, with every output checked. The peer starts");
    println!("Python under bubblewrap, with all namespaces, and imports numpy each time.\n");
    println!("| | n | A second | Ratio | Target |\n|---|--:|--:|--:|---|");
    println!("| bubblewrap + Python | {runs} | {theirs:.1} | 1.0 | |");
    let (ratio, outcome) = (ours / theirs, verdict(ours / theirs >= TARGET));
    println!("| Rust client | {calls} | {ours:.1} | {ratio:.1} | at least {TARGET}: {outcome} |\n");
    Ok(())
}

fn rate(count: u32, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    SETTLING.wait()?;
    let began = Instant::now();
    work().map(|()| f64::from(count) / began.elapsed().as_secs_f64())
}

fn run_peers(peers: &Peers, workers: u32, each: u32) -> Result<()> {
    thread::scope(|scope| {
        let work = || (0..each).try_for_each(|_| peers.run_in_bubblewrap());
        let threads: Vec<_> = (0..workers).map(|_| scope.spawn(work)).collect();
        threads
            .into_iter()
            .try_for_each(|it| it.join().map_err(|_| anyhow!("a worker panicked"))?)
    })
}

fn make_calls(trainer: &Trainer, workers: u32, each: u32) -> Result<()> {
    trainer.call(async |client| {
        let mut tasks = JoinSet::new();
        for _ in 0..workers {
            let client = client.clone();
            tasks.spawn(async move {
                for _ in 0..each {
                    call_and_check(&client).await?;
                }
                Ok(())
            });
        }
        tasks.join_all().await.into_iter().collect()
    })
}
