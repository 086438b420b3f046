//! The time that one call takes, beside a bare `fork`.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{IMAGE, OUTPUT, PROGRAM, Peers, SETTLING, call_and_check};
use crate::measures::{percentile_ms, verdict};
use crate::trainer::Trainer;
use crate::{host, process};

/// Contenders take turns by rounds, since a call that follows another's is not back to back.
const ROUNDS: u32 = 5;
/// The calls at the start of each round that do not count.
const WARM_UP: u32 = 3;

struct Pace {
    name: &'static str,
    pause: Duration,
    /// How many times the samples it takes.
    weight: u32,
    /// The most that a call's median may be, in medians of a bare fork.
    target: f64,
}

const PACES: [Pace; 2] = [
    Pace { name: "50 ms apart", pause: Duration::from_millis(50), weight: 1, target: 1.5 },
    Pace { name: "back to back", pause: Duration::ZERO, weight: 4, target: 2.5 },
];

pub fn compare(trainer: &Trainer, socket: &Path, peers: &Peers, samples: u32) -> Result<()> {
    println!("From the call to the checked result of a program that uses numpy. The peer is a");
    println!(
        "Python with numpy loaded that forks, runs the same code, leaves by `os._exit` and is"
    );
    println!("waited for, with no isolation. A pause lets the daemon prepare the next child.");
    println!("Each takes {ROUNDS} turns, which start with {WARM_UP} calls that do not count.\n");
    println!("| | n | p50 ms | p99 ms | p50 / fork's | p99 / fork's | Target for p50 |");
    println!("|---|--:|--:|--:|--:|--:|---|");
    for pace in PACES {
        let count = WARM_UP + (samples * pace.weight).div_ceil(ROUNDS);
        let contenders: [&dyn Fn() -> Result<Vec<Duration>>; 3] = [
            &|| time_script(peers.warm_fork(), count, pace.pause),
            &|| time_client(trainer, count, pace.pause),
            &|| time_script(sdk(socket)?, count, pace.pause),
        ];
        let mut times = [const { Vec::new() }; 3];
        for _ in 0..ROUNDS {
            for (contender, times) in contenders.iter().zip(&mut times) {
                SETTLING.wait()?;
                times.extend(contender()?.into_iter().skip(WARM_UP as usize));
            }
        }
        print_rows(&pace, times);
    }
    println!();
    Ok(())
}

fn print_rows(pace: &Pace, times: [Vec<Duration>; 3]) {
    let n = times[0].len();
    let percentiles = times.map(|mut times| {
        times.sort();
        [50, 99].map(|percent| percentile_ms(&times, percent))
    });
    let [fork_p50, fork_p99] = percentiles[0];
    let rows = [("Bare fork", None), ("Rust client", Some(pace.target)), ("Python SDK", None)];
    for ((name, target), [p50, p99]) in rows.into_iter().zip(percentiles) {
        let (ratio, tail_ratio) = (p50 / fork_p50, p99 / fork_p99);
        let outcome = target.map(|target| format!("{target}: {}", verdict(ratio <= target)));
        println!(
            "| {name}, {} | {n} | {p50:.2} | {p99:.2} | {ratio:.2} | {tail_ratio:.2} | {} |",
            pace.name,
            outcome.unwrap_or_default()
        );
    }
}

fn time_client(trainer: &Trainer, count: u32, pause: Duration) -> Result<Vec<Duration>> {
    let time_one = |_| {
        std::thread::sleep(pause);
        let began = Instant::now();
        trainer.call(call_and_check).map(|()| began.elapsed())
    };
    (0..count).map(time_one).collect()
}

fn sdk(socket: &Path) -> Result<Command> {
    let mut python = Command::new(host::fixture("DSEC_TEST_PYTHON")?);
    python.args(["-B", concat!(env!("CARGO_MANIFEST_DIR"), "/python/call_round_trip.py"), IMAGE]);
    python.env("DSEC_HOST", format!("unix:{}", socket.display()));
    Ok(python)
}

/// Runs a script that times the program itself, and prints the nanoseconds of each run.
fn time_script(mut script: Command, count: u32, pause: Duration) -> Result<Vec<Duration>> {
    script.args([PROGRAM, OUTPUT, &count.to_string(), &pause.as_secs_f64().to_string()]);
    let output = process::run(&mut script)?;
    ensure!(output.lines().count() == count as usize, "{script:?} printed {output:?}");
    output.lines().map(|line| Ok(Duration::from_nanos(line.parse()?))).collect()
}
