//! What is shown of a run.

use std::io::{self, Write};
use std::path::PathBuf;

use dsec_protocol::api::Run;
use dsec_protocol::{Limit, Outcome, Result};
use serde_json::json;

use crate::output;

const SUCCESS: Outcome = Outcome::Exited { exit_code: 0 };

/// Its output, and what ended it. `input` tells the runs of a batch apart.
pub fn plain(run: &Run, input: Option<&PathBuf>) -> Result<()> {
    if run.compiler {
        // The streams are the program's alone, unless there is no program.
        if run.outcome != SUCCESS {
            pass_on(io::stderr(), &run.stdout)?;
            pass_on(io::stderr(), &run.stderr)?;
            output::note(why_not_compiled(run.outcome));
        }
        return Ok(());
    }
    pass_on(io::stdout(), &run.stdout)?;
    pass_on(io::stderr(), &run.stderr)?;
    match (why_killed(run.outcome), input) {
        (Some(why), None) => output::note(why),
        (Some(why), Some(input)) => output::note(format!("{}: {why}", input.display())),
        // One exit code cannot speak for a whole batch.
        (None, Some(input)) if run.outcome != SUCCESS => {
            output::note(format!("{}: the program ended with {}", input.display(), run.outcome));
        }
        (None, _) => {}
    }
    Ok(())
}

pub fn json(run: &Run, input: Option<&PathBuf>) -> Result<()> {
    let mut report = json!({
        "exit_code": null,
        "compiler": run.compiler,
        "input": input.map(|path| path.to_string_lossy()),
        "stdout": String::from_utf8_lossy(&run.stdout),
        "stderr": String::from_utf8_lossy(&run.stderr),
        "files": run.files.keys().collect::<Vec<_>>(),
        "duration_us": run.duration_us,
        "cpu_us": run.cpu_us,
        "stalled_us": run.stalled_us,
        "peak_memory": run.peak_memory,
    });
    for (name, value) in json!(run.outcome).as_object().into_iter().flatten() {
        report[name] = value.clone();
    }
    output::line(report)
}

/// A reader that has had enough, such as `head`, is no error.
fn pass_on(mut stream: impl Write, bytes: &[u8]) -> Result<()> {
    match stream.write_all(bytes).and_then(|()| stream.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(output::cannot_write(&error))
        }
        _ => Ok(()),
    }
}

fn why_not_compiled(outcome: Outcome) -> String {
    let why = match outcome {
        Outcome::TimedOut => "timed out; raise --compile-timeout".to_owned(),
        Outcome::Limit { limit } => format!("hit its {limit} limit"),
        Outcome::Exited { .. } | Outcome::Signalled { .. } => format!("ended with {outcome}"),
    };
    format!("the program did not compile: the compiler {why}")
}

fn why_killed(outcome: Outcome) -> Option<String> {
    let limit = match outcome {
        Outcome::Exited { .. } | Outcome::Signalled { .. } => return None,
        Outcome::TimedOut => return Some("the program timed out, and was killed".to_owned()),
        Outcome::Limit { limit } => limit,
    };
    let cure = match limit {
        Limit::Memory => "; raise --memory",
        Limit::Processes => "; raise --processes",
        Limit::CpuTime => "; raise --cpu-time",
        Limit::Output => "; raise --max-output",
        _ => "",
    };
    Some(format!("the program hit its {limit} limit{cure}"))
}
