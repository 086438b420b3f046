//! `dsec call`.

mod report;
mod request;

use std::fs;
use std::path::Path;

use dsec_protocol::api::Run;
use dsec_protocol::{Error, Progress, Result};

use crate::arguments::CallOptions;
use crate::connect::connect;
use crate::{output, session};

pub async fn call(options: CallOptions) -> Result<u8> {
    let failed = |error| session::conclude(Err(error), options.json.then(Default::default));
    Ok(run_all(&options).await.unwrap_or_else(failed))
}

/// Reports on each run as it ends, and returns the exit code of the first that failed.
async fn run_all(options: &CallOptions) -> Result<u8> {
    let call = request::read(options)?;
    let mut runs = connect().await?.call_function(call).await?;
    let (mut code, mut finished) = (0, 0);
    while let Some(run) = runs.next().await? {
        let input = options.inputs.get(finished).filter(|_| !run.compiler);
        let reported = if options.json {
            report::json(&run, input)
        } else {
            report::plain(&run, input.filter(|_| options.inputs.len() > 1))
        };
        reported.map_err(|error| error.with_progress(Progress::Unknown))?;
        if !run.compiler {
            finished += 1;
            save_fetched(&run, options, finished)?;
        }
        if code == 0 {
            code = session::exit_code(run.outcome);
        }
    }
    Ok(code)
}

/// Goes by the names that were asked for, so that no daemon chooses where this process writes.
fn save_fetched(run: &Run, options: &CallOptions, number: usize) -> Result<()> {
    for name in &options.fetch {
        let path = if options.inputs.len() > 1 { format!("{name}.{number}") } else { name.clone() };
        let Some(contents) = run.files.get(name) else {
            output::note(format!("{path} was not fetched: the program left no file {name}"));
            continue;
        };
        let directory = Path::new(&path).parent().map_or(Ok(()), fs::create_dir_all);
        directory.and_then(|()| fs::write(&path, contents)).map_err(|error| {
            Error::platform(format!("cannot write {path}: {error}"))
                .with_progress(Progress::Unknown)
        })?;
    }
    Ok(())
}
