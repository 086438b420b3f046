//! The layers that sandboxes have open. The store keeps them, for those sandboxes' snapshots, even
//! when their image is removed or replaced.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};

use dsec_guest::{IntoCallError, OpenLayer};
use dsec_layerfs::{Digest, Image, ImageName, Layer, Store};
use dsec_protocol::Result;

use crate::lock;

/// Starts the name of the pin on the layers of an image that is gone.
const RETIRED: &str = "retired/";

/// Every method blocks.
pub struct OpenLayers {
    store: Store,
    /// All who use a layer share one descriptor, whose life tells whether any does.
    files: Mutex<HashMap<Digest, Weak<File>>>,
    /// The images that are being removed or replaced.
    changing: Mutex<HashSet<ImageName>>,
    changed: Condvar,
}

impl OpenLayers {
    pub fn new(store: Store) -> Self {
        Self { store, files: Mutex::default(), changing: Mutex::default(), changed: Condvar::new() }
    }

    pub fn open(&self, layers: &[Layer]) -> Result<Vec<OpenLayer>> {
        layers
            .iter()
            .map(|layer| Ok(OpenLayer { digest: layer.digest, file: self.file(layer)? }))
            .collect()
    }

    /// Runs `change`, which removes or replaces the image `name`. Returns the image that was there.
    pub fn keep_through<T>(
        &self,
        name: &ImageName,
        change: impl FnOnce() -> T,
    ) -> (Option<Image>, T) {
        let turn =
            self.changed.wait_while(lock(&self.changing), |changing| changing.contains(name));
        turn.unwrap_or_else(PoisonError::into_inner).insert(name.clone());
        // An image whose record is damaged can still be removed, and so can one on a full disk.
        let old = self.store.image(name).ok().inspect(|old| {
            let layers: Vec<_> = old.layers.iter().map(|layer| layer.digest).collect();
            let pin = format!("{RETIRED}{}", old.digest);
            let _ = self.store.writer().and_then(|writer| writer.pin(&pin, &layers));
        });
        let result = change();
        lock(&self.changing).remove(name);
        self.changed.notify_all();
        (old, result)
    }

    /// Frees the layers of retired images that no sandbox runs any more.
    pub fn release_unused(&self) -> Result<()> {
        // While an image is still there, a new sandbox may yet come to need its pin.
        let changing = lock(&self.changing);
        if !changing.is_empty() {
            return Ok(());
        }
        let is_open =
            |layer: &Digest| lock(&self.files).get(layer).is_some_and(|it| it.strong_count() > 0);
        let mut unused = self.store.pins().or_fail()?;
        unused.retain(|pin| {
            pin.starts_with(RETIRED)
                && self.store.pinned(pin).is_ok_and(|layers| !layers.iter().flatten().all(is_open))
        });
        self.store.unpin_all(&unused).or_fail()
    }

    fn file(&self, layer: &Layer) -> Result<Arc<File>> {
        if let Some(file) = lock(&self.files).get(&layer.digest).and_then(Weak::upgrade) {
            return Ok(file);
        }
        let file = Arc::new(self.store.layer_file(layer).or_fail()?);
        let mut files = lock(&self.files);
        if files.len() == files.capacity() {
            files.retain(|_, file| file.strong_count() > 0);
        }
        let entry = files.entry(layer.digest).or_default();
        // Another thread may have opened it meanwhile.
        Ok(entry.upgrade().unwrap_or_else(|| {
            *entry = Arc::downgrade(&file);
            file
        }))
    }
}
