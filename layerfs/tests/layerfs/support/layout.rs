//! Writes OCI layouts.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::tarball::Tarball;

pub struct Layout(PathBuf);

impl Layout {
    pub fn new(dir: PathBuf) -> Self {
        fs::create_dir_all(dir.join("blobs/sha256")).unwrap();
        fs::write(dir.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        Self(dir)
    }

    /// Stores `bytes`, and returns their descriptor.
    pub fn blob(&self, bytes: impl AsRef<[u8]>) -> Value {
        let hex = sha256(&bytes);
        fs::write(self.0.join("blobs/sha256").join(&hex), &bytes).unwrap();
        json!({ "digest": format!("sha256:{hex}"), "size": bytes.as_ref().len() })
    }

    pub fn image(&self, architecture: &str, layers: &[Tarball]) -> Value {
        let blobs: Vec<_> = layers.iter().map(|layer| self.blob(gzip(&layer.bytes()))).collect();
        let config = self.blob(config(architecture, layers));
        self.blob(json!({ "schemaVersion": 2, "config": config, "layers": blobs }).to_string())
    }

    pub fn index(&self, manifests: &[Value]) {
        fs::write(self.0.join("index.json"), index(manifests)).unwrap();
    }
}

pub fn index(manifests: &[Value]) -> String {
    json!({ "schemaVersion": 2, "manifests": manifests }).to_string()
}

pub fn config(architecture: &str, layers: &[Tarball]) -> String {
    let ids: Vec<_> =
        layers.iter().map(|layer| format!("sha256:{}", sha256(layer.bytes()))).collect();
    let defaults = json!({
        "Env": ["A=x y"], "User": "1234", "WorkingDir": "/app", "Entrypoint": null, "Cmd": ["sh"],
    });
    json!({
        "os": "linux", "architecture": architecture, "config": defaults,
        "rootfs": { "type": "layers", "diff_ids": ids },
    })
    .to_string()
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}
