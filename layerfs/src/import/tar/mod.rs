//! Reads a tar stream into a layer.
//!
//! The `tar` crate supplies the header layouts, but its reader will not do for images: it takes a
//! cut at a block boundary for the end, does not bound long names, and has no PAX sparse files.

mod header;
mod pax;
mod sparse;

use std::io::{self, Read};

use tar::{EntryType, Header};

use self::pax::Extensions;
use super::{compression, not_an_image};
use crate::build::LayerBuilder;
use crate::error::{damaged, unreadable};
use crate::inode::{Kind, quoted};
use crate::{Error, Result, limits};

const BLOCK: usize = 512;

/// How we know that a stream is whole.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// By the end-of-archive marker.
    Marked,
    /// By a digest. Some image builders leave out the marker, and even the last padding.
    Verified,
}

/// Whether `stream` starts as a tar does, under any compression.
pub fn is_tar(stream: impl Read) -> bool {
    let mut block = [0; BLOCK];
    compression::decode(stream).is_ok_and(|mut plain| plain.read_exact(&mut block).is_ok())
        && header::has_valid_checksum(&block)
}

/// Reads a tar of any compression, which must have its end marker.
pub fn unpack_any(stream: impl Read, layer: &mut LayerBuilder) -> Result<()> {
    unpack(compression::decode(stream)?, Ending::Marked, layer)
}

pub fn unpack(stream: impl Read, ending: Ending, layer: &mut LayerBuilder) -> Result<()> {
    let mut archive = Archive { stream, ending, is_at_start: true };
    let mut extensions = Extensions::default();
    while let Some(header) = archive.next_header()? {
        layer.cancel().check()?;
        match header.entry_type() {
            EntryType::XHeader => extensions.read_pax(&archive.read_extension(&header)?)?,
            EntryType::GNULongName => extensions.set_long_name(&archive.read_extension(&header)?),
            EntryType::GNULongLink => extensions.set_long_link(&archive.read_extension(&header)?),
            // Docker ignores global headers too.
            EntryType::XGlobalHeader => drop(archive.read_extension(&header)?),
            _ => archive.read_entry(&header, std::mem::take(&mut extensions), layer)?,
        }
    }
    // Checksums and digests are checked at the very end of their streams.
    while archive.skip(1 << 20)? > 0 {
        layer.cancel().check()?;
    }
    Ok(())
}

struct Archive<R> {
    stream: R,
    ending: Ending,
    is_at_start: bool,
}

impl<R: Read> Archive<R> {
    fn next_header(&mut self) -> Result<Option<Header>> {
        let block = self.read_up_to(BLOCK as u64)?;
        let is_unknown = std::mem::take(&mut self.is_at_start) && self.ending == Ending::Marked;
        let is_zero = crate::blob::is_zero;
        match block.len() {
            0 if is_unknown => Err(not_an_image("it is empty")),
            0 if self.ending == Ending::Verified => Ok(None),
            // The marker is two zero blocks. One alone may be a header that was wiped.
            BLOCK if is_zero(&block) && is_zero(&self.read_up_to(BLOCK as u64)?) => Ok(None),
            BLOCK if header::has_valid_checksum(&block) => {
                Ok(Some(Header::from_byte_slice(&block).clone()))
            }
            _ if is_unknown => Err(not_an_image("it is not a tar archive")),
            BLOCK => Err(damaged("a tar header fails its checksum")),
            _ => Err(damaged("the tar has no end marker")),
        }
    }

    fn read_extension(&mut self, header: &Header) -> Result<Vec<u8>> {
        let size: u64 = header::number(&header.as_old().size)?;
        limits::check(size, limits::HEADER_BYTES, "bytes in a tar header")?;
        let bytes = self.read_up_to(size)?;
        if (bytes.len() as u64) < size {
            return Err(damaged("the data ends early"));
        }
        self.skip(padding(size)).map(|_| bytes)
    }

    fn read_entry(
        &mut self,
        header: &Header,
        mut extensions: Extensions,
        layer: &mut LayerBuilder,
    ) -> Result<()> {
        let path = extensions.take_path().unwrap_or_else(|| header.path_bytes().into_owned());
        let link = extensions.link.take();
        let link =
            link.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into_owned());
        let attributes = header::attributes(header, &mut extensions)?;
        let kind = match header.entry_type() {
            EntryType::Directory => Kind::Directory,
            // How tars from before POSIX mark a directory.
            EntryType::Regular if path.ends_with(b"/") => Kind::Directory,
            EntryType::Symlink => Kind::Symlink(link),
            EntryType::Char => Kind::CharDevice(header::device(header)?),
            EntryType::Block => Kind::BlockDevice(header::device(header)?),
            EntryType::Fifo => Kind::Fifo,
            EntryType::Link => return layer.add_hard_link(&path, &link),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let size =
                    extensions.size.map_or_else(|| header::number(&header.as_old().size), Ok)?;
                let content = sparse::open(header, extensions.sparse, size, &mut self.stream)?;
                layer.add_file(&path, attributes, content.size(), content)?;
                return self.skip(padding(size)).map(drop);
            }
            // A GNU volume label.
            other if other.as_byte() == b'V' => return Ok(()),
            other => {
                return Err(Error::Invalid(format!(
                    "{} has the tar type {:?}, which no image uses; rebuild it with plain `tar -c`",
                    quoted(&path),
                    char::from(other.as_byte())
                )));
            }
        };
        layer.add(&path, kind, attributes)
    }

    fn read_up_to(&mut self, len: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(BLOCK);
        self.stream.by_ref().take(len).read_to_end(&mut bytes).map_err(unreadable)?;
        Ok(bytes)
    }

    /// A short skip needs no error here, since the next header will be missing.
    fn skip(&mut self, len: u64) -> Result<u64> {
        io::copy(&mut self.stream.by_ref().take(len), &mut io::sink()).map_err(unreadable)
    }
}

fn padding(size: u64) -> u64 {
    size.wrapping_neg() % BLOCK as u64
}
