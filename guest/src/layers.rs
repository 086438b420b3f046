//! Layers as open files, which is how the kernel wants them.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Mutex, Weak};
use std::{panic, thread};

use dsec_layerfs::{Digest, Layer, Retained, Store};
use dsec_protocol::Result;

use crate::lazy::{LayerServer, Session, Wanted};
use crate::{IntoCallError, lock};

/// Opening a shared layer is mostly waiting for the store.
const OPENED_AT_ONCE: usize = 16;

/// A layer that stays readable, and in the store, whatever becomes of its image. Cloning is cheap.
#[derive(Clone)]
pub struct OpenLayer(Arc<LayerFile>);

pub struct LayerFile {
    pub digest: Digest,
    pub file: File,
    /// What serves the file, unless it is on this host's disk.
    pub server: Option<Arc<Session>>,
    _retained: Option<Retained>,
}

impl std::ops::Deref for OpenLayer {
    type Target = LayerFile;

    fn deref(&self) -> &LayerFile {
        &self.0
    }
}

impl OpenLayer {
    /// One that the store does not know by `digest`.
    pub(crate) fn of_file(digest: Digest, file: File, server: Option<Arc<Session>>) -> Self {
        Self(Arc::new(LayerFile { digest, file, server, _retained: None }))
    }

    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Whether its reads can still succeed.
    pub(crate) fn is_served(&self) -> bool {
        self.server.as_ref().is_none_or(|server| server.is_alive())
    }
}

/// All who use a layer share one descriptor.
pub struct OpenLayers {
    store: Store,
    server: Arc<LayerServer>,
    files: Mutex<HashMap<Digest, Weak<LayerFile>>>,
}

impl OpenLayers {
    pub fn new(store: Store, server: Arc<LayerServer>) -> Self {
        Self { store, server, files: Mutex::default() }
    }

    pub fn open(&self, layers: &[Layer]) -> Result<Vec<OpenLayer>> {
        let is_slow =
            |layer: &&Layer| self.find(layer).is_none() && self.store.is_remote(&layer.digest);
        let slow: Vec<_> = layers.iter().filter(is_slow).collect();
        let mut opened = Vec::new();
        for some in slow.chunks(OPENED_AT_ONCE) {
            thread::scope(|scope| {
                let spawn =
                    |layer| thread::Builder::new().spawn_scoped(scope, move || self.one(layer));
                for thread in some.iter().copied().map(spawn).collect::<Vec<_>>() {
                    opened.push(
                        thread.or_fail()?.join().unwrap_or_else(|it| panic::resume_unwind(it))?,
                    );
                }
                Result::Ok(())
            })?;
        }
        layers.iter().map(|layer| self.one(layer)).collect()
    }

    fn find(&self, layer: &Layer) -> Option<OpenLayer> {
        let found = lock(&self.files).get(&layer.digest).and_then(Weak::upgrade);
        found.map(OpenLayer).filter(OpenLayer::is_served)
    }

    fn one(&self, layer: &Layer) -> Result<OpenLayer> {
        if let Some(open) = self.find(layer) {
            return Ok(open);
        }
        let (digest, _retained) = (layer.digest, Some(self.store.retain(vec![layer.digest])));
        let (file, server) = match self.store.is_remote(&digest) {
            true => self.server.open(Wanted::Layer(digest)).map(|(file, it)| (file, Some(it)))?,
            false => (self.store.layer_file(layer).or_fail()?, None),
        };
        let open = Arc::new(LayerFile { digest, file, server, _retained });
        let mut files = lock(&self.files);
        if files.len() == files.capacity() {
            files.retain(|_, file| file.strong_count() > 0);
        }
        files.insert(digest, Arc::downgrade(&open));
        Ok(OpenLayer(open))
    }
}
