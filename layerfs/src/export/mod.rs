//! Images as other tools take them: in a registry, or as an OCI layout.

mod documents;
mod tar;

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use dsec_remote::{Reference, Repository};
use flate2::Compression;
use flate2::write::GzEncoder;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use sha2::{Digest, Sha256};

use self::documents::{Descriptor, MANIFEST_TYPE};
use crate::build::Cancel;
use crate::error::Context;
use crate::view::View;
use crate::{CHUNK_SIZE, Error, Layer, OpenImage, Progress, Result, Store, parallel};

/// Quicker than the default, for a few percent more bytes.
const GZIP_LEVEL: Compression = Compression::new(3);

/// An image on its way out. Its calls return the digest of the manifest.
pub struct Export<'a> {
    /// The store.
    pub store: &'a Store,
    /// The image.
    pub image: &'a OpenImage,
    /// Setting it makes the call return soon.
    pub cancel: &'a AtomicBool,
    /// Counts the layers' uncompressed bytes.
    pub progress: Progress<'a>,
}

impl Export<'_> {
    /// Sends what `repository` lacks of the image, and gives it the tag of `reference`.
    pub fn push(&self, repository: &Repository, reference: &Reference) -> Result<String> {
        let push = || {
            let scratch = self.store.writer()?;
            let (_, manifest) = self.pack(scratch.scratch_dir(), |blob, path| {
                if !repository.has_blob(&blob.digest).map_err(Error::of_registry)? {
                    let file = File::open(path).context("open", path)?;
                    repository
                        .put_blob(&blob.digest, &file, &|_| {})
                        .map_err(Error::of_registry)?;
                }
                fs::remove_file(path).context("remove", path)
            })?;
            (repository.put_manifest(reference.version(), MANIFEST_TYPE, &manifest))
                .map_err(Error::of_registry)?;
            Ok(Descriptor::of(&manifest).digest)
        };
        push().map_err(|error: Error| error.during(format_args!("push {reference}")))
    }

    /// Writes an OCI layout at `destination`, which must not exist: a tar if that ends in `.tar`.
    /// It belongs to the owner of the directory that it is in, and appears whole or not at all.
    pub fn write(&self, destination: &Path) -> Result<String> {
        let refuse = |why: &str| Error::Invalid(format!("cannot write {destination:?}: {why}"));
        let parent = destination.parent().filter(|parent| parent.is_dir());
        let parent = parent.ok_or_else(|| refuse("its directory does not exist; make it"))?;
        if destination.symlink_metadata().is_ok() {
            return Err(refuse("it exists; remove it, or choose another path"));
        }
        let scratch = tempfile::tempdir_in(parent).context("write in", parent)?;
        let layout = scratch.path().join("layout");
        let blobs = layout.join("blobs/sha256");
        fs::create_dir_all(&blobs).context("create", &blobs)?;
        let file = |blob: &Descriptor| blobs.join(blob.hex());
        let (described, manifest) = self.pack(scratch.path(), |blob, path| {
            fs::rename(path, file(blob)).context("move", path)
        })?;
        for (path, bytes) in [
            (file(&described), manifest),
            (layout.join("index.json"), documents::index(&described, &self.image.name)),
            (layout.join("oci-layout"), documents::LAYOUT.into()),
        ] {
            fs::write(&path, bytes).context("write", &path)?;
        }
        let finish = || {
            let owner = parent.metadata()?;
            let mut whole = layout.clone();
            hand_over(&layout, &owner)?;
            if destination.extension().is_some_and(|extension| extension == "tar") {
                whole.set_extension("tar");
                let mut archive = ::tar::Builder::new(File::create(&whole)?);
                archive.append_dir_all("", &layout)?;
                archive.finish()?;
                hand_over(&whole, &owner)?;
            }
            match renameat_with(CWD, &whole, CWD, destination, RenameFlags::NOREPLACE) {
                // NFS does not know the flag.
                Err(rustix::io::Errno::INVAL) => fs::rename(&whole, destination),
                renamed => Ok(renamed?),
            }
        };
        finish().context("write", destination).map(|()| described.digest)
    }

    /// Makes each blob as a file in `scratch`, for `deliver` to take away. Returns the manifest.
    fn pack(
        &self,
        scratch: &Path,
        deliver: impl Fn(&Descriptor, &Path) -> Result<()> + Sync,
    ) -> Result<(Descriptor, Vec<u8>)> {
        let (done, total) = (AtomicU64::new(0), self.image.size());
        let advance = |bytes| {
            (self.progress)(done.fetch_add(bytes, Ordering::Relaxed) + bytes, total);
            Cancel(self.cancel).check()
        };
        let layers = parallel::map(&self.image.layers, parallel::cores(), |layer| {
            let path = scratch.join(layer.digest.to_string());
            let packed = self.pack_layer(layer, &path, advance)?;
            deliver(&packed.0, &path).map(|()| packed)
        })?;
        (self.progress)(total, total);
        let (layers, diff_ids): (Vec<_>, Vec<_>) = layers.into_iter().unzip();
        let (config, path) = (documents::config(self.image, &diff_ids), scratch.join("config"));
        fs::write(&path, &config).context("write", &path)?;
        deliver(&Descriptor::of(&config), &path)?;
        let manifest = documents::manifest(&Descriptor::of(&config), &layers);
        Ok((Descriptor::of(&manifest), manifest))
    }

    /// Also returns the digest of the uncompressed tar.
    fn pack_layer(
        &self,
        layer: &Layer,
        path: &Path,
        advance: impl Fn(u64) -> Result<()>,
    ) -> Result<(Descriptor, String)> {
        let file = Hashed::new(File::create(path).context("create", path)?);
        let mut plain =
            BufWriter::with_capacity(CHUNK_SIZE, Hashed::new(GzEncoder::new(file, GZIP_LEVEL)));
        tar::write(&View::of(self.store, &[*layer])?, &mut plain, advance)?;
        let (gzip, uncompressed) = plain.into_inner().context("write", path)?.finish();
        Ok((gzip.finish().context("write", path)?.finish().1, uncompressed.digest))
    }
}

/// The daemon's own files are for root alone.
fn hand_over(root: &Path, owner: &fs::Metadata) -> io::Result<()> {
    let mut pending: Vec<PathBuf> = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            fs::read_dir(&path)?.try_for_each(|entry| entry.map(|it| pending.push(it.path())))?;
        }
        let mode = if path.is_dir() { 0o755 } else { 0o644 };
        fs::set_permissions(&path, fs::Permissions::from_mode(mode))?;
        // A share that squashes root has already chosen an owner.
        let _ = std::os::unix::fs::lchown(&path, Some(owner.uid()), Some(owner.gid()));
    }
    Ok(())
}

struct Hashed<W> {
    inner: W,
    hash: Sha256,
    size: u64,
}

impl<W> Hashed<W> {
    fn new(inner: W) -> Self {
        Self { inner, hash: Sha256::new(), size: 0 }
    }

    fn finish(self) -> (W, Descriptor) {
        (self.inner, Descriptor::new(self.hash, self.size))
    }
}

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.inner.write(bytes)?;
        self.hash.update(&bytes[..len]);
        self.size += len as u64;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
