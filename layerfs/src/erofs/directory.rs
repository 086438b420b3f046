//! The content of a directory: blocks of fixed records, each block followed by its names.

use super::format::{BLOCK, field, narrow};
use crate::Result;

const RECORD_SIZE: usize = 12;

pub struct Entry<'a> {
    pub name: &'a [u8],
    pub nid: u64,
    pub file_type: u8,
}

pub fn encode(mut entries: Vec<Entry<'_>>) -> Result<Vec<u8>> {
    // Lookup is a binary search, in which `.` and `..` have no special place.
    entries.sort_unstable_by_key(|entry| entry.name);
    let mut bytes = Vec::new();
    let mut rest = &entries[..];
    while !rest.is_empty() {
        let mut used = 0;
        let fitting = rest.iter().take_while(|entry| {
            used += RECORD_SIZE + entry.name.len();
            used <= BLOCK
        });
        let block;
        (block, rest) = rest.split_at(fitting.count().max(1));

        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        let mut name_offset = block.len() * RECORD_SIZE;
        for entry in block {
            bytes.extend(entry.nid.to_le_bytes());
            bytes.extend(narrow::<u16>(name_offset)?.to_le_bytes());
            bytes.extend([entry.file_type, 0]);
            name_offset += entry.name.len();
        }
        bytes.extend(block.iter().flat_map(|entry| entry.name));
    }
    Ok(bytes)
}

pub fn decode(bytes: &[u8]) -> Option<Vec<Entry<'_>>> {
    let mut entries = Vec::new();
    for block in bytes.chunks(BLOCK) {
        let name_offset = |record| field(record, 8).map(|it| usize::from(u16::from_le_bytes(it)));
        let mut records = block.get(..name_offset(block)?)?.chunks_exact(RECORD_SIZE).peekable();
        while let Some(record) = records.next() {
            let end = records.peek().map_or(Some(block.len()), |next| name_offset(next))?;
            // The last name of a block is followed by padding.
            let name = block.get(name_offset(record)?..end)?.split(|byte| *byte == 0).next()?;
            entries.push(Entry {
                name,
                nid: u64::from_le_bytes(field(record, 0)?),
                file_type: record[10],
            });
        }
    }
    Some(entries)
}
