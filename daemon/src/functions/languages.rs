//! How code in each language is run.

use std::collections::BTreeMap;

use dsec_protocol::{Error, Result};
use serde::Deserialize;

/// One language of function calls. Its commands run in the call's directory, with no shell.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Language {
    /// The name that the code gets.
    pub(super) file: String,
    /// Runs once, and each run starts with the files that it leaves.
    #[serde(default)]
    pub(super) compile: Vec<String>,
    pub(super) run: Vec<String>,
    /// A Python to keep warm. Then `run` is its arguments: a file, or `-m` and a module.
    #[serde(default)]
    pub(super) python: Vec<String>,
    #[serde(default)]
    pub(super) preload: Vec<String>,
    /// The image for calls that name none, in place of `call_image`.
    pub(super) image: Option<String>,
}

impl Language {
    /// Says what is wrong with it.
    pub(crate) fn check(&self) -> std::result::Result<(), &'static str> {
        if matches!(&*self.file, "" | "." | "..") || self.file.contains('/') {
            Err("needs a plain name as its file, such as \"main.rs\"")
        } else if self.run.first().is_none_or(String::is_empty) {
            Err("has nothing to run; give a list such as [\"./main\"]")
        } else if self.python.is_empty() && !self.preload.is_empty() {
            Err("preloads modules, but names no python")
        } else {
            Ok(())
        }
    }
}

pub struct Languages(BTreeMap<String, Language>);

impl Languages {
    pub fn with(added: &BTreeMap<String, Language>) -> Result<Self> {
        let mut all: BTreeMap<_, _> =
            toml::from_str(include_str!("languages.toml")).map_err(Error::platform)?;
        all.extend(added.clone());
        Ok(Self(all))
    }

    pub fn get(&self, name: &str) -> Result<&Language> {
        self.0.get(name).ok_or_else(|| {
            let (known, name) =
                (Vec::from_iter(self.0.keys().cloned()).join(", "), format!("{name:.64}"));
            Error::invalid(format!(
                "{name:?} is not a language here; use one of {known}, or add it to dsecd.toml"
            ))
        })
    }
}
