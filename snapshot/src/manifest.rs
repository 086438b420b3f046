//! The stored format of a snapshot.
//!
//! A snapshot is a pin on three blobs, of which the first is this manifest. The store names every
//! blob by its hash and checks that on each read, so the manifest's digest covers the whole.

use dsec_layerfs::Digest;
use serde::{Deserialize, Serialize};

/// Raised only for a change that older readers would misread. They ignore fields they don't know.
const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    version: u32,
    pub memory: Digest,
    pub state: Digest,
}

/// Why bytes are no manifest that we can use.
#[derive(Debug)]
pub enum Refusal {
    Malformed(serde_json::Error),
    TooNew(u32),
}

impl Manifest {
    pub fn new(memory: Digest, state: Digest) -> Self {
        Self { version: VERSION, memory, state }
    }

    pub fn encode(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        /// All that every format has in common.
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }

        let Versioned { version } = serde_json::from_slice(bytes).map_err(Refusal::Malformed)?;
        if version > VERSION {
            return Err(Refusal::TooNew(version));
        }
        serde_json::from_slice(bytes).map_err(Refusal::Malformed)
    }
}
