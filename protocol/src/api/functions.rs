//! Function calls: one short program, in a sandbox that exists only for it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{ByteSize, Error, Outcome, Result};

const MAX_DEPTH: usize = 32;
const MAX_DIRECTORIES: usize = 50_000;

/// Files by their paths, which are relative to the program's directory.
pub type Files = BTreeMap<String, ByteBuf>;

/// A program to run once, or once for each of many inputs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct FunctionCall {
    /// Its source.
    pub code: ByteBuf,
    /// The default is `python`.
    pub language: Option<String>,
    /// The default is the daemon's `call_image`.
    pub image: Option<String>,
    /// Python modules that are imported before the call, on top of those of the language.
    pub preload: Vec<String>,
    /// The standard input of each run. With none, there is one run with no input.
    pub inputs: Vec<ByteBuf>,
    /// What its directory starts with, beside its source.
    pub files: Files,
    /// The files to bring back from each run. Those that it does not leave are left out.
    pub fetch: Vec<String>,
    /// What each run may use.
    pub limits: CallLimits,
    /// Jobs take turns when calls have to wait.
    pub job: Option<String>,
    /// Fails with [`crate::ErrorCode::AtCapacity`] unless it has started after this many milliseconds.
    pub queue_timeout_ms: Option<u64>,
}

/// What one run may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct CallLimits {
    /// Wall time, without that spent waiting for the platform or for a CPU.
    pub timeout_ms: u64,
    /// The same for the compiler, which has no other limit of the caller's.
    pub compile_timeout_ms: u64,
    /// The CPU time of all its processes.
    pub cpu_time_ms: Option<u64>,
    /// Memory, with the files that it writes.
    pub memory: ByteSize,
    /// Each of its output streams.
    pub output: ByteSize,
    /// Processes and threads.
    pub processes: u32,
}

impl Default for CallLimits {
    fn default() -> Self {
        Self {
            timeout_ms: 10_000,
            compile_timeout_ms: 30_000,
            cpu_time_ms: None,
            memory: ByteSize::mib(512),
            output: ByteSize::mib(4),
            processes: 64,
        }
    }
}

/// What came of compiling the program, or of running it on one input.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Run {
    /// What ended it.
    #[serde(flatten)]
    pub outcome: Outcome,
    /// Whether this was the compiler. If that fails, no run follows.
    pub compiler: bool,
    /// Its standard output, up to the limit.
    pub stdout: ByteBuf,
    /// Its standard error, up to the limit.
    pub stderr: ByteBuf,
    /// The files that were asked for.
    pub files: Files,
    /// How long it ran, in microseconds, as its timeout counts that.
    pub duration_us: u64,
    /// The CPU time of all its processes.
    pub cpu_us: u64,
    /// How long it waited for its turn, and for the platform.
    pub stalled_us: u64,
    /// The resident memory of its largest process, with what that shares with a warm interpreter.
    pub peak_memory: ByteSize,
}

impl Run {
    /// One with no output, which has used nothing.
    pub fn new(outcome: Outcome) -> Self {
        let (stdout, stderr, files, duration_us, cpu_us, stalled_us) = Default::default();
        let (compiler, peak_memory) = (false, ByteSize(0));
        Self {
            outcome,
            compiler,
            stdout,
            stderr,
            files,
            duration_us,
            cpu_us,
            stalled_us,
            peak_memory,
        }
    }
}

impl FunctionCall {
    /// The most bytes of code, files and inputs in a call. With a frame's other fields it fits one.
    pub const MAX_BYTES: ByteSize = ByteSize::mib(28);
    /// The most bytes of files that one run gives back.
    pub const MAX_FETCHED: ByteSize = ByteSize::mib(12);
    /// The highest limit on each output stream.
    pub const MAX_OUTPUT: ByteSize = ByteSize::mib(8);
    /// The most inputs, files, files to fetch or modules to preload.
    pub const MAX_ITEMS: usize = 10_000;

    /// Refuses what no daemon would run.
    pub fn validate(&self) -> Result<()> {
        let Self { code, preload, inputs, files, fetch, limits, .. } = self;
        if [preload.len(), inputs.len(), files.len(), fetch.len()]
            .iter()
            .any(|n| *n > Self::MAX_ITEMS)
        {
            return Err(Error::invalid(format!(
                "a call has at most {} inputs, files, files to fetch and modules; make several",
                Self::MAX_ITEMS
            )));
        }
        let contents = inputs.iter().chain(files.values()).chain([code]).map(|it| it.len());
        let size = contents.chain(files.keys().chain(fetch).map(String::len)).sum::<usize>();
        if size as u64 > Self::MAX_BYTES.0 {
            return Err(Error::invalid(format!(
                "a call has at most {} of code, files and inputs; put large files in its image",
                Self::MAX_BYTES
            )));
        }
        let is_module = |name: &str| {
            name.len() <= 255
                && name
                    .split('.')
                    .all(|it| !it.is_empty() && it.chars().all(|c| c.is_alphanumeric() || c == '_'))
        };
        if let Some(name) = preload.iter().find(|name| !is_module(name)) {
            return Err(Error::invalid(format!(
                "{name:?} is not a module; name one such as numpy"
            )));
        }
        files.keys().chain(fetch).try_for_each(|path| check_path(path))?;
        let depths = || files.keys().chain(fetch).map(|path| path.matches('/').count());
        if depths().max() > Some(MAX_DEPTH) || depths().sum::<usize>() > MAX_DIRECTORIES {
            return Err(Error::invalid(format!(
                "a call's paths have at most {MAX_DEPTH} directories each, and {MAX_DIRECTORIES} together"
            )));
        }
        limits.validate()
    }
}

impl CallLimits {
    fn validate(&self) -> Result<()> {
        const DAY_MS: u64 = 24 * 3600 * 1000;
        let mut times =
            [self.timeout_ms, self.compile_timeout_ms].into_iter().chain(self.cpu_time_ms);
        let wanted = if !times.all(|time| (1..=DAY_MS).contains(&time)) {
            "limits on time from a millisecond to a day".to_owned()
        } else if self.memory < ByteSize::mib(16) {
            "at least 16M of memory".to_owned()
        } else if self.output > FunctionCall::MAX_OUTPUT {
            format!("at most {} of output", FunctionCall::MAX_OUTPUT)
        } else if !(1..=4096).contains(&self.processes) {
            "from 1 to 4096 processes".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("a limit of the call is out of range; ask for {wanted}")))
    }
}

fn check_path(path: &str) -> Result<()> {
    let is_name = |name: &str| name != ".." && name.len() <= 255 && !name.contains('\0');
    let last = path.rsplit('/').next().unwrap_or_default();
    if !path.starts_with('/')
        && !matches!(last, "" | ".")
        && path.len() < 4000
        && path.split('/').all(is_name)
    {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{path:?} is not the path of a file inside the call's directory; give one such as data/in.txt"
    )))
}
