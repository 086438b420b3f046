//! Adding content: all of it or none, and safely beside the collector.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard};

use super::content::missing;
use super::retained::Spared;
use super::roots::{Pin, Root};
use super::{Area, Lock, Staging, Store, sync};
use crate::blob::is_zero;
use crate::build::Cancel;
use crate::error::Context;
use crate::shared::Shared;
use crate::{Blob, CHUNK_SIZE, Digest, Error, Extent, MAX_CHUNK_SIZE, Result, lock};

/// Level 1 packs twice as fast as the default, for a few percent more bytes.
const ZSTD_LEVEL: i32 = 1;
/// Negative levels skip the entropy coding of literals, and search less.
const HASTY_ZSTD_LEVEL: i32 = -8;

/// Content on its way into the store. Dropping it uncommitted leaves nothing behind.
///
/// Many threads may add to one transaction at once. What it holds cannot be read until it commits.
#[derive(Debug)]
pub struct Transaction {
    store: Store,
    staging: Staging,
    staged: Mutex<BTreeSet<(Area, Digest)>>,
}

impl Transaction {
    pub(super) fn begin(store: &Store) -> Result<Self> {
        Ok(Self {
            store: store.clone(),
            staging: Staging::create(store)?,
            staged: Mutex::default(),
        })
    }

    pub(crate) fn store(&self) -> &Store {
        &self.store
    }

    /// Adds `bytes` as the chunk at `offset` of some blob. Zeros need no chunk, and give `None`.
    pub fn add_chunk(&self, offset: u64, bytes: &[u8]) -> Result<Option<Extent>> {
        let len = u32::try_from(bytes.len()).ok().filter(|_| bytes.len() <= MAX_CHUNK_SIZE);
        let len = len.ok_or_else(|| {
            Error::Invalid(format!("a chunk holds at most {MAX_CHUNK_SIZE} bytes; cut it smaller"))
        })?;
        if is_zero(bytes) {
            return Ok(None);
        }
        let chunk = Digest::of(bytes);
        self.stage_chunk(chunk, bytes, ZSTD_LEVEL)?;
        Ok(Some(Extent { offset, len, chunk }))
    }

    /// Adds a chunk for a caller that is being waited for: it is packed lightly, and `digest` is
    /// trusted. If that is not the hash of `bytes`, every read reports the chunk as damaged.
    pub fn add_hashed_chunk(&self, digest: Digest, bytes: &[u8]) -> Result<()> {
        self.stage_chunk(digest, bytes, HASTY_ZSTD_LEVEL)
    }

    fn stage_chunk(&self, digest: Digest, bytes: &[u8], level: i32) -> Result<()> {
        self.stage(Area::Chunks, digest, |path| {
            zstd::bulk::compress(bytes, level)
                .and_then(|packed| fs::write(path, packed))
                .context("write", path)
        })
    }

    /// Adds a blob. Its chunks must be in this transaction or already in the store. Those that only
    /// the shared store has are fetched.
    pub fn add_blob(&self, blob: &Blob) -> Result<Digest> {
        let mut remote = Vec::new();
        for extent @ Extent { chunk, .. } in &blob.extents {
            match self.stage(Area::Chunks, *chunk, |_| Err(missing(Area::Chunks, chunk))) {
                Err(_) if self.store.shared.is_some() => remote.push(*extent),
                staged => staged?,
            }
        }
        self.store.prefetch(&remote);
        for extent in remote {
            self.add_hashed_chunk(extent.chunk, &self.store.read_chunk(&extent)?)?;
        }
        self.add_list(blob)
    }

    /// Adds a blob without seeing to its chunks.
    fn add_list(&self, blob: &Blob) -> Result<Digest> {
        if !blob.is_well_formed() {
            let rule = "a blob's extents must ascend, not overlap, and end within its size";
            return Err(Error::Invalid(rule.to_owned()));
        }
        let bytes = blob.encode();
        let digest = Digest::of(&bytes);
        self.stage(Area::Blobs, digest, |path| fs::write(path, &bytes).context("write", path))?;
        Ok(digest)
    }

    /// Cuts `bytes` into chunks, and adds them as one blob.
    pub fn add_bytes(&self, bytes: &[u8]) -> Result<Digest> {
        let mut blob = Blob::default();
        for chunk in bytes.chunks(CHUNK_SIZE) {
            blob.extents.extend(self.add_chunk(blob.size, chunk)?);
            blob.size += chunk.len() as u64;
        }
        self.add_blob(&blob)
    }

    /// Commits durably, and keeps `blobs` until `name` is unpinned or pinned anew.
    ///
    /// The blobs must be in this transaction or already in the store.
    pub fn pin(self, name: &str, blobs: &[Digest]) -> Result<()> {
        self.commit(&Pin { name: name.to_owned(), blobs: blobs.to_vec() })
    }

    /// A directory on the store's file system, for files that go with this transaction.
    pub fn scratch_dir(&self) -> &Path {
        self.staging.path()
    }

    /// Commits the finished file at `path` as the cached copy of a layer.
    pub(crate) fn add_layer_file(&self, digest: Digest, path: &Path) -> Result<()> {
        self.staged().insert((Area::Layers, digest));
        // This replaces any cached copy, so that importing again mends a damaged one.
        fs::rename(path, self.staged_path(Area::Layers, &digest)).context("move", path)
    }

