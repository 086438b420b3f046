//! Where the value of an `ARG` comes from.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use crate::Result;
use crate::limits::Budget;
use crate::syntax::Declaration;
use crate::word::Variables;

/// Global arguments that need no declaration before the first `FROM`.
const PLATFORM: [(&str, &str); 10] = [
    ("BUILDPLATFORM", "linux/amd64"),
    ("BUILDOS", "linux"),
    ("BUILDOSVERSION", ""),
    ("BUILDARCH", "amd64"),
    ("BUILDVARIANT", ""),
    ("TARGETPLATFORM", "linux/amd64"),
    ("TARGETOS", "linux"),
    ("TARGETOSVERSION", ""),
    ("TARGETARCH", "amd64"),
    ("TARGETVARIANT", ""),
];

/// Arguments that reach every `RUN` with no declaration, in either case.
const PROXIES: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

/// The caller's build arguments, and those declared before the first `FROM`.
#[derive(Debug)]
pub struct Arguments {
    given: BTreeMap<String, String>,
    pub global: Variables,
}

impl Arguments {
    pub fn new(given: &BTreeMap<String, String>) -> Result<Self> {
        // Undeclared ones reach commands too, so all are held to the rules for variables.
        let mut checked = Variables::default();
        given.iter().try_for_each(|(name, value)| checked.set_argument(name, value))?;
        let mut global = Variables::default();
        for (name, value) in PLATFORM {
            global.set_argument(name, given.get(name).map_or(value, String::as_str))?;
        }
        Ok(Self { given: given.clone(), global })
    }

    pub fn is_predefined(name: &str) -> bool {
        is_proxy(name) || PLATFORM.iter().any(|(known, _)| *known == name)
    }

    pub fn proxies(&self) -> impl Iterator<Item = (&String, &String)> {
        self.given.iter().filter(|(name, _)| is_proxy(name))
    }

    /// What the caller gave, or else the default as seen from `scope`, or else the global value.
    pub fn value(
        &self,
        Declaration { name, default }: &Declaration,
        scope: &Variables,
        budget: &mut Budget,
    ) -> Result<Option<String>> {
        let value = match (self.given.get(name), default) {
            (Some(given), _) => Some(given.as_str()),
            (None, Some(default)) => return default.expand(scope, budget).map(Some),
            (None, None) => self.global.get(name),
        };
        budget.spend_bytes(value.map_or(0, str::len))?;
        Ok(value.map(String::from))
    }
}

fn is_proxy(name: &str) -> bool {
    PROXIES.iter().any(|proxy| proxy.eq_ignore_ascii_case(name))
}

/// The arguments that a stage ends with, which the stages built on it inherit. They cannot travel
/// in the configuration, since that is stored with the image and arguments may be secrets.
#[derive(Clone, Debug, Default)]
pub struct Bequest(Arc<Mutex<Option<BTreeMap<String, String>>>>);

impl Bequest {
    pub fn set(&self, arguments: BTreeMap<String, String>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(arguments);
    }

    pub fn get(&self) -> Option<BTreeMap<String, String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
