//! From the file system to a stream.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, openat, readlinkat, statat};

use super::{Attributes, Error, MAX_DEPTH, MAX_PIECE, Record, failed};
use crate::frame;

/// A pipe swapped in for a file must not block the open.
const READ: OFlags = OFlags::RDONLY.union(OFlags::CLOEXEC).union(OFlags::NONBLOCK);

/// Writes the file or tree at `source` to `stream`. If `source` itself is a link it is followed.
pub fn pack(source: &Path, stream: impl Write) -> Result<(), Error> {
    let root = openat(CWD, source, READ | OFlags::NOCTTY, Mode::empty());
    let root = root.map_err(failed("read", source))?;
    let mut packer = Packer { stream, buffer: vec![0; 4 + MAX_PIECE] };
    packer.entry(root.into(), OsStr::new(""), source, 0)?;
    Ok(packer.stream.flush()?)
}

struct Packer<W> {
    stream: W,
    buffer: Vec<u8>,
}

impl<W: Write> Packer<W> {
    fn record(&mut self, record: &Record) -> Result<(), Error> {
        Ok(self.stream.write_all(&frame::encode(record)?)?)
    }

    fn entry(&mut self, file: File, name: &OsStr, path: &Path, depth: usize) -> Result<(), Error> {
        let metadata = file.metadata().map_err(failed("read", path))?;
        let attributes = Attributes {
            name: name.as_bytes().to_vec().into(),
            mode: Some(metadata.mode() & 0o1777),
            mtime: metadata.mtime(),
            mtime_ns: metadata.mtime_nsec(),
        };
        if metadata.is_file() {
            self.record(&Record::File(attributes))?;
            self.content(file, path)
        } else if !metadata.is_dir() {
            Err(Error::Special(path.to_owned()))
        } else if depth >= MAX_DEPTH {
            Err(Error::TooDeep(path.to_owned()))
        } else {
            self.record(&Record::Directory(attributes))?;
            self.children(&file, path, depth + 1)?;
            self.record(&Record::End {})
        }
    }

    /// Reads to the end rather than to the stated size, which files in `/proc` do not have.
    fn content(&mut self, mut file: File, path: &Path) -> Result<(), Error> {
        loop {
            let length = file.read(&mut self.buffer[4..]).map_err(failed("read", path))?;
            self.buffer[..4].copy_from_slice(&(length as u64).to_be_bytes()[4..]);
            self.stream.write_all(&self.buffer[..4 + length])?;
            if length == 0 {
                return Ok(());
            }
        }
    }

    fn children(&mut self, directory: &File, path: &Path, depth: usize) -> Result<(), Error> {
        for entry in Dir::read_from(directory).map_err(failed("list", path))? {
            let entry = entry.map_err(failed("list", path))?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name == "." || name == ".." {
                continue;
            }
            let path = path.join(name);
            let stat = statat(directory, name, AtFlags::SYMLINK_NOFOLLOW);
            match FileType::from_raw_mode(stat.map_err(failed("read", &path))?.st_mode) {
                FileType::Symlink => {
                    let target = readlinkat(directory, name, []).map_err(failed("read", &path))?;
                    let (name, target) = (name.as_bytes().to_vec(), target.into_bytes());
                    self.record(&Record::Symlink { name: name.into(), target: target.into() })?;
                }
                FileType::RegularFile | FileType::Directory => {
                    let file = openat(directory, name, READ | OFlags::NOFOLLOW, Mode::empty());
                    self.entry(file.map_err(failed("read", &path))?.into(), name, &path, depth)?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
