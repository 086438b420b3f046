//! Builds an image, layer by layer, from entries that come from any source.

mod layer;

use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};

pub use layer::LayerBuilder;

use crate::erofs::{Output, Writer};
use crate::error::Context;
use crate::image::{Descent, put_on_top};
use crate::tree::Tree;
use crate::view::{SpanReader, View};
use crate::{
    Blob, CHUNK_SIZE, Digest, Error, Image, ImageConfig, ImageName, Layer, OpenImage, Result,
    Store, Transaction, limits, parallel,
};

/// The caller's flag for giving up.
#[derive(Clone, Copy)]
pub struct Cancel<'a>(pub &'a AtomicBool);

impl Cancel<'_> {
    pub fn never() -> Self {
        static UNSET: AtomicBool = AtomicBool::new(false);
        Self(&UNSET)
    }

    pub fn check(self) -> Result<()> {
        if self.0.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }
}

/// An image in the making. Dropping it leaves nothing behind.
pub struct ImageBuilder<'a> {
    transaction: Transaction,
    tree: Tree,
    /// The layers that it started with, and a view whose lowest they are.
    base: (Vec<Layer>, Option<&'a View>),
    layers: Vec<FinishedLayer>,
    descents: Vec<Descent>,
    content_bytes: u64,
    cancel: Cancel<'a>,
}

struct FinishedLayer {
    output: Output,
    /// Docker makes such layers for instructions that change no file.
    is_empty: bool,
    /// What a registry calls the stack up to here.
    source: Option<Digest>,
}

impl<'a> ImageBuilder<'a> {
    pub fn new(store: &Store, cancel: Cancel<'a>) -> Result<Self> {
        Ok(Self {
            transaction: store.writer()?,
            tree: Tree::new(),
            base: Default::default(),
            layers: Vec::new(),
            descents: Vec::new(),
            content_bytes: 0,
            cancel,
        })
    }

    /// Starts with `layers`, which are retained, and are the lowest of `view`.
    pub fn on(store: &Store, layers: &[Layer], view: &'a View, cancel: Cancel<'a>) -> Result<Self> {
        Ok(Self {
            tree: Tree::of(view, layers.len()),
            base: (layers.to_vec(), Some(view)),
            content_bytes: layers.iter().map(|layer| layer.size).sum(),
            ..Self::new(store, cancel)?
        })
    }

    /// Stacks a layer with the entries that `fill` adds.
    pub fn add_layer(&mut self, fill: impl FnOnce(&mut LayerBuilder) -> Result<()>) -> Result<()> {
        let position = self.base.0.len() + self.layers.len();
        limits::check(position + 1, limits::LAYERS, "layers in an image")?;
        let path = self.transaction.scratch_dir().join(format!("layer-{position}"));
        let mut layer = LayerBuilder::new(self, Writer::create(path)?);
        fill(&mut layer)?;
        let writer = layer.into_writer();
        let inodes = self.tree.take_layer();
        let output = writer.finish(&inodes)?;
        self.layers.push(FinishedLayer { output, is_empty: inodes.len() == 1, source: None });
        Ok(())
    }

    /// Notes what a registry calls the stack so far.
    pub fn descend_from(&mut self, source: Digest) {
        self.layers.last_mut().into_iter().for_each(|layer| layer.source = Some(source));
    }

    /// The same for the stacks that it started with.
    pub fn inherit(&mut self, descents: Vec<Descent>) {
        self.descents = descents;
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
    pub fn commit(mut self, name: &ImageName, config: ImageConfig) -> Result<OpenImage> {
        if self.layers.is_empty() && self.base.0.is_empty() {
            self.add_layer(|_| Ok(()))?;
        }
        let Self { transaction, base: (mut layers, _), mut descents, cancel, .. } = self;
        for FinishedLayer { output, is_empty, source } in &self.layers {
            if !is_empty || layers.is_empty() {
                let (below, layer) = (layers.len(), store_layer(&transaction, output, cancel)?);
                put_on_top(&mut layers, layer);
                // It has moved up, so the earlier stacks are no longer the lowest layers.
                if layers.len() == below {
                    descents.clear();
                }
            }
            descents.extend(source.map(|source| Descent { source, layers: layers.len() }));
        }
        let mut image = Image::new(name.clone(), layers, config);
        image.descents = descents;
        transaction.commit_image(image, cancel)
    }
}

/// Hashes and compresses a finished layer, on several cores.
pub fn store_layer(transaction: &Transaction, output: &Output, cancel: Cancel) -> Result<Layer> {
    let extents = parallel::map(&output.chunks, parallel::cores(), |range| {
        cancel.check()?;
        let mut chunk = vec![0; usize::try_from(range.end - range.start).unwrap_or(CHUNK_SIZE)];
        output.file.read_exact_at(&mut chunk, range.start).context("read", &output.path)?;
        transaction.add_chunk(range.start, &chunk)
    })?;
    let blob = Blob { size: output.size, extents: extents.into_iter().flatten().collect() };
    let layer = Layer { digest: transaction.add_blob(&blob)?, size: blob.size };
    transaction.add_layer_file(layer.digest, &output.path).map(|()| layer)
}
