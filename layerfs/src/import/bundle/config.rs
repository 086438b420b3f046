//! An image's configuration, which Docker and OCI spell alike.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Checksum, LayerSource, Member, Recipe};
use crate::error::damaged;
use crate::{ImageConfig, Result, limits};

/// Go writes `null` for an empty list, so nearly every field is optional.
#[derive(Deserialize)]
pub struct Document {
    #[serde(flatten)]
    pub platform: Platform,
    config: Option<Defaults>,
    rootfs: Option<RootFs>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Defaults {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    shell: Option<Vec<String>>,
    labels: Option<BTreeMap<String, String>>,
    exposed_ports: Option<BTreeMap<String, IgnoredAny>>,
    volumes: Option<BTreeMap<String, IgnoredAny>>,
    stop_signal: Option<String>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Checksum>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    /// An image that does not say gets the benefit of the doubt, as it does from Docker.
    pub fn is_ours(&self) -> bool {
        matches!(&*self.os, "linux" | "") && matches!(&*self.architecture, "amd64" | "x86_64" | "")
    }

    /// Whether it runs on every x86-64 processor.
    pub fn is_baseline(&self) -> bool {
        self.is_ours() && matches!(self.variant.as_deref(), None | Some("" | "v1"))
    }

    /// BuildKit lists attestations as images for this platform.
    pub fn is_unknown(&self) -> bool {
        self.os == "unknown"
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os.escape_debug(), self.architecture.escape_debug())
    }
}

impl Document {
    pub(super) fn into_recipe(self, layers: Vec<Member>) -> Result<Recipe> {
        limits::check(layers.len(), limits::LAYERS, "layers in an image")?;
        let diff_ids = self.rootfs.and_then(|rootfs| rootfs.diff_ids).unwrap_or_default();
        if diff_ids.len() != layers.len() {
            return Err(damaged("its manifest and its configuration list different layers"));
        }
        // One checksum proves a layer whole, and that of the compressed bytes costs less.
        let layers = layers.into_iter().zip(diff_ids).map(|(member, diff_id)| LayerSource {
            uncompressed: member.checksum.is_none().then_some(diff_id),
            member,
        });
        let defaults = self.config.unwrap_or_default();
        let config = ImageConfig {
            env: defaults.env.unwrap_or_default(),
            user: defaults.user.filter(|user| !user.is_empty()),
            workdir: defaults.working_dir.filter(|dir| !dir.is_empty()),
            entrypoint: defaults.entrypoint.unwrap_or_default(),
            cmd: defaults.cmd.unwrap_or_default(),
            shell: defaults.shell.unwrap_or_default(),
            labels: defaults.labels.unwrap_or_default(),
            ports: defaults.exposed_ports.unwrap_or_default().into_keys().collect(),
            volumes: defaults.volumes.unwrap_or_default().into_keys().collect(),
            stop_signal: defaults.stop_signal.filter(|signal| !signal.is_empty()),
        };
        Ok(Recipe { layers: layers.collect(), config })
    }
}
