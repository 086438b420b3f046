//! A module for each command. Each returns the process's exit code.

mod copy;
mod daemon;
mod doctor;
mod images;
mod run;
mod sandboxes;
mod snapshots;

use dsec_guest::IntoCallError;
use dsec_protocol::Result;

use crate::arguments::Subcommands;
use crate::{FAILED, output};

pub fn run(command: Subcommands) -> Result<u8> {
    match command {
        Subcommands::Run { sandbox, command } => as_client(run::run(sandbox, command)),
        Subcommands::Exec { id, context, command } => as_client(run::exec(id, context, command)),
        Subcommands::Create(options) => as_client(sandboxes::create(options)),
        Subcommands::Ls { quiet, format } => as_client(sandboxes::list(quiet, format)),
        Subcommands::Inspect { id, format } => as_client(sandboxes::inspect(id, format)),
        Subcommands::Rm { ids } => as_client(sandboxes::remove(ids)),
        Subcommands::Cp { source, destination } => as_client(copy::copy(&source, &destination)),
        Subcommands::Snapshot(options) => as_client(snapshots::snapshot(options)),
        Subcommands::Fork { id, count, files_only } => {
            as_client(snapshots::fork(id, count, files_only))
        }
        Subcommands::Rollback { id, snapshot, files_only } => {
            as_client(snapshots::roll_back(id, snapshot, files_only))
        }
        Subcommands::Pause(selection) => as_client(snapshots::pause(selection)),
        Subcommands::Resume(selection) => as_client(snapshots::resume(selection)),
        Subcommands::Image(command) => as_client(images::run(command)),
        Subcommands::Shutdown { destroy } => as_client(daemon::shutdown(destroy)),
        Subcommands::Doctor(format) => doctor::run(format),
        Subcommands::Daemon(options) => daemon::run(&options),
    }
}

/// Runs on one thread, which starts soonest.
fn as_client(work: impl Future<Output = Result<u8>>) -> Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().or_fail()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

/// The exit code of a command that goes on past a failure, and reports each.
fn report_each(results: impl IntoIterator<Item = Result<()>>) -> u8 {
    let failures = results.into_iter().filter_map(Result::err).map(output::note).count();
    if failures > 0 { FAILED } else { 0 }
}
