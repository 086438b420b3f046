//! A snapshot that is not in the store yet, as one plain file from which a later process can finish
//! the job. Writing it costs a copy in memory: it is not packed or flushed.
//!
//! After the magic come the manifest, the map, the state and each new chunk, every one behind its
//! length as 8 bytes, and then a length of zero.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use dsec_layerfs::{Blob, Digest};

use super::{Inner, Manifest, Snapshot};
use crate::capture::Stager;
use crate::error::Context;
use crate::page_map::PageMap;
use crate::{Error, Result, lock};

const MAGIC: &[u8; 8] = b"dsecspl1";

impl Snapshot {
    /// Writes to `file` all of it that the store may lack.
    pub fn spool(&self, file: &File) -> Result<()> {
        const ACTION: &str = "set a snapshot aside";
        let mut writer = BufWriter::new(file);
        writer.write_all(MAGIC).context(ACTION)?;
        let mut put = |bytes: &[u8]| {
            let length = (bytes.len() as u64).to_le_bytes();
            writer.write_all(&length).and_then(|()| writer.write_all(bytes)).context(ACTION)
        };
        [&self.0.manifest.encode()?[..], &self.map().encode(), self.state()]
            .into_iter()
            .try_for_each(&mut put)?;
        let staged = lock(&self.0.staged).clone();
        staged.values().try_for_each(|chunk| put(&chunk.read()?))?;
        put(&[])?;
        writer.flush().context(ACTION)
    }

    /// Reads back the snapshot `name`, ready to be persisted. For `spill`, see [`crate::Capture::take`].
    pub fn unspool(file: &File, name: &str, spill: &Path) -> Result<Self> {
        let (mut reader, torn) =
            (BufReader::new(file), || Error::damaged(name, "it was cut short"));
        let mut take = |length: u64| {
            let mut bytes = Vec::new();
            reader.by_ref().take(length).read_to_end(&mut bytes).context("read a snapshot")?;
            if bytes.len() as u64 == length { Ok(bytes) } else { Err(torn()) }
        };
        if take(8)? != MAGIC {
            return Err(torn());
        }
        let mut next = || {
            let length = take(8)?.try_into().map_err(|_| torn())?;
            take(u64::from_le_bytes(length))
        };
        let (manifest, map, state) = (Manifest::decode(&next()?, name)?, next()?, next()?);
        let is_whole = [&map, &state].map(|bytes| Blob::of_bytes(bytes).digest())
            == [manifest.map, manifest.state];
        let map =
            PageMap::decode(&map, manifest.layout.size()).filter(|_| is_whole).ok_or_else(torn)?;

        // A chunk that is damaged has another hash, and then the store refuses the snapshot.
        let (mut stager, mut staged) = (Stager::new(spill), HashMap::new());
        while let Some(chunk) = Some(next()?).filter(|chunk| !chunk.is_empty()) {
            staged.insert(Digest::of(&chunk), Arc::new(stager.stage(chunk)?));
        }
        Ok(Self(Arc::new(Inner {
            staged: Mutex::new(staged),
            ..Inner::new(manifest, map, state)?
        })))
    }
}
