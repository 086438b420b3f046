//! Images and their names.

use std::fmt;
use std::str::FromStr;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::{Digest, Error};

/// A named stack of layers, and the defaults for commands that run on it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// The name it was imported under.
    pub name: ImageName,
    /// The hash of `layers` and `config`: equal content has an equal digest under any name.
    pub digest: Digest,
    /// Bottom first. There is at least one, and none comes twice.
    pub layers: Vec<Layer>,
    /// The defaults for commands.
    pub config: ImageConfig,
    /// When it was imported, in seconds since the Unix epoch.
    pub created: u64,
}

/// One EROFS file system, made to be stacked by overlayfs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layer {
    /// The blob that holds it.
    pub digest: Digest,
    /// Its length in bytes, a multiple of 4 KiB.
    pub size: u64,
}

/// The parts of an OCI configuration that shape a command.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageConfig {
    /// `KEY=VALUE` pairs.
    pub env: Vec<String>,
    /// `user` or `user:group`, each a name or a number.
    pub user: Option<String>,
    /// The working directory.
    pub workdir: Option<String>,
    /// The image's `ENTRYPOINT`; empty if it has none.
    pub entrypoint: Vec<String>,
    /// The image's `CMD`; empty if it has none.
    pub cmd: Vec<String>,
}

impl Image {
    pub(crate) fn new(name: ImageName, layers: Vec<Layer>, config: ImageConfig) -> Self {
        let content = serde_json::json!([layers, config]).to_string();
        let created = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |age| age.as_secs());
        Self { name, digest: Digest::of(content.as_bytes()), layers, config, created }
    }

    /// The bytes in all layers.
    pub fn size(&self) -> u64 {
        self.layers.iter().map(|layer| layer.size).sum()
    }
}

/// A name such as `python`, `tools:3` or `registry.example:5000/team/app:v1`.
///
/// The store takes `name` and `name:latest` for the same image.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ImageName(String);

impl ImageName {
    const HOST: &str = "host";
    const MAX_LEN: usize = 255;

    /// The name of the built-in image.
    pub fn host() -> Self {
        Self(Self::HOST.to_owned())
    }

    /// Whether this names the built-in image.
    pub fn is_host(&self) -> bool {
        self.key() == Self::HOST
    }

    /// The name as it was given.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// What all spellings of this name have in common.
    pub(crate) fn key(&self) -> &str {
        self.0.strip_suffix(":latest").unwrap_or(&self.0)
    }
}

impl TryFrom<String> for ImageName {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        if name.len() <= Self::MAX_LEN && name.split(['/', ':', '@']).all(is_word) {
            return Ok(Self(name));
        }
        Err(Error::Invalid(format!(
            "{name:?} is not an image name; use at most {} letters, digits, '.', '_' and '-', \
             as in team/python:3.12",
            Self::MAX_LEN
        )))
    }
}

impl FromStr for ImageName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        name.to_owned().try_into()
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_look_like_dockers() {
        for good in ["a", "tools:3", "localhost:5000/a/b__c:V1.2-x", "a@sha256:00ff"] {
            assert_eq!(good.parse::<ImageName>().unwrap().as_str(), good);
        }
        for bad in ["", "..", "a/../b", "/a", "a:", "-a", "a b", "a=/b", "é", &"a".repeat(256)] {
            assert!(bad.parse::<ImageName>().is_err(), "{bad}");
        }
    }
}
