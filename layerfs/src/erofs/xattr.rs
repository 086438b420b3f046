//! Extended attributes, stored after their inode.

use super::format::narrow;
use crate::Result;
use crate::inode::Attributes;

const HEADER_SIZE: usize = 12;
const WORD: usize = 4;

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

/// The index of the name's namespace, and the rest of the name.
fn split(name: &[u8]) -> Option<(u8, &[u8])> {
    match name {
        b"system.posix_acl_access" => Some((2, b"")),
        b"system.posix_acl_default" => Some((3, b"")),
        _ => [(1, "user."), (4, "trusted."), (6, "security.")]
            .into_iter()
            .find_map(|(index, prefix)| Some((index, name.strip_prefix(prefix.as_bytes())?)))
            .filter(|(_, suffix)| !suffix.is_empty() && !suffix.contains(&0)),
    }
}
