//! The guest's first root file system: a cpio archive in the `newc` format.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};

use libc::{S_IFCHR, S_IFDIR, S_IFLNK, S_IFREG};

use super::{Error, memory_file};

/// Builds an initramfs whose entries all belong to root. Add a directory before what is in it.
#[derive(Default)]
pub struct Initramfs {
    entries: Vec<Entry>,
}

#[derive(Default)]
struct Entry {
    path: String,
    mode: u32,
    device: (u32, u32),
    contents: Vec<u8>,
}

impl Initramfs {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a directory.
    pub fn dir(&mut self, path: &str) -> &mut Self {
        self.add(path, S_IFDIR | 0o755, (0, 0), Vec::new())
    }

    /// Adds a regular file.
    pub fn file(&mut self, path: &str, permissions: u32, bytes: impl Into<Vec<u8>>) -> &mut Self {
        self.add(path, S_IFREG | permissions, (0, 0), bytes.into())
    }

    /// Adds a symbolic link to `target`.
    pub fn symlink(&mut self, path: &str, target: &str) -> &mut Self {
        self.add(path, S_IFLNK | 0o777, (0, 0), target.into())
    }

    /// Adds a character device that only root may use.
    pub fn char_device(&mut self, path: &str, major: u32, minor: u32) -> &mut Self {
        self.add(path, S_IFCHR | 0o600, (major, minor), Vec::new())
    }

    /// The archive, positioned at its start. It is not compressed: the guest would only undo that.
    pub fn finish(&self) -> Result<File, Error> {
        self.write().map_err(Error::Initramfs)
    }

    fn add(&mut self, path: &str, mode: u32, device: (u32, u32), contents: Vec<u8>) -> &mut Self {
        self.entries.push(Entry {
            path: path.trim_start_matches('/').into(),
            mode,
            device,
            contents,
        });
        self
    }

    fn write(&self) -> io::Result<File> {
        let mut archive = BufWriter::new(memory_file("initramfs")?);
        let trailer = Entry { path: "TRAILER!!!".into(), ..Entry::default() };
        for (inode, entry) in (1..).zip(self.entries.iter().chain([&trailer])) {
            entry.write(inode, &mut archive)?;
        }
        let mut archive = archive.into_inner()?;
        archive.rewind()?;
        Ok(archive)
    }
}

impl Entry {
    fn write(&self, inode: u32, to: &mut impl Write) -> io::Result<()> {
        let length = |bytes: usize| u32::try_from(bytes).or(Err(io::ErrorKind::FileTooLarge));
        let (uid, gid, links, mtime, checksum) = (0, 0, 1, 0, 0);
        let file = [inode, self.mode, uid, gid, links, mtime, length(self.contents.len())?];
        let devices = [0, 0, self.device.0, self.device.1];
        let fields = [&file[..], &devices, &[length(self.path.len() + 1)?, checksum]].concat();
        let fields: String = fields.iter().map(|field| format!("{field:08X}")).collect();

        for part in [format!("070701{fields}{}\0", self.path).as_bytes(), &self.contents] {
            to.write_all(part)?;
            to.write_all(&[0; 3][..part.len().next_multiple_of(4) - part.len()])?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn cpio_unpacks_every_kind_of_entry() {
        let archive = Initramfs::new()
            .dir("/dev")
            .char_device("/dev/null", 1, 3)
            .file("init", 0o750, "odd length!")
            .symlink("sh", "init")
            .finish()
            .unwrap();

        let root = tempfile::tempdir().unwrap();
        let mut cpio = Command::new("busybox");
        assert!(
            cpio.args(["cpio", "-i"]).current_dir(&root).stdin(archive).status().unwrap().success()
        );

        let null = fs::metadata(root.path().join("dev/null")).unwrap();
        assert_eq!((null.mode(), null.rdev()), (S_IFCHR | 0o600, rustix::fs::makedev(1, 3)));
        assert_eq!(fs::metadata(root.path().join("init")).unwrap().mode(), S_IFREG | 0o750);
        assert_eq!(fs::read_to_string(root.path().join("sh")).unwrap(), "odd length!");
    }
}
