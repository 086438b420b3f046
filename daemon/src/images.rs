//! The store's images as calls.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock, Weak};

use dsec_guest::{Factory, IntoCallError, OpenLayer, blocking};
use dsec_layerfs::{Digest, Image, ImageName, Layer, Store};
use dsec_protocol::{ByteSize, Error, Result, api};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::lock;

/// Pins the layers of an image that is gone, for the snapshots of the sandboxes that still run it.
const RETIRED: &str = "retired/";

#[derive(Clone)]
pub struct Images {
    store: Store,
    factory: Arc<Factory>,
    /// Thousands of waiting creates share one descriptor for each layer.
    open_layers: Arc<Mutex<HashMap<Digest, Weak<File>>>>,
    /// Held for reading while an image is on its way out.
    retiring: Arc<RwLock<()>>,
    imports: TaskTracker,
    closing: CancellationToken,
}

impl Images {
    pub fn new(store: Store, factory: Arc<Factory>) -> Self {
        Self {
            store,
            factory,
            open_layers: Arc::default(),
            retiring: Arc::default(),
            imports: TaskTracker::new(),
            closing: CancellationToken::new(),
        }
    }

    /// The image called `name`, and its layers. The built-in one is the default, and is packed on
    /// first use.
    pub async fn resolve(&self, name: Option<&str>) -> Result<(Image, Vec<OpenLayer>)> {
        let (images, name) = (self.clone(), name.map_or_else(|| Ok(ImageName::host()), parse)?);
        blocking(move || {
            let store = &images.store;
            let look_up =
                || if name.is_host() { store.host_image() } else { store.image(&name) }.or_fail();
            loop {
                let image = look_up()?;
                match images.open_layers(&image.layers) {
                    // It was replaced just now.
                    Err(_) if look_up()?.digest != image.digest => {}
                    layers => return Ok((image, layers?)),
                }
            }
        })
        .await
    }

    /// This blocks.
    pub fn open_layers(&self, layers: &[Layer]) -> Result<Vec<OpenLayer>> {
        layers.iter().map(|layer| self.open(layer)).collect()
    }

    /// Frees the layers of removed images that no sandbox has open any more. This blocks.
    pub fn release_unused_layers(&self) -> Result<()> {
        let Ok(_none_retiring) = self.retiring.try_write() else { return Ok(()) };
        for pin in self.store.pins().or_fail()?.iter().filter(|pin| pin.starts_with(RETIRED)) {
            let layers = self.store.pinned(pin).or_fail()?.unwrap_or_default();
            let is_open =
                |layer| lock(&self.open_layers).get(layer).is_some_and(|it| it.strong_count() > 0);
            if !layers.iter().all(is_open) {
                self.store.unpin(pin).or_fail()?;
            }
        }
        Ok(())
    }

    /// Runs `change`, which removes or replaces the image `name`.
    fn retire<T>(
        &self,
        name: &ImageName,
        change: impl FnOnce() -> dsec_layerfs::Result<T>,
    ) -> Result<T> {
        // An image whose record is damaged can still be removed, and so can one on a full disk.
        let Ok(old) = self.store.image(name) else { return change().or_fail() };
        let retiring = self.retiring.read();
        let layers: Vec<_> = old.layers.iter().map(|layer| layer.digest).collect();
        let _ = self
            .store
            .writer()
            .and_then(|writer| writer.pin(&format!("{RETIRED}{}", old.digest), &layers));
        let changed = change().or_fail();
        drop(retiring);
        let kept = self.store.image(name).map(|image| image.layers).unwrap_or_default();
        self.factory.forget_layers(
            &old.layers.into_iter().filter(|it| !kept.contains(it)).collect::<Vec<_>>(),
        );
        let released = self.release_unused_layers();
        changed.and_then(|changed| released.map(|()| changed))
    }

    fn open(&self, layer: &Layer) -> Result<OpenLayer> {
        let digest = layer.digest;
        if let Some(file) = lock(&self.open_layers).get(&digest).and_then(Weak::upgrade) {
            return Ok(OpenLayer { digest, file });
        }
        let file = Arc::new(self.store.layer_file(layer).or_fail()?);
        let mut open = lock(&self.open_layers);
        if open.len() == open.capacity() {
            open.retain(|_, file| file.strong_count() > 0);
        }
        open.insert(digest, Arc::downgrade(&file));
        Ok(OpenLayer { digest, file })
    }

    /// An import that is `abandoned` stops, and leaves nothing behind.
    pub async fn import(
        &self,
        source: &[u8],
        name: &str,
        abandoned: impl Future,
    ) -> Result<api::Image> {
        let (source, name) = (PathBuf::from(OsStr::from_bytes(source)), parse(name)?);
        if !source.is_absolute() {
            return Err(Error::invalid(format!(
                "{source:?} is relative; give the daemon an absolute path"
            )));
        }
        let cancel = Arc::new(AtomicBool::new(false));
        let (images, cancelled) = (self.clone(), cancel.clone());
        let mut import = std::pin::pin!(self.imports.track_future(blocking(move || {
            let image = images.retire(&name, || images.store.import(&source, &name, &cancelled))?;
            Ok(describe(&image))
        })));
        tokio::select! {
            result = &mut import => return result,
            _ = abandoned => {}
            () = self.closing.cancelled() => {}
        }
        cancel.store(true, Ordering::Relaxed);
        import.await
    }

    pub async fn list(&self) -> Result<Vec<api::Image>> {
        let store = self.store.clone();
        blocking(move || Ok(store.images().or_fail()?.iter().map(describe).collect())).await
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        let (images, name) = (self.clone(), parse(name)?);
        blocking(move || images.retire(&name, || images.store.remove_image(&name))).await
    }

    /// Stops the imports that are running.
    pub async fn close(&self) {
        self.closing.cancel();
        self.imports.close();
        self.imports.wait().await;
    }
}

fn parse(name: &str) -> Result<ImageName> {
    name.parse::<ImageName>().or_fail()
}

fn describe(image: &Image) -> api::Image {
    api::Image {
        name: image.name.to_string(),
        digest: image.digest.to_string(),
        layers: image.layers.len(),
        size: ByteSize(image.size()),
        created_ms: image.created.saturating_mul(1000),
    }
}
