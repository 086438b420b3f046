//! The store's images as calls.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use dsec_guest::{Factory, IntoCallError, OpenLayer, blocking};
use dsec_layerfs::{Digest, Image, ImageName, Layer, Store};
use dsec_protocol::{ByteSize, Error, Result, api};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::lock;

#[derive(Clone)]
pub struct Images {
    store: Store,
    factory: Arc<Factory>,
    /// Thousands of waiting creates share one descriptor for each layer.
    open_layers: Arc<Mutex<HashMap<Digest, Weak<File>>>>,
    imports: TaskTracker,
    closing: CancellationToken,
}

impl Images {
    pub fn new(store: Store, factory: Arc<Factory>) -> Self {
        Self {
            store,
            factory,
            open_layers: Arc::default(),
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
                match image.layers.iter().map(|layer| images.open(layer)).collect() {
                    // It was replaced just now.
                    Err(_) if look_up()?.digest != image.digest => {}
                    layers => return Ok((image, layers?)),
                }
            }
        })
        .await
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
            let replaced = images.store.image(&name);
            let image = images.store.import(&source, &name, &cancelled).or_fail()?;
            if let Ok(mut replaced) = replaced {
                replaced.layers.retain(|layer| !image.layers.contains(layer));
                images.factory.forget_layers(&replaced.layers);
            }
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
        blocking(move || {
            // An image whose record is damaged can still be removed.
            let layers = images.store.image(&name).map(|image| image.layers).unwrap_or_default();
            images.store.remove_image(&name).or_fail()?;
            images.factory.forget_layers(&layers);
            Ok(())
        })
        .await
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
