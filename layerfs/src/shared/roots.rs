//! Images and records: sealed JSON, filed under the hash of its name.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Shared, key};
use crate::digest::{seal, unseal};
use crate::{Digest, Error, Image, Result, limits, parallel};

pub trait SharedRoot: Serialize + DeserializeOwned + Send {
    const DIRECTORY: &str;

    fn name(&self) -> &str;
}

impl SharedRoot for Image {
    const DIRECTORY: &str = "images";

    fn name(&self) -> &str {
        self.name.key()
    }
}

impl Shared {
    pub fn root<R: SharedRoot>(&self, name: &str) -> Result<Option<R>> {
        self.read_root(&key_of::<R>(name))
    }

    /// One damaged root must not hide the rest. Looking it up by name reports it.
    pub fn roots<R: SharedRoot>(&self) -> Result<Vec<R>> {
        let read = |(_, object): &(_, dsec_remote::Object)| match self.read_root(&object.key) {
            Err(Error::Damaged(_)) => Ok(None),
            root => root,
        };
        let roots = parallel::map(&self.names_in(R::DIRECTORY)?, parallel::REQUESTS, read)?;
        Ok(roots.into_iter().flatten().collect())
    }

    pub fn put_root<R: SharedRoot>(&self, root: &R) -> Result<()> {
        let json = serde_json::to_vec(root).map_err(|error| Error::Invalid(error.to_string()))?;
        limits::check(json.len(), limits::MANIFEST_BYTES, "bytes in a configuration")?;
        Ok(self.bucket.put(&key_of::<R>(root.name()), &seal(&json))?)
    }

    /// Returns whether it was there.
    pub fn remove_root<R: SharedRoot>(&self, name: &str) -> Result<bool> {
        self.check_format()?;
        let key = key_of::<R>(name);
        Ok(self.bucket.has(&key)? && self.bucket.delete(&key).map(|()| true)?)
    }

    pub(super) fn read_root<R: SharedRoot>(&self, key: &str) -> Result<Option<R>> {
        let parse = |sealed: Vec<u8>| {
            let root: R = serde_json::from_slice(unseal(&sealed)?).ok()?;
            (key_of::<R>(root.name()) == key).then_some(root)
        };
        Ok(self.bucket.get(key, 2 * limits::MANIFEST_BYTES, parse)?)
    }
}

fn key_of<R: SharedRoot>(name: &str) -> String {
    key(R::DIRECTORY, &Digest::of(name.as_bytes()))
}
