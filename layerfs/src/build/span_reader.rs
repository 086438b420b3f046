//! Reads one file's content back from a layer.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use crate::inode::Span;

pub struct SpanReader<'a> {
    layer: &'a File,
    unread: Span,
}

impl<'a> SpanReader<'a> {
    pub fn new(layer: &'a File, span: Span) -> Self {
        Self { layer, unread: span }
    }
}

impl Read for SpanReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = usize::try_from(self.unread.size).unwrap_or(usize::MAX).min(buffer.len());
        let read = self.layer.read_at(&mut buffer[..len], self.unread.offset)?;
        self.unread.offset += read as u64;
        self.unread.size -= read as u64;
        Ok(read)
    }
}
