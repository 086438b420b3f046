//! The bounds on a Dockerfile and an ignore file. They are far above real ones, and keep a hostile
//! one from using up the host.

use crate::Result;
use crate::error::fail;

/// Bytes in a Dockerfile or an ignore file.
pub const FILE_BYTES: usize = 1 << 20;
/// Stages in a Dockerfile.
pub const STAGES: usize = 256;
/// Instructions in a Dockerfile.
pub const INSTRUCTIONS: usize = 10_000;
/// Levels of `${A:-${B}}`.
pub const NESTING: usize = 32;
/// Bytes in one argument of a command or one `NAME=value`, as on Linux.
pub const ARGUMENT_BYTES: usize = (128 << 10) - 1;
/// Bytes in all the variables that are set at one time.
pub const VARIABLES_BYTES: usize = 1 << 20;
/// Bytes in a path, as on Linux.
pub const PATH_BYTES: usize = 4095;
/// Bytes that one stage expands to, with the environment counted for each `RUN`.
pub const EXPANDED_BYTES: usize = 64 << 20;
/// Comparisons that `${V#x}`, `${V%x}` and `${V/x/y}` could take in one stage.
pub const COMPARISONS: usize = 1 << 28;
/// Bytes in an image's configuration, as JSON.
pub const CONFIG_BYTES: usize = 4 << 20;
/// Rules in an ignore file.
pub const IGNORE_RULES: usize = 10_000;
/// Bytes in one ignore rule or wildcard.
pub const PATTERN_BYTES: usize = 4095;

/// `what` names the unit and its scope, as in "bytes in a path".
pub(crate) fn check(amount: usize, limit: usize, what: &str) -> Result<()> {
    if amount > limit {
        fail!("this is over the limit of {limit} {what}; shorten it or split it up");
    }
    Ok(())
}

/// The work that a stage has asked for. A few lines can double a value many times, so the size of
/// the file bounds nothing.
#[derive(Debug, Default)]
pub(crate) struct Budget {
    bytes: usize,
    comparisons: usize,
}

impl Budget {
    pub fn spend_bytes(&mut self, bytes: usize) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        check(self.bytes, EXPANDED_BYTES, "bytes in a stage once its variables are expanded")
    }

    pub fn spend_comparisons(&mut self, comparisons: usize) -> Result<()> {
        self.comparisons = self.comparisons.saturating_add(comparisons);
        check(self.comparisons, COMPARISONS, "comparisons for the patterns in a stage's variables")
    }
}
