//! A layer as the tar that OCI prescribes.

use std::io::{self, Write};
use std::path::Path;

use tar::{EntryType, Header};

use crate::error::{Context, unreadable};
use crate::inode::{Attributes, Kind, Timestamp};
use crate::tree::path::join;
use crate::tree::{OPAQUE_MARKER, WHITEOUT_PREFIX};
use crate::view::{Change, Scope, View};
use crate::{CHUNK_SIZE, Result};

const BLOCK: u64 = 512;

/// The largest numbers that a ustar header's fields of 8 and 12 bytes hold.
const MAX_ID: u64 = 0o7_777_777;
const MAX_SIZE: u64 = 0o77_777_777_777;

/// Writes the one layer of `view`. `advance` is told of each piece of content, and may stop it.
pub fn write(view: &View, to: impl Write, advance: impl Fn(u64) -> Result<()>) -> Result<()> {
    let mut archive = Archive(to);
    let (mut buffer, nothing) = (vec![0; CHUNK_SIZE], Attributes::default());
    view.walk_all(Scope::TopLayer, |path, change| {
        let place = match change {
            // A sandbox does not get the root's owner and mode either.
            Change::Add(_) if path.is_empty() => return Ok(true),
            Change::Add(place) => place,
            Change::Link(place, target) => {
                // Some tools apply a link's attributes to the file.
                let attributes = &view.at(place).attributes;
                return archive.header(path, attributes, Shape::Link(target)).map(|()| true);
            }
            Change::Remove => {
                let name_at = path.iter().rposition(|byte| *byte == b'/').map_or(0, |it| it + 1);
                let marker = [&path[..name_at], WHITEOUT_PREFIX, &path[name_at..]].concat();
                return archive.header(&marker, &nothing, Shape::Marker).map(|()| true);
            }
            Change::Clear => {
                let marker = join(path, OPAQUE_MARKER);
                return archive.header(&marker, &nothing, Shape::Marker).map(|()| true);
            }
        };
        let inode = view.at(place);
        archive.header(path, &inode.attributes, Shape::Of(&inode.kind))?;
        if let Kind::File(span) = inode.kind {
            let mut content = view.open(place)?;
            while let len @ 1.. = content.read(&mut buffer).map_err(unreadable)? {
                archive.put(&buffer[..len])?;
                advance(len as u64)?;
            }
            archive.pad(span.size)?;
        }
        Ok(true)
    })?;
    archive.put(&[0; 1024])
}

#[derive(Clone, Copy)]
enum Shape<'a> {
    Of(&'a Kind),
    Link(&'a [u8]),
    /// An empty file, whose name says what is deleted.
    Marker,
}

struct Archive<W>(W);

impl<W: Write> Archive<W> {
    fn header(&mut self, path: &[u8], attributes: &Attributes, shape: Shape) -> Result<()> {
        let (entry_type, size, link) = match shape {
            Shape::Marker => (EntryType::Regular, 0, &[][..]),
            Shape::Link(target) => (EntryType::Link, 0, target),
            Shape::Of(Kind::File(span)) => (EntryType::Regular, span.size, &[][..]),
            Shape::Of(Kind::Symlink(target)) => (EntryType::Symlink, 0, &target[..]),
            Shape::Of(Kind::Directory) => (EntryType::Directory, 0, &[][..]),
            Shape::Of(Kind::CharDevice(_)) => (EntryType::Char, 0, &[][..]),
            Shape::Of(Kind::BlockDevice(_)) => (EntryType::Block, 0, &[][..]),
            Shape::Of(Kind::Fifo) => (EntryType::Fifo, 0, &[][..]),
        };
        let path = match entry_type {
            EntryType::Directory => [path, b"/"].concat(),
            _ => path.to_vec(),
        };
        let Attributes { permissions, uid, gid, mtime, xattrs } = attributes;
        let (mut header, mut pax) = (Header::new_ustar(), Pax::default());
        header.set_entry_type(entry_type);
        header.set_mode((*permissions).into());
        header.set_uid(pax.number("uid", (*uid).into(), MAX_ID));
        header.set_gid(pax.number("gid", (*gid).into(), MAX_ID));
        header.set_size(pax.number("size", size, MAX_SIZE));
        header.set_mtime(pax.time(*mtime));
        pax.text("path", &path, &mut header.as_old_mut().name);
        pax.text("linkpath", link, &mut header.as_old_mut().linkname);
        if let Shape::Of(Kind::CharDevice(device) | Kind::BlockDevice(device)) = shape {
            written(
                header.set_device_major(device.major).and(header.set_device_minor(device.minor)),
            )?;
        }
        for (name, value) in xattrs.iter().filter(|it| !it.0.starts_with(b"trusted.overlay.")) {
            pax.add(&[b"SCHILY.xattr.", &name[..]].concat(), value);
        }
        if !pax.0.is_empty() {
            let mut extension = Header::new_ustar();
            extension.set_entry_type(EntryType::XHeader);
            extension.as_old_mut().name[..9].copy_from_slice(b"PaxHeader");
            extension.set_size(pax.0.len() as u64);
            extension.set_cksum();
            self.put(&[extension.as_bytes(), &pax.0[..]].concat())?;
            self.pad(pax.0.len() as u64)?;
        }
        header.set_cksum();
        self.put(header.as_bytes())
    }

    fn pad(&mut self, size: u64) -> Result<()> {
        let mut zeros = io::Read::take(io::repeat(0), size.wrapping_neg() % BLOCK);
        written(io::copy(&mut zeros, &mut self.0).map(drop))
    }

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        written(self.0.write_all(bytes))
    }
}

fn written(result: io::Result<()>) -> Result<()> {
    result.context("write", Path::new("a layer's archive"))
}

/// The records for what does not fit into a header.
#[derive(Default)]
struct Pax(Vec<u8>);

impl Pax {
    fn number(&mut self, key: &str, number: u64, most: u64) -> u64 {
        if number > most {
            self.add(key.as_bytes(), number.to_string().as_bytes());
        }
        number.min(most)
    }

    fn time(&mut self, Timestamp { seconds, nanoseconds }: Timestamp) -> u64 {
        let whole = u64::try_from(seconds).ok().filter(|seconds| *seconds <= MAX_SIZE);
        if whole.is_none() || nanoseconds > 0 {
            let time = i128::from(seconds) * 1_000_000_000 + i128::from(nanoseconds);
            let (sign, time) = (if time < 0 { "-" } else { "" }, time.abs());
            let text = format!("{sign}{}.{:09}", time / 1_000_000_000, time % 1_000_000_000);
            self.add(b"mtime", text.as_bytes());
        }
        whole.unwrap_or(0)
    }

    fn text(&mut self, key: &str, text: &[u8], field: &mut [u8]) {
        let len = text.len().min(field.len());
        field[..len].copy_from_slice(&text[..len]);
        if len < text.len() {
            self.add(key.as_bytes(), text);
        }
    }

    /// A record starts with its own length, whose digits count too.
    fn add(&mut self, key: &[u8], value: &[u8]) {
        let rest = [b" ", key, b"=", value, b"\n"].concat();
        let with_digits_of = |length: usize| rest.len() + length.to_string().len();
        self.0.extend(with_digits_of(with_digits_of(rest.len())).to_string().as_bytes());
        self.0.extend(rest);
    }
}
