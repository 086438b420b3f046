//! What an image says about how to run it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// The parts of an image's configuration that DSec keeps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    /// Variables, as `KEY=VALUE`.
    pub env: Vec<String>,
    /// Who runs commands, as `user` or `user:group`.
    pub user: Option<String>,
    /// Where commands start.
    pub workdir: Option<String>,
    /// The start of the main command.
    pub entrypoint: Vec<String>,
    /// The rest of the main command.
    pub cmd: Vec<String>,
    /// What runs commands in shell form. Empty means `/bin/sh -c`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shell: Vec<String>,
    /// From `LABEL`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// From `EXPOSE`, as `80/tcp`.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub ports: BTreeSet<String>,
    /// From `VOLUME`.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub volumes: BTreeSet<String>,
    /// From `STOPSIGNAL`, as written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<String>,
}
