//! Tars with entries that no well-behaved tool would write.

use tar::{EntryType, Header};

#[derive(Clone, Default)]
pub struct Tarball(Vec<u8>);

pub fn tarball() -> Tarball {
    Tarball::default()
}

impl Tarball {
    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, content.as_ref(), |_| {})
    }

    pub fn dir(self, path: &str, mode: u32, owner: u64) -> Self {
        self.entry(EntryType::Directory, path, b"", |header| {
            header.set_mode(mode);
            header.set_uid(owner);
        })
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.pax("linkpath", target).entry(EntryType::Symlink, path, b"", |_| {})
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.pax("linkpath", target).entry(EntryType::Link, path, b"", |_| {})
    }

    /// A PAX record for the next entry.
    pub fn pax(self, key: &str, value: impl AsRef<[u8]>) -> Self {
        let length = format!("{:07} {key}=", 7 + key.len() + value.as_ref().len() + 3);
        let record = [length.as_bytes(), value.as_ref(), b"\n"].concat();
        self.entry(EntryType::XHeader, "pax", &record, |_| {})
    }

    pub fn entry(
        mut self,
        kind: EntryType,
        path: &str,
        content: &[u8],
        amend: impl FnOnce(&mut Header),
    ) -> Self {
        let mut header = Header::new_ustar();
        match header.as_old_mut().name.get_mut(..path.len()) {
            Some(field) => field.copy_from_slice(path.as_bytes()),
            None => self = self.pax("path", path),
        }
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(content.len() as u64);
        amend(&mut header);
        header.set_cksum();
        self.0.extend(header.as_bytes());
        self.0.extend(content);
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        [&self.0[..], &[0; 1024]].concat()
    }
}
