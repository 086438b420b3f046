//! Hints about blobs, which may change and may be lost.

use std::fs;

use super::{Area, Staging, Store};
use crate::digest::{seal, unseal};
use crate::error::Context;
use crate::{Digest, Result};

impl Store {
    /// Keeps `note` for as long as `blob`, in place of an earlier one. It is not flushed. The note on
    /// a shared blob is for all hosts.
    pub fn set_note(&self, blob: &Digest, note: &[u8]) -> Result<()> {
        if let Some(shared) = self.shared.as_ref().filter(|_| self.is_remote(blob)) {
            return shared.set_note(blob, note);
        }
        let staging = Staging::create(self)?;
        let (draft, path) = (staging.path().join("note"), self.path(Area::Notes, blob));
        fs::write(&draft, seal(note)).context("write", &draft)?;
        fs::rename(draft, &path).context("create", &path)
    }

    /// The note on `blob`, if it has one that is intact and within reach.
    pub fn note(&self, blob: &Digest) -> Option<Vec<u8>> {
        match self.shared.as_ref().filter(|_| self.is_remote(blob)) {
            Some(shared) => shared.note(blob),
            None => unseal(&fs::read(self.path(Area::Notes, blob)).ok()?).map(Vec::from),
        }
    }
}
