//! Verified reads of chunks and blobs.

use std::fs;
use std::path::PathBuf;

use super::{Area, Store};
use crate::error::Context;
use crate::{Blob, Digest, Error, Extent, MAX_CHUNK_SIZE, Result};

impl Store {
    /// The bytes of one extent, checked against its digest.
    pub fn read_chunk(&self, extent: &Extent) -> Result<Vec<u8>> {
        let (path, packed) = self.read(Area::Chunks, &extent.chunk)?;
        let capacity = match zstd::zstd_safe::get_frame_content_size(&packed) {
            Ok(Some(size)) => usize::try_from(size).unwrap_or(usize::MAX).min(MAX_CHUNK_SIZE),
            _ => MAX_CHUNK_SIZE,
        };
        let bytes = zstd::bulk::decompress(&packed, capacity)
            .ok()
            .filter(|bytes| Digest::of(bytes) == extent.chunk)
            .ok_or_else(|| discard(path))?;
        if bytes.len() != extent.len as usize {
            return Err(Error::Invalid(format!(
                "chunk {} holds {} bytes, but its extent says {}",
                extent.chunk,
                bytes.len(),
                extent.len
            )));
        }
        Ok(bytes)
    }

    /// The blob with this digest, checked against it.
    pub fn blob(&self, digest: &Digest) -> Result<Blob> {
        let (path, bytes) = self.read(Area::Blobs, digest)?;
        Blob::decode(&bytes).filter(|_| Digest::of(&bytes) == *digest).ok_or_else(|| discard(path))
    }

    fn read(&self, area: Area, digest: &Digest) -> Result<(PathBuf, Vec<u8>)> {
        let path = self.path(area, digest);
        let bytes = fs::read(&path).optional("read", &path)?;
        Ok((path, bytes.ok_or_else(|| missing(area, digest))?))
    }
}

pub(super) fn missing(area: Area, digest: &Digest) -> Error {
    Error::NotFound(format!(
        "{}/{digest} is not in the store; import the image or take the snapshot that uses it again",
        area.name()
    ))
}

/// Writers trust the files they find, so a damaged one must go for a new import to mend it.
fn discard(path: PathBuf) -> Error {
    let _ = fs::remove_file(&path);
    Error::Corrupt(path)
}
