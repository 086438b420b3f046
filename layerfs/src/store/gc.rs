//! Mark and sweep.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use super::roots::{Pin, Root};
use super::{Area, Lock, Store, list};
use crate::error::Context;
use crate::{Digest, Error, Image, Result};

impl Store {
    /// Removes every chunk, blob, note and layer file that no image or pin needs.
    ///
    /// Open transactions lose nothing, since they hold their own links to what they use.
    pub fn collect_garbage(&self) -> Result<()> {
        let _no_commits = Lock::exclusive(self.root())?;
        let mut blobs = HashSet::new();
        blobs.extend(self.roots::<Image>()?.iter().flat_map(Root::blobs));
        blobs.extend(self.roots::<Pin>()?.iter().flat_map(Root::blobs));
        let mut chunks = HashSet::new();
        for digest in &blobs {
            match self.blob(digest) {
                Ok(blob) => chunks.extend(blob.extents.iter().map(|extent| extent.chunk)),
                // Without its list, nothing can reach a blob's chunks.
                Err(Error::NotFound(_) | Error::Corrupt(_)) => {}
                Err(error) => return Err(error),
            }
        }

        // Blobs go before chunks, so that a crash leaves no blob without its content.
        sweep(&self.dir(Area::Layers), &blobs)?;
        sweep(&self.dir(Area::Notes), &blobs)?;
        sweep(&self.dir(Area::Blobs), &blobs)?;
        list(&self.dir(Area::Chunks))?.iter().try_for_each(|shard| sweep(shard, &chunks))
    }
}

fn sweep(dir: &Path, live: &HashSet<Digest>) -> Result<()> {
    for path in list(dir)? {
        let digest = path.file_name().and_then(|name| name.to_str()?.parse().ok());
        if digest.is_some_and(|digest| !live.contains(&digest)) {
            fs::remove_file(&path).optional("remove", &path)?;
        }
    }
    Ok(())
}
