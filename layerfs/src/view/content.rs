//! Where files have their bytes.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::error::Context;
use crate::inode::Span;
use crate::{Layer, LazyLayer, Result, Store};

/// A layer's bytes, wherever they are.
pub trait Content: Send + Sync {
    /// Fills `into` from `offset`.
    fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()>;
}

impl Content for File {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.read_exact_at(into, offset).context("read", Path::new("a layer"))
    }
}

impl Content for LazyLayer {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.read_at(offset, into)
    }
}

impl Store {
    pub(crate) fn content(&self, layer: &Layer) -> Result<Box<dyn Content>> {
        Ok(match self.is_remote(&layer.digest) {
            true => Box::new(LazyLayer::open(self, layer.digest)?),
            false => Box::new(self.layer_file(layer)?),
        })
    }
}

/// Reads one file from a layer. Its errors wrap those of this crate.
pub struct SpanReader<'a> {
    layer: &'a dyn Content,
    unread: Span,
}

impl<'a> SpanReader<'a> {
    pub fn new(layer: &'a dyn Content, span: Span) -> Self {
        Self { layer, unread: span }
    }
}

impl Read for SpanReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = usize::try_from(self.unread.size).unwrap_or(usize::MAX).min(buffer.len());
        self.layer.read_at(self.unread.offset, &mut buffer[..len]).map_err(io::Error::other)?;
        self.unread.offset += len as u64;
        self.unread.size -= len as u64;
        Ok(len)
    }
}
