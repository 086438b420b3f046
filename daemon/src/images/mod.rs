//! The store's images as calls.

mod layers;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dsec_guest::{Factory, IntoCallError, OpenLayer, blocking};
use dsec_layerfs::{Image, ImageName, Store};
use dsec_protocol::{ByteSize, Error, Result, api};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::layers::OpenLayers;

#[derive(Clone)]
pub struct Images {
    store: Store,
    factory: Arc<Factory>,
    pub layers: Arc<OpenLayers>,
    imports: TaskTracker,
    closing: CancellationToken,
}

impl Images {
    pub fn new(store: Store, factory: Arc<Factory>) -> Self {
        let layers = Arc::new(OpenLayers::new(store.clone()));
        Self {
            store,
            factory,
            layers,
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
                match images.layers.open(&image.layers) {
                    // It was replaced just now.
                    Err(_) if look_up()?.digest != image.digest => {}
                    layers => return Ok((image, layers?)),
                }
            }
        })
        .await
    }

    /// Runs `change`, which removes or replaces the image `name`.
    fn retire<T>(
        &self,
        name: &ImageName,
        change: impl FnOnce() -> dsec_layerfs::Result<T>,
    ) -> Result<T> {
        let (old, changed) = self.layers.keep_through(name, change);
        if let Some(mut old) = old {
            let kept = self.store.image(name).map(|image| image.layers).unwrap_or_default();
            old.layers.retain(|layer| !kept.contains(layer));
            self.factory.forget_layers(&old.layers);
            // If this fails, the next sweep tries again and reports it.
            let _ = self.layers.release_unused();
        }
        changed.or_fail()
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
