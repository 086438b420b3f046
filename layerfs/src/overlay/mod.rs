//! All that a container has changed in its image, as one EROFS layer.
//!
//! A container writes to the upper directory of an overlay. If it was itself restored, the layer of
//! the changes that it started with, its *base*, lies between that and the image. The next layer is
//! the two merged, so there is never a chain of them. Files stay where the layer before had them, so
//! the two differ only in the blocks that were written.
//!
//! - `scan`, `owners`: reading the upper directory, for which the container must stand still.
//! - `merge`: laying that over the base, as overlayfs does.
//! - `place`: giving each new file its blocks.
//! - `received`: the upper directory of a microVM, which its agent sends.

mod merge;
mod owners;
mod place;
mod received;
mod scan;

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

pub(crate) use merge::Below;
pub use received::Receiver;
pub use scan::Upper;

use self::scan::{Piece, Stamp};
use crate::erofs::{self, BLOCK, Listing};
use crate::error::Context;
use crate::inode::Kind;
use crate::view::{Content, Sheet};
use crate::{CHUNK_SIZE, Error, Result, limits};

/// What errors call the unnamed file of copies.
const COPIES: &str = "a sandbox's changed files";

/// The files of a layer of changes, without their content. The default is no layer.
#[derive(Default)]
pub struct Index(Listing);

impl Index {
    /// Reads it from the layer, of which `read_at` fills a buffer from an offset.
    pub fn read<E: From<Error>>(
        read_at: impl FnMut(u64, &mut [u8]) -> Result<(), E>,
    ) -> Result<Self, E> {
        erofs::read(read_at).map(Self)
    }
}

/// All that a sandbox of any kind has changed, to be made an image.
pub struct Changes(pub(crate) Sheet);

impl Changes {
    /// Those in a container's layer of changes.
    pub fn of_layer(content: impl Content + 'static) -> Result<Self> {
        Sheet::read(Box::new(content)).map(Self)
    }
}

/// Where a layer has the files of an upper directory, for as long as each stays as it was.
#[derive(Default)]
pub struct Known(HashMap<Stamp, u64>);

/// The changed files of an upper directory, safe from its container's going on.
pub struct Scan {
    tree: merge::Tree,
    copies: File,
}

impl Scan {
    /// Plans the layer that holds `base` with these changes. `previous` is the layer that the scan
    /// was told about, and otherwise the base again.
    pub fn lay_out(self, base: Index, previous: &Index) -> Result<Draft> {
        let mut tree = merge::flatten(self.tree, base.0.inodes);
        let layout = place::assign(&mut tree, &previous.0)?;
        let (mut known, mut pieces) = (Known::default(), Vec::new());
        for (index, source) in tree.sources {
            let Kind::File(span) = tree.inodes[index].kind else { continue };
            known.0.extend(source.stamp.map(|stamp| (stamp, span.offset)));
            let copied = source.copy.into_iter().flatten();
            pieces.extend(copied.map(|it| Piece { offset: span.offset + it.offset, ..it }));
        }
        pieces.sort_unstable_by_key(|piece| piece.offset);
        let (first_block, metadata) = erofs::describe(&tree.inodes, layout.metadata_offset)?;
        check_size(tree.inodes.iter().map(|inode| inode.children.len()).sum(), metadata.len())?;
        Ok(Draft { layout, known, first_block, pieces, metadata, copies: self.copies })
    }
}

/// A layer, as it differs from the previous one. What is neither kept nor written is zeros.
pub struct Draft {
    layout: place::Layout,
    known: Known,
    first_block: Vec<u8>,
    pieces: Vec<Piece>,
    metadata: Vec<u8>,
    copies: File,
}

impl Draft {
    /// Its length in bytes.
    pub fn size(&self) -> u64 {
        self.layout.metadata_offset + self.metadata.len() as u64
    }

    /// The blocks that are the same as in the previous layer.
    pub fn kept(&self) -> &[Range<u64>] {
        &self.layout.kept
    }

    /// Passes the other blocks to `write`, with their offsets and in ascending order.
    pub fn write_to<E: From<Error>>(
        &self,
        mut write: impl FnMut(u64, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        write(0, &self.first_block)?;
        let mut buffer = vec![0; CHUNK_SIZE];
        for Piece { offset, in_copies, len } in &self.pieces {
            let bytes = &mut buffer[..len.next_multiple_of(BLOCK)];
            bytes[*len..].fill(0);
            let read = self.copies.read_exact_at(&mut bytes[..*len], *in_copies);
            read.context("read", Path::new(COPIES))?;
            write(*offset, bytes)?;
        }
        write(self.layout.metadata_offset, &self.metadata)
    }

    /// What the next scan may rely on, if this layer is then the previous one.
    pub fn into_known(self) -> Known {
        self.known
    }
}

/// All of a layer's metadata is in memory at once, outside its container's limit.
fn check_size(names: usize, metadata_bytes: usize) -> Result<()> {
    let (most_names, most_bytes) = (limits::CHANGED_NAMES, limits::CHANGED_METADATA_BYTES);
    if names as u64 <= most_names && metadata_bytes as u64 <= most_bytes {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "a snapshot or a commit holds at most {most_names} files and links, with {} MiB of names and attributes; \
         remove some from the sandbox",
        most_bytes >> 20
    )))
}
