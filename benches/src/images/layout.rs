//! The image that all contenders get, as an OCI layout with the tag `latest`.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

const BLOBS: &str = "blobs/sha256";

pub struct Layout {
    pub path: PathBuf,
    pub layers: usize,
    pub compressed_size: u64,
}

impl Layout {
    pub fn open(path: PathBuf) -> Result<Self> {
        let index = read_json(&path.join("index.json"))?;
        let digest = index["manifests"][0]["digest"].as_str().context("the layout is empty")?;
        let manifest = read_json(&path.join(BLOBS).join(digest.trim_start_matches("sha256:")))?;
        let layers = manifest["layers"].as_array().context("the manifest has no layers")?;
        let compressed_size = layers.iter().filter_map(|layer| layer["size"].as_u64()).sum();
        Ok(Self { path, layers: layers.len(), compressed_size })
    }

    /// Brings it into the page cache.
    pub fn warm(&self) -> Result<()> {
        for blob in fs::read_dir(self.path.join(BLOBS))? {
            io::copy(&mut File::open(blob?.path())?, &mut io::sink())?;
        }
        Ok(())
    }
}

fn read_json(path: &Path) -> Result<Value> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(serde_json::from_slice(&bytes)?)
}
