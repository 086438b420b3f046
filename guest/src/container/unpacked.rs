//! Checkpoints as files, which is how the kernel wants a layer. All containers that are restored
//! from one mount the same file, and so share its cached pages.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use dsec_agent::context::Context;
use dsec_layerfs::{Digest, Store};
use dsec_protocol::Result;
use dsec_snapshot::DiskReader;

use crate::lazy::{LayerServer, Wanted};
use crate::origin::Origin;
use crate::{IntoCallError, OpenLayer, lock};

pub struct Unpacked {
    store: Store,
    directory: PathBuf,
    server: Arc<LayerServer>,
    files: Mutex<HashMap<Digest, Slot>>,
}

/// Locked while its file is being made.
type Slot = Arc<Mutex<Option<OpenLayer>>>;

impl Unpacked {
    pub fn new(store: Store, directory: PathBuf, server: Arc<LayerServer>) -> Self {
        Self { store, directory, server, files: Mutex::default() }
    }

    pub fn layer(&self, origin: &Origin) -> Result<OpenLayer> {
        let slot = lock(&self.files).entry(origin.snapshot.digest()).or_default().clone();
        let mut slot = lock(&slot);
        match slot.clone().filter(OpenLayer::is_served) {
            Some(layer) => Ok(layer),
            None => Ok(slot.insert(self.open(origin)?).clone()),
        }
    }

    /// Another host's is read on demand. This host's own is copied to an unnamed file.
    fn open(&self, Origin { name, snapshot, .. }: &Origin) -> Result<OpenLayer> {
        if snapshot.is_remote(&self.store) {
            let (file, server) = self.server.open(Wanted::Snapshot(name.clone()))?;
            return Ok(OpenLayer::of_file(snapshot.digest(), file, Some(server)));
        }
        let file = tempfile::tempfile_in(&self.directory).cannot("unpack a snapshot").or_fail()?;
        DiskReader::new(snapshot, &self.store).copy_to(&file).or_fail()?;
        let read_only = File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).or_fail()?;
        Ok(OpenLayer::of_file(snapshot.digest(), read_only, None))
    }

    /// Lets go of those that no container was restored from, and names them.
    pub fn release_unused(&self) -> Vec<Digest> {
        let is_unused = |_: &Digest, slot: &mut Slot| {
            Arc::strong_count(slot) == 1 && !lock(slot).as_ref().is_some_and(OpenLayer::is_shared)
        };
        lock(&self.files).extract_if(is_unused).map(|(digest, _)| digest).collect()
    }
}
