//! Dockerfiles and .dockerignore files as plans for DSec to build.
//!
//! [`plan`] checks a whole Dockerfile and picks the stages that its target needs. Given the
//! configuration of its base, each [`Stage`] gives the [`Step`]s that change files, with every
//! variable expanded. [`Ignore`] and [`Wildcard`] say which files a step copies. Nothing here does I/O.
//!
//! | Module | Its job |
//! |---|---|
//! | `config`, `step`, `error` | The values that callers see |
//! | `lines`, `path` | Bytes as numbered lines, and paths without `.` and `..` |
//! | `syntax` | Lines as instructions, with everything checked that needs no variables |
//! | `word` | Quotes, escapes and `$VARIABLES` |
//! | `plan` | Stages, what they refer to, and which of them run |
//! | `stage` | A stage's instructions as steps and a configuration |
//! | `matching` | Ignore rules and wildcards, on one matcher that never backtracks |
//! | [`limits`] | The bounds on all of it |

#![forbid(unsafe_code)]

mod config;
mod error;
pub mod limits;
mod lines;
mod matching;
mod path;
mod plan;
mod stage;
mod step;
mod syntax;
mod word;

pub use config::Config;
pub use error::{Error, Result};
pub use matching::{Ignore, Wildcard};
pub use plan::{Plan, plan};
pub use stage::Stage;
pub use step::{Action, Item, Source, Step, Transfer};
