//! One run, from its files to its verdict.

use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use dsec_protocol::api::{CallLimits, Files, Run};
use dsec_protocol::{Error, Limit, Outcome, Result};

use super::cell::{Cell, Program, Streams, await_killed};
use super::meter::Meter;
use super::reaper::Awaited;
use super::slot::Slot;
use super::{Works, files, spawn};
use crate::api::Job;
use crate::exec::Ending;
use crate::streams::End;

const OVERFLOW: Outcome = Outcome::Limit { limit: Limit::Output };

pub async fn run(job: Job, slot: &Slot, cell: &mut Cell, works: &Works) -> Result<Run> {
    works.stalls.count(|| furnish(&job, slot, cell))?;
    let Job { argv, files, fetch, limits, .. } = job;
    let meter = Meter::start(slot, &works.stalls, limits);
    let mut program = start(argv, slot, cell, works).await.map_err(cannot_start)?;

    let Streams { stdout, stderr, control, .. } = &cell.streams;
    let [mut out, mut err] = [stdout, stderr].map(|end| Output::new(end, &limits));
    let ended = tokio::select! {
        biased;
        obituary = &mut program => Ok(obituary.ok()),
        reached = meter.await_limit() => Err(reached),
        () = out.await_overflow() => Err(OVERFLOW),
        () = err.await_overflow() => Err(OVERFLOW),
    };
    let usage = meter.usage();
    let obituary = match ended {
        Ok(obituary) => obituary,
        Err(_) => {
            cell.kill();
            await_killed(&mut program).await
        }
    };
    let obituary = obituary.ok_or_else(|| Error::platform("lost track of the call"))?;
    let [(stdout, stdout_fits), (stderr, stderr_fits)] = [out, err].map(Output::finish);
    if let report @ [_, ..] = &control.read_buffered()[..] {
        return Err(spawn::failure(report, &stderr));
    }
    let mut fetched = Some(Files::new());
    if fetch.as_ref().is_none_or(|names| !names.is_empty()) {
        cell.empty().await;
        fetched = works.stalls.count(|| files::take(&cell.scratch, fetch, &files));
    }

    let mut run = Run::new(match ended {
        Err(Outcome::TimedOut) => meter.judge(Ending::TimedOut)?,
        Err(limit) => limit,
        Ok(_) if !(stdout_fits && stderr_fits) || fetched.is_none() => OVERFLOW,
        Ok(_) if usage.cpu_time > meter.cpu_limit() => Outcome::Limit { limit: Limit::CpuTime },
        Ok(_) => meter.judge(obituary.ending)?,
    });
    let micros = |time: Duration| time.as_micros().try_into().unwrap_or(u64::MAX);
    (run.stdout, run.stderr, run.files) =
        (stdout.into(), stderr.into(), fetched.unwrap_or_default());
    (run.duration_us, run.stalled_us) = (micros(usage.ran), micros(usage.stalled));
    (run.cpu_us, run.peak_memory) = (micros(usage.cpu_time), obituary.peak_memory);
    Ok(run)
}

fn furnish(Job { stdin, files, limits, .. }: &Job, slot: &Slot, cell: &Cell) -> Result<()> {
    for (name, content) in files {
        files::put(&cell.scratch, slot.user, name, content).map_err(|error| {
            match error.kind() {
                io::ErrorKind::NotADirectory | io::ErrorKind::IsADirectory => Error::invalid(
                    format!("{name:?} is both a file and a directory, or is in a file"),
                ),
                _ => cannot_start(error),
            }
        })?;
    }
    cell.streams
        .stdin
        .write_all_at(stdin, 0)
        .and_then(|()| slot.limit(limits))
        .map_err(cannot_start)
}

async fn start(
    argv: Vec<String>,
    slot: &Slot,
    cell: &mut Cell,
    works: &Works,
) -> io::Result<Awaited> {
    match std::mem::replace(&mut cell.program, Program::Started) {
        Program::Waiting(child) => {
            cell.streams.control.write(argv.join("\0").as_bytes()).await.map(|()| child)
        }
        Program::Unborn(ends) => {
            let pid = spawn::in_cell(&spawn::command(argv, &works.env), slot, &cell.keeper, &ends)?;
            Ok(works.reaper.await_child(pid))
        }
        Program::Started => Err(io::Error::other("its cell was used before")),
    }
}

fn cannot_start(error: io::Error) -> Error {
    Error::platform(format!("cannot start the call: {error}"))
}

struct Output<'a> {
    end: &'a End,
    bytes: Vec<u8>,
    limit: usize,
}

impl<'a> Output<'a> {
    fn new(end: &'a End, limits: &CallLimits) -> Self {
        Self { end, bytes: Vec::new(), limit: limits.output.0.try_into().unwrap_or(usize::MAX) }
    }

    async fn await_overflow(&mut self) {
        while self.bytes.len() <= self.limit {
            let Some(bytes) = self.end.read().await else { return std::future::pending().await };
            self.bytes.extend(bytes);
        }
    }

    /// Its bytes up to the limit, and whether that is all.
    fn finish(mut self) -> (Vec<u8>, bool) {
        self.bytes.extend(self.end.read_buffered());
        let fits = self.bytes.len() <= self.limit;
        self.bytes.truncate(self.limit);
        (self.bytes, fits)
    }
}
