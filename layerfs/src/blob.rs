//! A sparse run of bytes, described as a list of chunks.

use serde::{Deserialize, Serialize};

use crate::Digest;

/// The size at which content is cut into chunks.
pub const CHUNK_SIZE: usize = 256 << 10;

/// The largest chunk that the store takes, which bounds the memory of a read.
pub const MAX_CHUNK_SIZE: usize = 4 << 20;

const MAGIC: &[u8; 8] = b"dsecblb1";

/// A layer, memory image or disk. Whatever no extent covers is zeros.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    /// The length in bytes.
    pub size: u64,
    /// In ascending order, without overlaps.
    pub extents: Vec<Extent>,
}

/// One whole chunk, at its place in a blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Extent {
    /// Where the chunk starts in the blob.
    pub offset: u64,
    /// The chunk's length, uncompressed.
    pub len: u32,
    /// The hash of the uncompressed bytes.
    pub chunk: Digest,
}

impl Extent {
    /// The offset just past the chunk.
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.len.into())
    }

    /// The chunk's bytes, if `packed` is an intact stored form of them.
    pub(crate) fn unpack(&self, packed: &[u8]) -> Option<Vec<u8>> {
        let capacity = match zstd::zstd_safe::get_frame_content_size(packed) {
            Ok(Some(size)) => usize::try_from(size).unwrap_or(usize::MAX).min(MAX_CHUNK_SIZE),
            _ => MAX_CHUNK_SIZE,
        };
        zstd::bulk::decompress(packed, capacity).ok().filter(|it| Digest::of(it) == self.chunk)
    }
}

impl Blob {
    /// The blob that [`Transaction::add_bytes`](crate::Transaction::add_bytes) makes of `bytes`.
    pub fn of_bytes(bytes: &[u8]) -> Self {
        let extent = |(offset, chunk): (u64, &[u8])| {
            let len = chunk.len().try_into().ok().filter(|_| !is_zero(chunk))?;
            Some(Extent { offset, len, chunk: Digest::of(chunk) })
        };
        let chunks = (0..).step_by(CHUNK_SIZE).zip(bytes.chunks(CHUNK_SIZE));
        Self { size: bytes.len() as u64, extents: chunks.filter_map(extent).collect() }
    }

    /// Its name in a store.
    pub fn digest(&self) -> Digest {
        Digest::of(&self.encode())
    }

    /// The extents that hold any of the bytes in `range`.
    pub fn extents_in(&self, range: std::ops::Range<u64>) -> &[Extent] {
        let first = self.extents.partition_point(|extent| extent.end() <= range.start);
        let rest = &self.extents[first..];
        &rest[..rest.partition_point(|extent| extent.offset < range.end)]
    }

    pub(crate) fn is_well_formed(&self) -> bool {
        self.extents.windows(2).all(|pair| pair[0].end() <= pair[1].offset)
            && self.extents.iter().all(|e| (1..=MAX_CHUNK_SIZE).contains(&(e.len as usize)))
            && self.extents.last().is_none_or(|last| last.end() <= self.size)
    }

    /// The stored form. Its hash names the blob, so it is spelled out here and owes nothing to the
    /// version of a serialiser.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = [*MAGIC, self.size.to_le_bytes()].concat();
        for extent in &self.extents {
            bytes.extend(extent.offset.to_le_bytes());
            bytes.extend(extent.len.to_le_bytes());
            bytes.extend(extent.chunk.as_bytes());
        }
        bytes
    }

    /// `None` unless `bytes` are the stored form of the blob `digest`.
    pub(crate) fn decode(bytes: &[u8], digest: &Digest) -> Option<Self> {
        let mut rest = bytes.strip_prefix(MAGIC).filter(|_| Digest::of(bytes) == *digest)?;
        let mut blob = Self { size: u64::from_le_bytes(take(&mut rest)?), extents: Vec::new() };
        while !rest.is_empty() {
            blob.extents.push(Extent {
                offset: u64::from_le_bytes(take(&mut rest)?),
                len: u32::from_le_bytes(take(&mut rest)?),
                chunk: Digest::from_bytes(take(&mut rest)?),
            });
        }
        blob.is_well_formed().then_some(blob)
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (field, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*field)
}

pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    // Comparing slices is a memcmp, which is fast at every optimisation level.
    static ZEROS: [u8; 4096] = [0; 4096];
    bytes.chunks(ZEROS.len()).all(|piece| piece == &ZEROS[..piece.len()])
}
