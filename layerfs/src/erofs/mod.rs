//! A streaming writer of uncompressed EROFS, and a reader of its inodes.
//!
//! ```text
//! | superblock | file contents, in the order they came | inodes | large directories and symlinks |
//!                                                      ^ meta_blkaddr
//! ```
//!
//! Contents start on block boundaries and are never inline, since the kernel gives an inline tail
//! no DAX. All metadata is one run, from `meta_blkaddr` to the end, so one request can fetch it.

mod directory;
mod format;
mod metadata;
mod read;
mod xattr;

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

pub use format::{BLOCK, narrow};
pub use read::{Listing, metadata_range, read};
pub use xattr::is_storable as is_storable_xattr;

use crate::blob::is_zero;
use crate::error::Context;
use crate::inode::{Inode, Span};
use crate::{CHUNK_SIZE, Digest, Result};

/// A file this large shares no chunk with its neighbours, so equal files give equal chunks.
const LARGE_FILE: u64 = CHUNK_SIZE as u64 / 2;

/// All of a layer but its files' content: the first block, and the metadata for `metadata_offset`.
pub fn describe(inodes: &[Inode], metadata_offset: u64) -> Result<(Vec<u8>, Vec<u8>)> {
    let metadata = metadata::encode(inodes, metadata_offset)?;
    let superblock = format::Superblock {
        root_nid: metadata::ROOT_NID,
        inodes: inodes.len() as u64,
        size: metadata_offset + metadata.len() as u64,
        metadata_offset,
        identity: Digest::of(&metadata),
    };
    let mut first_block = vec![0; format::narrow(format::SUPERBLOCK_OFFSET)?];
    first_block.extend(superblock.encode()?);
    first_block.resize(BLOCK, 0);
    Ok((first_block, metadata))
}

/// Writes one layer, a chunk at a time.
pub struct Writer {
    output: Output,
    /// The chunk being filled, which belongs at `output.size`.
    pending: Vec<u8>,
}

/// A layer's file, and where to cut it.
pub struct Output {
    pub file: File,
    pub path: PathBuf,
    pub size: u64,
    /// In ascending order. The gaps are zeros, and holes in the file.
    pub chunks: Vec<Range<u64>>,
}

impl Writer {
    pub fn create(path: PathBuf) -> Result<Self> {
        let file = File::create_new(&path).context("create", &path)?;
        let superblock = 0..BLOCK as u64;
        Ok(Self {
            output: Output { file, path, size: superblock.end, chunks: vec![superblock] },
            pending: Vec::with_capacity(CHUNK_SIZE),
        })
    }

    /// Appends `size` bytes of content. `fill` is called for one piece after another.
    pub fn append(
        &mut self,
        size: u64,
        mut fill: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<Span> {
        if size == 0 {
            return Ok(Span::default());
        }
        if size >= LARGE_FILE || size > self.room() as u64 {
            self.cut()?;
        }
        let offset = self.output.size + self.pending.len() as u64;
        let mut left = size;
        while left > 0 {
            if self.room() == 0 {
                self.cut()?;
            }
            let start = self.pending.len();
            let len = usize::try_from(left).unwrap_or(usize::MAX).min(self.room());
            self.pending.resize((start + len).next_multiple_of(BLOCK), 0);
            fill(&mut self.pending[start..start + len])?;
            left -= len as u64;
        }
        if size >= LARGE_FILE {
            self.cut()?;
        }
        Ok(Span { offset, size })
    }

    /// Adds the metadata and the superblock, which completes the file system.
    pub fn finish(mut self, inodes: &[Inode]) -> Result<Output> {
        self.cut()?;
        let (first_block, metadata) = describe(inodes, self.output.size)?;
        for chunk in metadata.chunks(CHUNK_SIZE) {
            self.pending.extend(chunk);
            self.cut()?;
        }
        let Output { file, path, size, .. } = &self.output;
        file.write_all_at(&first_block, 0)
            .and_then(|()| file.set_len(*size))
            .context("write", path)?;
        Ok(self.output)
    }

    fn room(&self) -> usize {
        CHUNK_SIZE - self.pending.len()
    }

    /// Ends the current chunk.
    fn cut(&mut self) -> Result<()> {
        let Output { file, path, size, chunks } = &mut self.output;
        let range = *size..*size + self.pending.len() as u64;
        *size = range.end;
        if !is_zero(&self.pending) {
            file.write_all_at(&self.pending, range.start).context("write", path)?;
            chunks.push(range);
        }
        self.pending.clear();
        Ok(())
    }
}