    /// Commits to the shared store a blob whose chunks are in this transaction, or else in shared
    /// blobs that are retained. It stays there while it is retained itself.
    pub(crate) fn share_variant(self, blob: &Blob) -> Result<()> {
        let digest = self.add_list(blob)?;
        let Some(shared) = &self.store.shared else { return Err(missing(Area::Blobs, &digest)) };
        let chunk = |chunk: &Digest| self.stored_form(Area::Chunks, chunk);
        shared.upload(&[digest], &[(digest, blob.clone())], Cancel::never(), chunk, || Ok(()))
    }

    /// Puts `blobs` into the shared store, unless they are there, and then calls `publish`.
    pub(super) fn upload(
        &self,
        shared: &Shared,
        blobs: &[Digest],
        cancel: Cancel,
        publish: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut lists = Vec::new();
        for digest in blobs {
            // One that is made anew may be meant to mend the shared copy.
            if !shared.keeps(digest) || self.staged().contains(&(Area::Blobs, *digest)) {
                let Some(bytes) = self.stored_form(Area::Blobs, digest)? else { continue };
                let corrupt = || Error::Corrupt(self.store.path(Area::Blobs, digest));
                lists.push((*digest, Blob::decode(&bytes, digest).ok_or_else(corrupt)?));
            }
        }
        let chunk = |chunk: &Digest| {
            let packed = self.stored_form(Area::Chunks, chunk)?;
            packed.ok_or_else(|| missing(Area::Chunks, chunk)).map(Some)
        };
        shared.upload(blobs, &lists, cancel, chunk, publish)
    }

    /// The file of this transaction, or else of the store's directory.
    fn stored_form(&self, area: Area, digest: &Digest) -> Result<Option<Vec<u8>>> {
        let paths = [self.staged_path(area, digest), self.store.path(area, digest)];
        paths.iter().find_map(|path| fs::read(path).optional("read", path).transpose()).transpose()
    }

    /// Commits `blob`, which stays for as long as it is retained.
    pub(crate) fn commit_retained(self, blob: Digest) -> Result<()> {
        let (store, name) = (self.store.clone(), format!("retained/{blob}"));
        self.pin(&name, &[blob])?;
        store.delete_roots::<Pin>(&[name])?;
        let _no_collection = Lock::shared(store.root())?;
        if let Spared::These(blobs) = &mut *lock(&store.retained.spared) {
            blobs.push(blob);
        }
        Ok(())
    }

    pub(super) fn commit(self, root: &impl Root) -> Result<()> {
        let outcome = self.publish(root);
        let Self { store, staging, .. } = self;
        drop(staging);
        if !matches!(outcome, Ok(Published::New)) {
            // The outcome is settled, and the next collection takes whatever this one leaves.
            let _ = store.collect_garbage();
        }
        outcome.map(drop)
    }

    fn publish<R: Root>(&self, root: &R) -> Result<Published> {
        let staged = self.staged();
        let record = serde_json::to_vec(root).context("write", self.staging.path())?;
        let draft = self.staging.write_synced("root", &record)?;
        // Bytes before names: after a power cut, no file in the store may be half written.
        if !staged.is_empty() {
            self.staging.sync_file_system()?;
        }

        let _no_collection = Lock::shared(self.store.root())?;
        for blob in root.blobs() {
            let is_held = || self.store.is_remote(&blob) && self.store.is_retained(&blob);
            if !(staged.contains(&(Area::Blobs, blob)) || is_held() || self.store.has_blob(&blob)) {
                self.store.blob(&blob)?;
            }
        }
        for (area, digest) in staged.iter() {
            move_into_place(&self.staged_path(*area, digest), &self.store.path(*area, digest))?;
        }
        // Content before the root that needs it.
        if !staged.is_empty() {
            self.staging.sync_file_system()?;
        }
        let path = self.store.root_path::<R>(root.key());
        let published = if path.exists() { Published::Replacement } else { Published::New };
        move_into_place(&draft, &path)?;
        if root.blobs().iter().any(|blob| self.store.is_remote(blob)) {
            self.store.retained.remote_pins.fetch_add(1, Ordering::SeqCst);
        }
        sync(&self.store.dir(R::AREA)).map(|()| published)
    }

    /// Puts a file into the staging directory, once. If the store has it, a hard link saves
    /// calling `create`, and keeps the file even if the collector runs before the commit.
    fn stage(
        &self,
        area: Area,
        digest: Digest,
        create: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        if !self.staged().insert((area, digest)) {
            return Ok(());
        }
        let path = self.staged_path(area, &digest);
        fs::hard_link(self.store.path(area, &digest), &path).or_else(|_| create(&path)).inspect_err(
            |_| {
                let _ = fs::remove_file(&path);
                self.staged().remove(&(area, digest));
            },
        )
    }

    fn staged(&self) -> MutexGuard<'_, BTreeSet<(Area, Digest)>> {
        lock(&self.staged)
    }

    fn staged_path(&self, area: Area, digest: &Digest) -> PathBuf {
        self.staging.path().join(format!("{}-{digest}", area.name()))
    }
}

enum Published {
    New,
    Replacement,
}

fn move_into_place(from: &Path, to: &Path) -> Result<()> {
    if fs::rename(from, to).optional("create", to)?.is_some() {
        return Ok(());
    }
    let first_in_its_directory = to.parent().map_or(Ok(()), fs::create_dir_all);
    first_in_its_directory.and_then(|()| fs::rename(from, to)).context("create", to)
}
