//! Hints about blobs, which may change and may be lost.

use std::fs;

use super::{Area, Staging, Store};
use crate::error::Context;
use crate::{Digest, Result};

impl Store {
    /// Keeps `note` for as long as `blob`, in place of an earlier one. It is not flushed.
    pub fn set_note(&self, blob: &Digest, note: &[u8]) -> Result<()> {
        let staging = Staging::create(self)?;
        let (draft, path) = (staging.path().join("note"), self.path(Area::Notes, blob));
        fs::write(&draft, [Digest::of(note).as_bytes(), note].concat()).context("write", &draft)?;
        fs::rename(draft, &path).context("create", &path)
    }

    /// The note on `blob`, if it has one that is intact.
    pub fn note(&self, blob: &Digest) -> Option<Vec<u8>> {
        let bytes = fs::read(self.path(Area::Notes, blob)).ok()?;
        let (hash, note) = bytes.split_first_chunk()?;
        (Digest::of(note).as_bytes() == hash).then(|| note.to_vec())
    }
}
