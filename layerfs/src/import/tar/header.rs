//! The fields of a tar header.

use std::ops::Range;

use tar::Header;

use super::pax::Extensions;
use crate::Result;
use crate::error::damaged;
use crate::inode::{Attributes, Device, Timestamp};

const CHECKSUM_FIELD: Range<usize> = 148..156;

pub fn has_valid_checksum(block: &[u8]) -> bool {
    let total = |bytes: &[u8]| bytes.iter().map(|&byte| u32::from(byte)).sum::<u32>();
    let field = &block[CHECKSUM_FIELD];
    // The field itself counts as spaces.
    let expected = total(block) - total(field) + total(b"        ");
    number(field).is_ok_and(|found: u32| found == expected)
}

pub fn attributes(header: &Header, extensions: &mut Extensions) -> Result<Attributes> {
    let fields = header.as_old();
    let whole_seconds =
        || number(&fields.mtime).map(|seconds| Timestamp { seconds, nanoseconds: 0 });
    Ok(Attributes {
        uid: extensions.uid.map_or_else(|| number(&fields.uid), Ok)?,
        gid: extensions.gid.map_or_else(|| number(&fields.gid), Ok)?,
        mtime: extensions.mtime.map_or_else(whole_seconds, Ok)?,
        xattrs: std::mem::take(&mut extensions.xattrs),
        ..Attributes::with_mode(number(&fields.mode)?)
    })
}

pub fn device(header: &Header) -> Result<Device> {
    let ustar = header.as_ustar().map(|fields| (fields.dev_major, fields.dev_minor));
    let gnu = header.as_gnu().map(|fields| (fields.dev_major, fields.dev_minor));
    let (major, minor) = ustar.or(gnu).ok_or_else(|| damaged("a device has no number"))?;
    Ok(Device { major: number(&major)?, minor: number(&minor)? })
}

/// Octal text, in which a blank field is zero, or two's complement if the top bit is set.
pub fn number<T: TryFrom<i128>>(field: &[u8]) -> Result<T> {
    let value = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            let sign_extended = (first << 1).cast_signed() >> 1;
            Some(
                rest.iter()
                    .fold(sign_extended.into(), |sum: i128, &byte| sum << 8 | i128::from(byte)),
            )
        }
        _ => match str::from_utf8(field).map(|text| text.trim_matches([' ', '\0'])) {
            Ok("") => Some(0),
            text => text.ok().and_then(|text| i128::from_str_radix(text, 8).ok()),
        },
    };
    value
        .and_then(|value| value.try_into().ok())
        .ok_or_else(|| damaged("a bad number in a tar header"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_octal_blank_or_binary() {
        assert_eq!(number::<u32>(b" 000644\0").unwrap(), 0o644);
        assert_eq!(number::<u32>(&[0; 8]).unwrap(), 0);
        assert_eq!(number::<u64>(&[0x80, 0, 0, 2, 0, 0, 0, 1]).unwrap(), (2 << 32) + 1);
        assert_eq!(number::<i64>(&[0xff; 12]).unwrap(), -1);
        assert!(number::<u64>(&[0xff; 12]).is_err());
        assert!(number::<u32>(b"0000009\0").is_err());
    }
}
