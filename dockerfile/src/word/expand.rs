//! Gives a [`Word`] its value.

use super::{Modifier, Part, Variables, Word};
use crate::Result;
use crate::error::{excerpt, fail};
use crate::limits::{self, Budget};
use crate::matching::Substring;

impl Word {
    pub fn expand(&self, variables: &Variables, budget: &mut Budget) -> Result<String> {
        Expander { variables, budget }.word(self)
    }
}

struct Expander<'a> {
    variables: &'a Variables,
    budget: &'a mut Budget,
}

impl Expander<'_> {
    fn word(&mut self, word: &Word) -> Result<String> {
        let mut result = String::new();
        for part in &word.0 {
            match part {
                Part::Text(text) => self.append(&mut result, text)?,
                Part::Variable { name, modifier: None } => {
                    self.append(&mut result, self.variables.get(name).unwrap_or_default())?;
                }
                Part::Variable { name, modifier: Some(modifier) } => {
                    let modified = self.modified(name, modifier)?;
                    self.append(&mut result, &modified)?;
                }
            }
        }
        Ok(result)
    }

    fn modified(&mut self, name: &str, modifier: &Modifier) -> Result<String> {
        let found = self.variables.get(name);
        let value = found.unwrap_or_default();
        let is_set = |colon: &bool| if *colon { !value.is_empty() } else { found.is_some() };
        Ok(match modifier {
            Modifier::Default { colon, word } if !is_set(colon) => self.word(word)?,
            Modifier::Alternative { colon, word } if is_set(colon) => self.word(word)?,
            Modifier::Alternative { .. } => String::new(),
            Modifier::Required { colon, message } if !is_set(colon) => {
                let message = excerpt(&self.word(message)?);
                let reason = if message.is_empty() { "it is required" } else { &message };
                fail!(
                    "{} has no value ({reason}); declare it with ARG and pass it as a build argument",
                    excerpt(name)
                );
            }
            Modifier::Default { .. } | Modifier::Required { .. } => value.into(),
            Modifier::TrimStart { longest, pattern } => {
                self.pattern(pattern, value)?.trim_start(value, *longest).into()
            }
            Modifier::TrimEnd { longest, pattern } => {
                self.pattern(pattern, value)?.trim_end(value, *longest).into()
            }
            Modifier::Replace { all, pattern, replacement } => {
                let (pattern, replacement) =
                    (self.pattern(pattern, value)?, self.word(replacement)?);
                let (mut result, mut done) = (String::new(), 0);
                while let Some(found) = pattern.find(value, done) {
                    self.append(&mut result, &value[done..found.start])?;
                    self.append(&mut result, &replacement)?;
                    done = found.end;
                    if !all {
                        break;
                    }
                }
                result + &value[done..]
            }
        })
    }

    /// Compiles a pattern, and pays for matching it against `value`.
    fn pattern(&mut self, pattern: &Word, value: &str) -> Result<Substring> {
        let text = self.word(pattern)?;
        limits::check(text.len(), limits::PATTERN_BYTES, "bytes in a pattern")?;
        let pattern = Substring::new(&text);
        self.budget.spend_bytes(value.len())?;
        self.budget.spend_comparisons(pattern.cost(value))?;
        Ok(pattern)
    }

    fn append(&mut self, result: &mut String, text: &str) -> Result<()> {
        self.budget.spend_bytes(text.len())?;
        result.push_str(text);
        Ok(())
    }
}
