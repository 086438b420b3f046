//! Verified reads, each made once however many threads ask.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, OnceLock};

use super::{MAX_LIST_BYTES, Shared, chunk_key, key};
use crate::store::{Area, missing};
use crate::{Blob, Digest, Error, Extent, MAX_CHUNK_SIZE, Result, lock};

/// The kernel reads a chunk in several parts, and this spares unpacking it for each.
const RECENT_CHUNKS: usize = 32;

/// Has an empty object for each chunk that a reader has found damaged or missing.
pub(super) const DAMAGED: &str = "damaged";

type Fetched = dsec_remote::Result<Option<Arc<Vec<u8>>>>;

#[derive(Debug, Default)]
pub struct Fetches {
    under_way: Mutex<HashMap<Digest, Arc<OnceLock<Fetched>>>>,
    recent: Mutex<VecDeque<(Digest, Arc<Vec<u8>>)>>,
}

impl Shared {
    pub fn chunk(&self, extent: &Extent) -> Result<Vec<u8>> {
        let is_wanted = |(digest, _): &&(Digest, _)| *digest == extent.chunk;
        let recent = lock(&self.fetches.recent).iter().find(is_wanted).map(|it| it.1.clone());
        if let Some(bytes) = recent {
            return Ok(bytes.to_vec());
        }
        let bytes = self.load_chunk(extent)?;
        let mut recent = lock(&self.fetches.recent);
        recent.push_front((extent.chunk, bytes.clone()));
        recent.truncate(RECENT_CHUNKS);
        drop(recent);
        Ok(bytes.to_vec())
    }

    pub fn has_cached(&self, extent: &Extent) -> bool {
        self.cache.has(&extent.chunk)
    }

    /// Brings a chunk into the cache.
    pub fn fetch(&self, extent: &Extent) -> Result<()> {
        if self.has_cached(extent) { Ok(()) } else { self.load_chunk(extent).map(drop) }
    }

    pub fn blob(&self, digest: &Digest) -> Result<Blob> {
        let check = |bytes: &[u8]| (Digest::of(bytes) == *digest).then(|| bytes.to_vec());
        let bytes = self.load(digest, &key("blobs", digest), MAX_LIST_BYTES, check)?;
        (bytes.and_then(|bytes| Blob::decode(&bytes, digest)))
            .ok_or_else(|| missing(Area::Blobs, digest))
    }

    /// Whether no reader has found a chunk of the blob damaged.
    pub fn is_sound(&self, blob: &Digest) -> Result<bool> {
        let damaged = self.damaged()?;
        Ok(damaged.is_empty()
            || !self.blob(blob)?.extents.iter().any(|extent| damaged.contains(&extent.chunk)))
    }

    pub(super) fn damaged(&self) -> Result<HashSet<Digest>> {
        Ok(self.names_in(DAMAGED)?.into_iter().map(|(chunk, _)| chunk).collect())
    }

    fn load_chunk(&self, extent: &Extent) -> Result<Arc<Vec<u8>>> {
        let (name, most) = (chunk_key(&extent.chunk), 2 * MAX_CHUNK_SIZE as u64);
        let damage = match self.load(&extent.chunk, &name, most, |packed| extent.unpack(packed)) {
            Ok(Some(bytes)) => return Ok(bytes),
            Ok(None) => format!("{name} is missing from the store {self}"),
            Err(dsec_remote::Error::Corrupt(how)) => how,
            Err(error) => return Err(error.into()),
        };
        // Writers trust the chunks that they find, unless they are told otherwise.
        let _ = self.bucket.put(&key(DAMAGED, &extent.chunk), &[]);
        Err(Error::Damaged(format!("{damage}; import or pull the image that uses it again")))
    }

    /// What `check` makes of an object, from the cache or else from the store.
    fn load(
        &self,
        digest: &Digest,
        key: &str,
        max_len: u64,
        check: impl Fn(&[u8]) -> Option<Vec<u8>>,
    ) -> Fetched {
        let flight = lock(&self.fetches.under_way).entry(*digest).or_default().clone();
        let download = || {
            let found = self.bucket.get(key, max_len, |stored| Some((check(&stored)?, stored)))?;
            Ok(found.inspect(|(_, stored)| self.cache.put(digest, stored)).map(|(bytes, _)| bytes))
        };
        let load = || {
            let loaded = self.cache.get(digest, &check).map_or_else(download, |it| Ok(Some(it)));
            lock(&self.fetches.under_way).remove(digest);
            loaded.map(|bytes| bytes.map(Arc::new))
        };
        flight.get_or_init(load).clone()
    }
}
