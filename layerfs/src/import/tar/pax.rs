//! PAX and GNU headers, which amend the entry that follows them.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::sparse;
use crate::error::damaged;
use crate::inode::{Name, Timestamp};
use crate::{Result, limits};

#[derive(Default)]
pub struct Extensions {
    path: Option<Name>,
    /// The true name of a sparse file, whose `path` is a decoy for readers that cannot expand it.
    sparse_path: Option<Name>,
    pub link: Option<Name>,
    pub size: Option<u64>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mtime: Option<Timestamp>,
    pub xattrs: BTreeMap<Name, Vec<u8>>,
    pub sparse: sparse::PaxFields,
    pax_bytes: usize,
}

impl Extensions {
    pub fn take_path(&mut self) -> Option<Name> {
        self.sparse_path.take().or(self.path.take())
    }

    pub fn set_long_name(&mut self, name: &[u8]) {
        self.path = name.split(|&byte| byte == 0).next().map(Vec::from);
    }

    pub fn set_long_link(&mut self, name: &[u8]) {
        self.link = name.split(|&byte| byte == 0).next().map(Vec::from);
    }

    pub fn read_pax(&mut self, mut records: &[u8]) -> Result<()> {
        self.pax_bytes += records.len();
        limits::check(self.pax_bytes, limits::HEADER_BYTES, "bytes in a tar header")?;
        while !records.is_empty() {
            take_record(&mut records)
                .and_then(|(key, value)| self.apply(key, value))
                .ok_or_else(|| damaged("a bad PAX record"))?;
        }
        Ok(())
    }

    fn apply(&mut self, key: &[u8], value: &[u8]) -> Option<()> {
        if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
            self.xattrs.insert(name.to_vec(), value.to_vec());
            return Some(());
        }
        match key {
            _ if value.is_empty() => {}
            b"path" => self.path = Some(value.to_vec()),
            b"linkpath" => self.link = Some(value.to_vec()),
            b"size" => self.size = Some(decimal(value)?),
            b"uid" => self.uid = Some(decimal(value)?),
            b"gid" => self.gid = Some(decimal(value)?),
            b"mtime" => self.mtime = Some(timestamp(value)?),
            b"GNU.sparse.name" => self.sparse_path = Some(value.to_vec()),
            b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse.size = Some(decimal(value)?),
            b"GNU.sparse.major" => self.sparse.has_map_in_data = value == b"1",
            b"GNU.sparse.offset" | b"GNU.sparse.numbytes" | b"GNU.sparse.map" => {
                for number in value.split(|&byte| byte == b',') {
                    self.sparse.map.push(decimal(number)?);
                }
            }
            _ => {}
        }
        Some(())
    }
}

/// A record is `LENGTH KEY=VALUE\n`. Only the length can find its end, as a value is any bytes.
fn take_record<'a>(records: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let (length, _) = split_once(records, b' ')?;
    let record;
    (record, *records) = records.split_at_checked(decimal(length)?)?;
    split_once(split_once(record, b' ')?.1.strip_suffix(b"\n")?, b'=')
}

fn split_once(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

pub fn decimal<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

fn timestamp(text: &[u8]) -> Option<Timestamp> {
    const SECOND: u32 = 1_000_000_000;
    let (whole, fraction) = split_once(text, b'.').unwrap_or((text, b""));
    let nine_digits: Vec<u8> = fraction.iter().chain(b"000000000").take(9).copied().collect();
    let (seconds, nanoseconds): (i64, u32) = (decimal(whole)?, decimal(&nine_digits)?);
    Some(if whole.starts_with(b"-") && nanoseconds > 0 {
        Timestamp { seconds: seconds.checked_sub(1)?, nanoseconds: SECOND - nanoseconds }
    } else {
        Timestamp { seconds, nanoseconds }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_keep_their_fraction_and_sign() {
        let time = |seconds, nanoseconds| Some(Timestamp { seconds, nanoseconds });
        assert_eq!(timestamp(b"7"), time(7, 0));
        assert_eq!(timestamp(b"7.1234567891"), time(7, 123_456_789));
        assert_eq!(timestamp(b"-0.25"), time(-1, 750_000_000));
        assert_eq!(timestamp(b"7.x"), None);
    }
}
