//! Layers as whole files, which is how the kernel wants them.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use super::{Area, Lock, Staging, Store};
use crate::error::Context;
use crate::{Layer, Result};

impl Store {
    /// The layer as a complete EROFS file, open for reading.
    ///
    /// Every caller gets the same inode, and so shares one copy in the page cache. A missing file
    /// is rebuilt from the layer's chunks.
    pub fn layer_file(&self, layer: &Layer) -> Result<File> {
        if let Some(file) = self.cached_layer(layer)? {
            return Ok(file);
        }
        let _one_builder = Lock::exclusive(&self.dir(Area::Layers))?;
        self.cached_layer(layer)?.map_or_else(|| self.rebuild_layer(layer), Ok)
    }

    fn cached_layer(&self, layer: &Layer) -> Result<Option<File>> {
        let path = self.path(Area::Layers, &layer.digest);
        let file = File::open(&path).optional("open", &path)?;
        Ok(file.filter(|file| file.metadata().is_ok_and(|stat| stat.len() == layer.size)))
    }

    fn rebuild_layer(&self, layer: &Layer) -> Result<File> {
        let blob = self.blob(&layer.digest)?;
        let staging = Staging::create(self)?;
        let draft = staging.path().join("layer");
        let file = File::create(&draft).context("create", &draft)?;
        for extent in &blob.extents {
            file.write_all_at(&self.read_chunk(extent)?, extent.offset).context("write", &draft)?;
        }
        file.set_len(blob.size).and_then(|()| file.sync_all()).context("write", &draft)?;

        // Opened before it has its name, since from then on the collector may take it.
        let read_only = File::open(&draft).context("open", &draft)?;
        let path = self.path(Area::Layers, &layer.digest);
        fs::rename(&draft, &path).context("create", &path).map(|()| read_only)
    }
}
