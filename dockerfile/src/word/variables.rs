//! The variables that are set at one point of a Dockerfile.

use std::collections::BTreeMap;

use crate::error::{excerpt, fail};
use crate::{Result, limits};

/// Values from `ENV`, which stay in the image, over values from `ARG`, which do not.
#[derive(Clone, Debug, Default)]
pub struct Variables {
    env: BTreeMap<String, String>,
    /// An image lists its variables in the order in which they were first set.
    env_order: Vec<String>,
    arguments: BTreeMap<String, String>,
    bytes: usize,
}

impl Variables {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.env.get(name).or_else(|| self.arguments.get(name)).map(String::as_str)
    }

    pub fn set_env(&mut self, name: &str, value: &str) -> Result<()> {
        let old = self.env.insert(name.into(), value.into());
        if old.is_none() {
            self.env_order.push(name.into());
        }
        self.admit(name, value, old)
    }

    pub fn set_argument(&mut self, name: &str, value: &str) -> Result<()> {
        let old = self.arguments.insert(name.into(), value.into());
        self.admit(name, value, old)
    }

    /// What a command sees.
    pub fn all(&self) -> BTreeMap<String, String> {
        let pairs = self.arguments.iter().chain(&self.env);
        pairs.map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    /// The image's `KEY=VALUE` list, and the arguments.
    pub fn into_parts(self) -> (Vec<String>, BTreeMap<String, String>) {
        let entry = |name: &String| format!("{name}={}", self.get(name).unwrap_or_default());
        (self.env_order.iter().map(entry).collect(), self.arguments)
    }

    /// Refuses now, at the line that sets it, what `execve` would refuse at a later `RUN`.
    fn admit(&mut self, name: &str, value: &str, old: Option<String>) -> Result<()> {
        if name.is_empty() || name.contains(['=', '\0']) {
            fail!("`{}` cannot name a variable; use letters, digits and _", excerpt(name));
        }
        if value.contains('\0') {
            fail!("the value of {} holds a NUL character; remove it", excerpt(name));
        }
        let entry_bytes = |value: &str| name.len() + "=".len() + value.len();
        limits::check(entry_bytes(value), limits::ARGUMENT_BYTES, "bytes in a variable")?;
        self.bytes = self.bytes + entry_bytes(value) - old.as_deref().map_or(0, entry_bytes);
        limits::check(self.bytes, limits::VARIABLES_BYTES, "bytes in all variables")
    }
}
