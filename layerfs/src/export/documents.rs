//! The JSON of an OCI image. It holds no time, so one image always gives one digest.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use crate::{Image, ImageName};

pub const LAYOUT: &str = r#"{"imageLayoutVersion":"1.0.0"}"#;
pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";
const CONFIG_TYPE: &str = "application/vnd.oci.image.config.v1+json";
const LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar+gzip";

const ALGORITHM: &str = "sha256:";

pub struct Descriptor {
    pub digest: String,
    size: u64,
}

impl Descriptor {
    pub fn new(hash: Sha256, size: u64) -> Self {
        Self { digest: format!("{ALGORITHM}{:x}", hash.finalize()), size }
    }

    pub fn of(bytes: &[u8]) -> Self {
        Self::new(Sha256::new_with_prefix(bytes), bytes.len() as u64)
    }

    pub fn hex(&self) -> &str {
        &self.digest[ALGORITHM.len()..]
    }

    fn json(&self, media_type: &str) -> Value {
        json!({ "mediaType": media_type, "digest": self.digest, "size": self.size })
    }
}

pub fn config(Image { config, .. }: &Image, diff_ids: &[String]) -> Vec<u8> {
    let keys =
        |set: &BTreeSet<String>| Map::from_iter(set.iter().map(|it| (it.clone(), json!({}))));
    let defaults = [
        ("Env", json!(config.env)),
        ("User", json!(config.user)),
        ("WorkingDir", json!(config.workdir)),
        ("Entrypoint", json!(config.entrypoint)),
        ("Cmd", json!(config.cmd)),
        ("Shell", json!(config.shell)),
        ("Labels", json!(config.labels)),
        ("ExposedPorts", json!(keys(&config.ports))),
        ("Volumes", json!(keys(&config.volumes))),
        ("StopSignal", json!(config.stop_signal)),
    ];
    let is_set = |(_, value): &(_, Value)| ![json!(null), json!([]), json!({})].contains(value);
    let document = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": Value::from_iter(defaults.into_iter().filter(is_set)),
        "rootfs": { "type": "layers", "diff_ids": diff_ids },
        "history": vec![json!({ "created_by": "dsec" }); diff_ids.len()],
    });
    document.to_string().into()
}

pub fn manifest(config: &Descriptor, layers: &[Descriptor]) -> Vec<u8> {
    let document = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "config": config.json(CONFIG_TYPE),
        "layers": Value::from_iter(layers.iter().map(|layer| layer.json(LAYER_TYPE))),
    });
    document.to_string().into()
}

pub fn index(manifest: &Descriptor, name: &ImageName) -> Vec<u8> {
    let untagged = name.key().split('@').next().unwrap_or_default();
    let last = untagged.rsplit('/').next().unwrap_or_default();
    let (tag, full) = match last.split_once(':') {
        Some((_, tag)) => (tag, untagged.to_owned()),
        None => ("latest", format!("{untagged}:latest")),
    };
    let mut manifest = manifest.json(MANIFEST_TYPE);
    manifest["annotations"] =
        json!({ "org.opencontainers.image.ref.name": tag, "io.containerd.image.name": full });
    json!({ "schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": [manifest] })
        .to_string()
        .into()
}
