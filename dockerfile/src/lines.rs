//! A file's bytes as numbered lines.

use std::borrow::Cow;

use crate::error::fail;
use crate::{Error, Result, limits};

/// A line without its ending, so that a file from Windows means the same as any other.
pub struct Line<'a> {
    pub number: usize,
    bytes: &'a [u8],
}

impl<'a> Line<'a> {
    pub fn text(&self) -> Result<&'a str> {
        str::from_utf8(self.bytes).map_err(|_| {
            Error::new("this line is not UTF-8; save the file as UTF-8").at(self.number)
        })
    }

    /// For lines that may be comments, where any encoding will do.
    pub fn lossy(&self) -> Cow<'a, str> {
        String::from_utf8_lossy(self.bytes)
    }
}

pub fn split(file: &[u8]) -> Result<Vec<Line<'_>>> {
    limits::check(file.len(), limits::FILE_BYTES, "bytes in the file")?;
    if file.contains(&0) {
        fail!("the file holds NUL bytes, so it is UTF-16 or not text; save it as UTF-8");
    }
    let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
    if file.trim_ascii_end().contains(&b'\r') && !file.trim_ascii_end().contains(&b'\n') {
        fail!("the file's lines end in CR alone; save it with LF or CRLF line endings");
    }
    let lines = file.split(|&byte| byte == b'\n').zip(1..).map(|(mut bytes, number)| {
        while let Some(shorter) = bytes.strip_suffix(b"\r") {
            bytes = shorter;
        }
        Line { number, bytes }
    });
    Ok(lines.collect())
}
