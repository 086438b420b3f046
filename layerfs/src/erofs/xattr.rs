//! Extended attributes, stored after their inode.

use std::collections::BTreeMap;

use super::format::{field, narrow};
use crate::Result;
use crate::inode::{Attributes, Name};

const HEADER_SIZE: usize = 12;
const WORD: usize = 4;

/// Each index that stands for the start of a name. Those of ACLs stand for all of it.
const NAMESPACES: [(u8, &[u8]); 5] = [
    (1, b"user."),
    (2, b"system.posix_acl_access"),
    (3, b"system.posix_acl_default"),
    (4, b"trusted."),
    (6, b"security."),
];

/// Whether Linux knows the attribute's namespace, and EROFS has room for its name and value.
pub fn is_storable(name: &[u8], value: &[u8]) -> bool {
    split(name).is_some() && u8::try_from(name.len()).is_ok() && u16::try_from(value.len()).is_ok()
}

/// Empty if there are none.
pub fn encode(attributes: &Attributes) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (name, value) in &attributes.xattrs {
        let Some((namespace, suffix)) = split(name) else { continue };
        if bytes.is_empty() {
            bytes.resize(HEADER_SIZE, 0);
        }
        bytes.extend([narrow(suffix.len())?, namespace]);
        bytes.extend(narrow::<u16>(value.len())?.to_le_bytes());
        bytes.extend(suffix);
        bytes.extend(value);
        bytes.resize(bytes.len().next_multiple_of(WORD), 0);
    }
    Ok(bytes)
}

/// The inode's `i_xattr_icount`, in which the header counts as one word.
pub fn words(encoded: &[u8]) -> Result<u16> {
    narrow(encoded.len().checked_sub(HEADER_SIZE).map_or(0, |entries| entries / WORD + 1))
}

/// The inverse of [`words`].
pub fn size(words: u16) -> usize {
    usize::from(words).checked_sub(1).map_or(0, |entries| HEADER_SIZE + entries * WORD)
}

pub fn decode(bytes: &[u8]) -> Option<BTreeMap<Name, Vec<u8>>> {
    let (mut xattrs, mut rest) = (BTreeMap::new(), bytes.get(HEADER_SIZE..).unwrap_or_default());
    while let Some([suffix_len, namespace, value_len @ ..]) = field::<WORD>(rest, 0) {
        let (suffix_len, value_len) =
            (usize::from(suffix_len), usize::from(u16::from_le_bytes(value_len)));
        let entry = rest.split_off(..(WORD + suffix_len + value_len).next_multiple_of(WORD))?;
        let (suffix, value) = entry[WORD..].split_at(suffix_len);
        let (_, prefix) = NAMESPACES.into_iter().find(|(index, _)| *index == namespace)?;
        xattrs.insert([prefix, suffix].concat(), value[..value_len].to_vec());
    }
    Some(xattrs)
}

/// The index of the name's namespace, and the rest of the name.
fn split(name: &[u8]) -> Option<(u8, &[u8])> {
    NAMESPACES.into_iter().find_map(|(index, prefix)| {
        let suffix = name.strip_prefix(prefix)?;
        (suffix.is_empty() != prefix.ends_with(b".") && !suffix.contains(&0))
            .then_some((index, suffix))
    })
}
