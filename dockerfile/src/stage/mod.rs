//! One `FROM` and the instructions under it.

mod arguments;
mod command;
mod state;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use arguments::{Arguments, Bequest};
use state::State;

use crate::error::fail;
use crate::syntax::{Instruction, Located};
use crate::{Config, Result, Source, Step};

/// A stage that the target needs.
#[derive(Clone, Debug)]
pub struct Stage {
    /// What it starts from.
    pub base: Source,
    /// Where its `FROM` is.
    pub line: usize,
    /// Its `FROM`, for the log.
    pub text: String,
    pub(crate) instructions: Vec<Located<Instruction>>,
    pub(crate) arguments: Arc<Arguments>,
    /// From the stage that is its base, if one is.
    pub(crate) inherited: Option<Bequest>,
    pub(crate) bequest: Bequest,
}

impl Stage {
    /// Given the base's configuration: the steps that change files, and the final configuration.
    ///
    /// If the base is a stage, call this on that one first, as this one inherits its `ARG`s.
    pub fn steps(&self, base: Config) -> Result<(Vec<Step>, Config)> {
        self.evaluate(base).map_err(|error| error.at(self.line))
    }

    fn evaluate(&self, base: Config) -> Result<(Vec<Step>, Config)> {
        let inherited = match self.inherited.as_ref().map(Bequest::get) {
            None => BTreeMap::new(),
            Some(Some(arguments)) => arguments,
            Some(None) => fail!("this stage's base has not been built; build the stages in order"),
        };
        let mut state = State::new(base, &inherited, &self.arguments)?;
        let mut steps = Vec::new();
        for Located { line, text, value } in &self.instructions {
            if let Some(action) = state.apply(value).map_err(|error| error.at(*line))? {
                steps.push(Step { line: *line, text: text.clone(), action });
            }
        }
        let (config, arguments) = state.finish()?;
        self.bequest.set(arguments);
        Ok((steps, config))
    }
}
