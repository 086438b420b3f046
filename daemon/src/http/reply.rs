//! SandboxFusion's reply, from what came of a function call.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use dsec_protocol::api::{CallLimits, FunctionCall, Run};
use dsec_protocol::{Error, Limit, Outcome, Result};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde::Serialize;

/// A death by `SIGKILL`, as Python's `subprocess` reports it.
const KILLED: i32 = -9;

pub type Response = hyper::Response<Full<Bytes>>;

pub fn json_response(json: Bytes) -> Response {
    let mut response = Response::new(Full::new(json));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

#[derive(Default, Serialize)]
pub struct Reply {
    status: Status,
    message: String,
    compile_result: Option<Step>,
    run_result: Option<Step>,
    /// Always null.
    executor_pod_name: (),
    files: BTreeMap<String, String>,
}

#[derive(Default, Serialize)]
enum Status {
    #[default]
    Success,
    Failed,
    SandboxError,
}

/// Compiling, or running.
#[derive(Serialize)]
struct Step {
    status: StepStatus,
    execution_time: f64,
    return_code: Option<i32>,
    stdout: String,
    stderr: String,
}

/// SandboxFusion also has `Error`, for faults of its own, but verl blames that on the program.
#[derive(Serialize)]
enum StepStatus {
    Finished,
    TimeLimitExceeded,
}

impl Reply {
    pub fn sandbox_error(message: String) -> Self {
        Self { status: Status::SandboxError, message, ..Self::default() }
    }

    pub fn verdict(runs: Vec<Run>, limits: &CallLimits) -> Result<Self> {
        let mut reply = Self::default();
        runs.into_iter().for_each(|run| reply.add(run, limits));
        if matches!(reply.status, Status::Success) && reply.run_result.is_none() {
            return Err(Error::platform("the call ended without running the program"));
        }
        Ok(reply)
    }

    fn add(&mut self, run: Run, limits: &CallLimits) {
        let (status, return_code) = match run.outcome {
            Outcome::Exited { exit_code } => (StepStatus::Finished, Some(exit_code.into())),
            Outcome::Signalled { signal } => (StepStatus::Finished, Some(-i32::from(signal))),
            Outcome::TimedOut | Outcome::Limit { limit: Limit::CpuTime } => {
                (StepStatus::TimeLimitExceeded, None)
            }
            Outcome::Limit { .. } => (StepStatus::Finished, Some(KILLED)),
        };
        if return_code != Some(0) {
            self.status = Status::Failed;
        }
        let [stdout, mut stderr] =
            [&run.stdout, &run.stderr].map(|it| String::from_utf8_lossy(it).into_owned());
        if let Outcome::Limit { limit } = run.outcome {
            self.message = describe(limit, &run, limits);
            // verl shows a model the output, but not the message.
            let gap = if stderr.is_empty() || stderr.ends_with('\n') { "" } else { "\n" };
            stderr.extend([gap, "dsec: ", &self.message, "\n"]);
        }
        let files = run.files.into_iter();
        self.files.extend(files.map(|(path, content)| (path, BASE64_STANDARD.encode(content))));
        let execution_time = Duration::from_micros(run.duration_us).as_secs_f64();
        let step = if run.compiler { &mut self.compile_result } else { &mut self.run_result };
        *step = Some(Step { status, execution_time, return_code, stdout, stderr });
    }

    pub fn to_json(&self) -> Vec<u8> {
        let mut json = serde_json::to_vec(self).expect("a reply has only strings for keys");
        json.shrink_to_fit();
        json
    }
}

fn describe(limit: Limit, run: &Run, limits: &CallLimits) -> String {
    let streams_fit = (run.stdout.len().max(run.stderr.len()) as u64) < limits.output.0;
    let amount = match limit {
        _ if run.compiler => return format!("the compiler was stopped at its {limit} limit"),
        Limit::Memory => format!(" of {}", limits.memory),
        Limit::Output if streams_fit => {
            format!(" of {} for fetch_files", FunctionCall::MAX_FETCHED)
        }
        Limit::Output => format!(" of {}", limits.output),
        Limit::Processes => format!(" of {}", limits.processes),
        _ => String::new(),
    };
    format!("the program was stopped at its {limit} limit{amount}")
}
