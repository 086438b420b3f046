//! A file's content, with the holes of GNU tar's four sparse formats filled in.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::ops::Range;

use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::header::number;
use super::{BLOCK, pax};
use crate::error::{damaged, unreadable};
use crate::{Error, Result, limits};

/// What PAX records say about a sparse file.
#[derive(Default)]
pub struct PaxFields {
    pub size: Option<u64>,
    /// Offsets and lengths in turn, in formats 0.0 and 0.1.
    pub map: Vec<u64>,
    /// Format 1.0.
    pub has_map_in_data: bool,
}

pub struct Content<R> {
    stream: R,
    /// The parts that are in the archive and have not been read yet.
    stored: VecDeque<Range<u64>>,
    position: u64,
    size: u64,
}

/// Starts on an entry that takes `stored_size` bytes of `stream`. A plain file is a sparse one
/// with a single part.
pub fn open<R: Read>(
    header: &Header,
    pax: PaxFields,
    mut stored_size: u64,
    mut stream: R,
) -> Result<Content<R>> {
    let (size, map) = match pax.size {
        _ if header.entry_type().is_gnu_sparse() => read_gnu_map(header, &mut stream)?,
        Some(size) if pax.has_map_in_data => (size, read_pax_map(&mut stream, &mut stored_size)?),
        Some(size) => (size, pax.map),
        None => (stored_size, vec![0, stored_size]),
    };
    let mut stored = VecDeque::new();
    let mut end = 0;
    for &[offset, len] in map.as_chunks().0 {
        let part_end =
            offset.checked_add(len).filter(|&part_end| offset >= end && part_end <= size);
        end = part_end.ok_or_else(bad_map)?;
        stored.extend((len > 0).then_some(offset..end));
    }
    if stored.iter().map(|part| part.end - part.start).sum::<u64>() != stored_size {
        return Err(bad_map());
    }
    Ok(Content { stream, stored, position: 0, size })
}

impl<R> Content<R> {
    pub fn size(&self) -> u64 {
        self.size
    }
}

impl<R: Read> Read for Content<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let next = self.stored.front().cloned().unwrap_or(self.size..self.size);
        let is_hole = self.position < next.start;
        let left = if is_hole { next.start } else { next.end } - self.position;
        let mut len = usize::try_from(left).unwrap_or(usize::MAX).min(buffer.len());
        if is_hole {
            buffer[..len].fill(0);
        } else {
            len = self.stream.read(&mut buffer[..len])?;
        }
        self.position += len as u64;
        if self.position == next.end {
            self.stored.pop_front();
        }
        Ok(len)
    }
}

/// The old GNU map starts in the header, and may go on in blocks after it.
fn read_gnu_map(header: &Header, stream: &mut impl Read) -> Result<(u64, Vec<u64>)> {
    let header = header.as_gnu().ok_or_else(bad_map)?;
    let mut map = Vec::new();
    let mut append = |parts: &[GnuSparseHeader]| {
        for part in parts.iter().filter(|part| !part.is_empty()) {
            map.extend([number::<u64>(&part.offset)?, number(&part.numbytes)?]);
        }
        check_map_size(size_of_val(&map[..]))
    };
    append(&header.sparse)?;
    let mut has_more = header.is_extended();
    while has_more {
        let mut block = GnuExtSparseHeader::new();
        stream.read_exact(block.as_mut_bytes()).map_err(unreadable)?;
        append(block.sparse())?;
        has_more = block.is_extended();
    }
    Ok((number(&header.realsize)?, map))
}

/// The 1.0 map is whole blocks of decimal lines ahead of the data: a count, then that many pairs.
fn read_pax_map(stream: &mut impl Read, stored_size: &mut u64) -> Result<Vec<u64>> {
    let mut numbers: Vec<u64> = Vec::new();
    let mut line = Vec::new();
    for blocks in 1.. {
        check_map_size(blocks * BLOCK)?;
        *stored_size = stored_size.checked_sub(BLOCK as u64).ok_or_else(bad_map)?;
        let mut block = [0; BLOCK];
        stream.read_exact(&mut block).map_err(unreadable)?;
        for byte in block {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(pax::decimal(&std::mem::take(&mut line)).ok_or_else(bad_map)?);
            if numbers[0].checked_mul(2) == Some(numbers.len() as u64 - 1) {
                return Ok(numbers.split_off(1));
            }
        }
    }
    Err(bad_map())
}

fn check_map_size(bytes: usize) -> Result<()> {
    limits::check(bytes, limits::HEADER_BYTES, "bytes in a sparse file's map")
}

fn bad_map() -> Error {
    damaged("a bad map of a sparse file")
}
