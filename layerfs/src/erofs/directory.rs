//! The content of a directory: blocks of fixed records, each block followed by its names.

use super::format::{BLOCK, narrow};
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
