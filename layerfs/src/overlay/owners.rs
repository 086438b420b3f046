//! From the ids that the host has given a container back to those that it sees.

use crate::inode::Attributes;

/// An ACL is a header, and entries of a tag, permissions and an id.
const ACL_HEADER_SIZE: usize = 4;
const ACL_ENTRY_SIZE: usize = 8;
const ACL_TAGS_WITH_AN_ID: [u8; 2] = [2, 8];

/// A file capability of version 3 is one of version 2, and then the root for whom it holds.
const CAPABILITY_V2_SIZE: usize = 20;
const CAPABILITY_VERSION_AT: usize = 3;

pub fn unshift(attributes: &mut Attributes, first_id: u32) {
    let inside = |id: u32| id.saturating_sub(first_id);
    let unshift_end = |bytes: &mut [u8]| {
        if let Some(id) = bytes.last_chunk_mut() {
            *id = inside(u32::from_le_bytes(*id)).to_le_bytes();
        }
    };
    (attributes.uid, attributes.gid) = (inside(attributes.uid), inside(attributes.gid));
    for (name, value) in &mut attributes.xattrs {
        match &name[..] {
            b"system.posix_acl_access" | b"system.posix_acl_default" => {
                let entries = value.get_mut(ACL_HEADER_SIZE..).unwrap_or_default();
                (entries.chunks_exact_mut(ACL_ENTRY_SIZE))
                    .filter(|entry| ACL_TAGS_WITH_AN_ID.contains(&entry[0]))
                    .for_each(unshift_end);
            }
            b"security.capability" if value.len() > CAPABILITY_V2_SIZE => {
                unshift_end(value);
                if value[CAPABILITY_V2_SIZE..] == [0; 4] {
                    value.truncate(CAPABILITY_V2_SIZE);
                    value[CAPABILITY_VERSION_AT] = 2;
                }
            }
            _ => {}
        }
    }
}
