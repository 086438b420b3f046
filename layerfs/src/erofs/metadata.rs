//! Lays out the inodes, and the directories and symlinks that they own.

use super::format::{BLOCK, INODE_SIZE, INODE_SLOT, InodeRecord, Location, type_codes};
use super::{directory, xattr};
use crate::Result;
use crate::inode::{Inode, Kind};

/// Not 0, which is an inode number that `readdir` callers take for a deleted entry.
pub const ROOT_NID: u16 = 2;

/// What is known about an inode only from the whole table.
#[derive(Clone, Default)]
struct Place {
    offset: usize,
    is_inline: bool,
    parent: usize,
    links: u32,
}

/// Encodes the metadata that will lie at `start` in the layer. The result is whole blocks.
pub fn encode(inodes: &[Inode], start: u64) -> Result<Vec<u8>> {
    let mut places = count_links(inodes);
    let table_size = assign_offsets(inodes, &mut places)?;
    let mut bytes = vec![0; table_size.next_multiple_of(BLOCK)];

    for (index, (inode, place)) in inodes.iter().zip(&places).enumerate() {
        let xattrs = xattr::encode(&inode.attributes)?;
        let mut content = content(inodes, &places, index)?;
        let (size, location) = match inode.kind {
            Kind::File(span) => (span.size, Location::Blocks(span.offset)),
            _ if place.is_inline => (content.len() as u64, Location::Inline),
            _ => (content.len() as u64, Location::Blocks(start + bytes.len() as u64)),
        };
        if !place.is_inline {
            bytes.append(&mut content);
            bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        }
        let record = InodeRecord {
            kind: &inode.kind,
            attributes: &inode.attributes,
            serial: index + 1,
            links: place.links,
            size,
            location,
            xattr_words: xattr::words(&xattrs)?,
        };
        let whole = [record.encode()?, xattrs, content].concat();
        bytes[place.offset..][..whole.len()].copy_from_slice(&whole);
    }
    Ok(bytes)
}

fn count_links(inodes: &[Inode]) -> Vec<Place> {
    let mut places = vec![Place::default(); inodes.len()];
    // The root is its own parent.
    places[0].links = 2;
    for (parent, inode) in inodes.iter().enumerate() {
        for &(_, child) in &inode.children {
            places[child].links += 1;
            if inodes[child].kind == Kind::Directory {
                places[child].parent = parent;
                places[child].links += 1;
                places[parent].links += 1;
            }
        }
    }
    places
}

/// Returns the size of the table. A directory's size does not depend on the nids in it, so it can
/// be measured before they are known.
fn assign_offsets(inodes: &[Inode], places: &mut [Place]) -> Result<usize> {
    let mut next = usize::from(ROOT_NID) * INODE_SLOT;
    for (index, inode) in inodes.iter().enumerate() {
        let head = INODE_SIZE + xattr::encode(&inode.attributes)?.len();
        let content = content(inodes, places, index)?.len();
        // Any inode but the root may move on to a fresh block.
        let room = if index == 0 { BLOCK - next } else { BLOCK };
        let is_inline = content > 0 && head + content <= room;
        let unbroken = if is_inline { head + content } else { INODE_SIZE };
        if next % BLOCK + unbroken > BLOCK {
            next = next.next_multiple_of(BLOCK);
        }
        (places[index].offset, places[index].is_inline) = (next, is_inline);
        next = (next + unbroken.max(head)).next_multiple_of(INODE_SLOT);
    }
    Ok(next)
}

/// The content of a directory or symlink. Other kinds keep none in the metadata.
fn content(inodes: &[Inode], places: &[Place], index: usize) -> Result<Vec<u8>> {
    match &inodes[index].kind {
        Kind::Symlink(target) => Ok(target.clone()),
        Kind::Directory => {
            let dots = [(&b"."[..], index), (&b".."[..], places[index].parent)];
            let children = inodes[index].children.iter().map(|(name, child)| (&name[..], *child));
            let entries = children.chain(dots).map(|(name, target)| directory::Entry {
                name,
                nid: (places[target].offset / INODE_SLOT) as u64,
                file_type: type_codes(&inodes[target].kind).1,
            });
            directory::encode(entries.collect())
        }
        _ => Ok(Vec::new()),
    }
}
