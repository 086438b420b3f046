//! Builds an image, layer by layer, from entries that come from any source.

mod chunking;
mod span_reader;

use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};

pub use span_reader::SpanReader;

use crate::erofs::{Output, Writer};
use crate::error::{Context, unreadable};
use crate::inode::{Attributes, Kind};
use crate::tree::Tree;
use crate::{Error, Image, ImageConfig, ImageName, Layer, Result, Store, Transaction, limits};

/// The caller's flag for giving up.
#[derive(Clone, Copy)]
pub struct Cancel<'a>(pub &'a AtomicBool);

impl Cancel<'_> {
    pub fn check(self) -> Result<()> {
        if self.0.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }
}

/// An image in the making. Dropping it leaves nothing behind.
pub struct ImageBuilder<'a> {
    transaction: Transaction,
    tree: Tree,
    layers: Vec<FinishedLayer>,
    content_bytes: u64,
    cancel: Cancel<'a>,
}

struct FinishedLayer {
    output: Output,
    /// Docker makes such layers for instructions that change no file.
    is_empty: bool,
}

impl<'a> ImageBuilder<'a> {
    pub fn new(store: &Store, cancel: Cancel<'a>) -> Result<Self> {
        let transaction = store.writer()?;
        Ok(Self { transaction, tree: Tree::new(), layers: Vec::new(), content_bytes: 0, cancel })
    }

    /// Stacks a layer with the entries that `fill` adds.
    pub fn add_layer(&mut self, fill: impl FnOnce(&mut LayerBuilder) -> Result<()>) -> Result<()> {
        limits::check(self.layers.len() + 1, limits::LAYERS, "layers in an image")?;
        let path = self.transaction.scratch_dir().join(format!("layer-{}", self.layers.len()));
        let mut layer = LayerBuilder { writer: Writer::create(path)?, image: self };
        fill(&mut layer)?;
        let writer = layer.writer;
        let inodes = self.tree.take_layer();
        let output = writer.finish(&inodes)?;
        self.layers.push(FinishedLayer { output, is_empty: inodes.len() == 1 });
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.tree.is_empty()
    }

    /// Reads back a file of an image that has one layer.
    pub fn open(&self, path: &str) -> Option<SpanReader<'_>> {
        let [only] = &self.layers[..] else { return None };
        Some(SpanReader::new(&only.output.file, self.tree.file(path.as_bytes())?))
    }

    /// Puts the image into the store, in place of any other of that name.
    pub fn commit(mut self, name: &ImageName, config: ImageConfig) -> Result<Image> {
        if self.layers.is_empty() {
            self.add_layer(|_| Ok(()))?;
        }
        let mut layers: Vec<Layer> = Vec::new();
        for (position, FinishedLayer { output, is_empty }) in self.layers.iter().enumerate() {
            if *is_empty && position > 0 {
                continue;
            }
            let blob = chunking::add_chunks(&self.transaction, output, self.cancel)?;
            let layer = Layer { digest: self.transaction.add_blob(&blob)?, size: blob.size };
            self.transaction.add_layer_file(layer.digest, &output.path)?;
            // overlayfs refuses a layer twice, and the upper copy covers all that the lower does.
            layers.retain(|lower| *lower != layer);
            layers.push(layer);
        }
        self.cancel.check()?;
        let image = Image::new(name.clone(), layers, config);
        self.transaction.commit(&image).map(|()| image)
    }
}

/// Takes the entries of one layer, with the meaning that they have in an OCI layer.
pub struct LayerBuilder<'i, 'a> {
    image: &'i mut ImageBuilder<'a>,
    writer: Writer,
}

impl LayerBuilder<'_, '_> {
    /// Adds anything but a regular file or a hard link.
    pub fn add(&mut self, path: &[u8], kind: Kind, attributes: Attributes) -> Result<()> {
        self.cancel().check()?;
        self.image.tree.add(path, kind, attributes)
    }

    pub fn add_file(
        &mut self,
        path: &[u8],
        attributes: Attributes,
        size: u64,
        mut content: impl Read,
    ) -> Result<()> {
        count_content(&mut self.image.content_bytes, size)?;
        let cancel = self.image.cancel;
        let span = self.writer.append(size, |piece| {
            cancel.check()?;
            content.read_exact(piece).map_err(unreadable)
        })?;
        self.add(path, Kind::File(span), attributes)
    }

    pub fn add_hard_link(&mut self, path: &[u8], target: &[u8]) -> Result<()> {
        let ImageBuilder { tree, layers, content_bytes, cancel, .. } = &mut *self.image;
        cancel.check()?;
        tree.link(path, target, |lower, span| {
            count_content(content_bytes, span.size)?;
            let Output { file, path, .. } = &layers[lower].output;
            let mut content = SpanReader::new(file, span);
            self.writer.append(span.size, |piece| {
                cancel.check()?;
                content.read_exact(piece).context("read", path)
            })
        })
    }

    pub fn cancel(&self) -> Cancel<'_> {
        self.image.cancel
    }
}

fn count_content(total: &mut u64, size: u64) -> Result<()> {
    *total = total.saturating_add(size);
    limits::check(*total, limits::CONTENT_BYTES, "bytes in an image")
}
