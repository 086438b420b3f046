//! The root of a snapshot's stored form.
//!
//! The store names every blob and chunk by its hash and checks that on each read, so the manifest's
//! digest covers the whole.

use dsec_layerfs::{Blob, Digest};
use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::page_map::PageMap;
use crate::{Error, Layout, Result};

/// Raised only for a change that older readers would misread. They ignore fields they don't know.
const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    version: u32,
    pub map: Digest,
    pub state: Digest,
    pub layout: Layout,
    /// Only the names of pools. Nothing is ever read from an ancestor.
    pub ancestors: Vec<Digest>,
    pub keep: Vec<Digest>,
    pub added_bytes: u64,
}

impl Manifest {
    pub fn new(
        (layout, ancestors): (Layout, Vec<Digest>),
        map: &PageMap,
        state: &[u8],
        keep: &[Digest],
        added_bytes: u64,
    ) -> Self {
        let [map, state] = [&map.encode()[..], state].map(|bytes| Blob::of_bytes(bytes).digest());
        Self { version: VERSION, map, state, layout, ancestors, keep: keep.to_vec(), added_bytes }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(self).context("write a snapshot's manifest")
    }

    /// Reads the manifest of the snapshot called `name`.
    pub fn decode(bytes: &[u8], name: &str) -> Result<Self> {
        /// All that every format has in common.
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }

        let malformed = |cause| Error::damaged(name, cause);
        let Versioned { version } = serde_json::from_slice(bytes).map_err(malformed)?;
        if version > VERSION {
            return Err(Error::TooNew { name: name.to_owned(), version });
        }
        let manifest: Self = serde_json::from_slice(bytes).map_err(malformed)?;
        if !manifest.layout.is_valid(manifest.ancestors.len() + 1) {
            return Err(Error::damaged(name, "its layout is impossible"));
        }
        Ok(manifest)
    }
}
