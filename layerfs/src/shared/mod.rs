//! A store that many hosts share: a directory or an S3 bucket, with no locks and no server of ours.
//!
//! - `fetch`, `cache`, `prefetch`: reading chunks and blobs.
//! - `roots`: images and records, by name.
//! - `upload`, `holds`, `gc`: adding, keeping and removing content. `gc` says how the three agree.

mod cache;
mod fetch;
mod gc;
mod holds;
mod prefetch;
mod roots;
mod upload;

use std::path::Path;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{fmt, fs};

use dsec_remote::Bucket;
pub use roots::SharedRoot;
use serde::{Deserialize, Serialize};

use self::cache::Cache;
use crate::digest::{seal, unseal};
use crate::error::Context;
use crate::{Digest, Error, Result, lock};

const FORMAT_KEY: &str = "format";
const FORMAT: &str = "1";

/// In the local store: which shared one it stands in front of.
const MEMBERSHIP_FILE: &str = "shared.json";

/// A bound on any list of digests, far above that of the largest layer.
const MAX_LIST_BYTES: u64 = 1 << 30;
const MAX_NOTE_BYTES: u64 = 1 << 20;

/// For how long after a failure no note is asked for.
const NOTES_REST: Duration = Duration::from_secs(10);

/// How to use a shared store.
#[derive(Clone, Debug)]
pub struct Sharing {
    /// Its address. Without one, the store keeps the one that it had, and an empty one is none.
    pub url: Option<String>,
    /// The most that this host keeps of what it has fetched.
    pub cache_bytes: u64,
    /// For how long a request is tried again.
    pub patience: Duration,
}

#[derive(Serialize, Deserialize)]
struct Membership {
    url: String,
    /// Names this host's holds and claims.
    host: String,
    cache_bytes: u64,
    patience: Duration,
}

#[derive(Debug)]
pub struct Shared {
    bucket: Bucket,
    host: String,
    has_known_format: OnceLock<()>,
    last_failure: Mutex<Option<(Instant, String)>>,
    cache: Cache,
    fetches: fetch::Fetches,
    prefetches: prefetch::Queue,
    holds: holds::Holds,
}

impl Shared {
    /// Only the first use of a store needs it to answer, so that a daemon can start during an outage.
    pub fn join(root: &Path, sharing: &Sharing) -> Result<Option<Self>> {
        let (earlier, path) = (read_membership(root)?, root.join(MEMBERSHIP_FILE));
        let url = sharing.url.as_ref().or(earlier.as_ref().map(|it| &it.url));
        let Some(url) =
            url.map(|url| url.trim_end_matches('/').to_owned()).filter(|url| !url.is_empty())
        else {
            return fs::remove_file(&path).optional("remove", &path).map(|_| None);
        };
        let is_new = earlier.as_ref().is_none_or(|earlier| earlier.url != url);
        let host = earlier.map_or_else(random_name, |earlier| earlier.host);
        let Sharing { cache_bytes, patience, .. } = *sharing;
        let membership = Membership { url, host, cache_bytes, patience };
        let shared = Self::new(root, &membership)?;
        if is_new {
            shared.format()?;
        }
        let json = serde_json::to_vec(&membership).context("write", &path)?;
        if fs::read(&path).ok().as_ref() != Some(&json) {
            let draft = path.with_extension("new");
            (fs::write(&draft, json))
                .and_then(|()| fs::File::open(&draft)?.sync_all())
                .and_then(|()| fs::rename(&draft, &path))
                .context("write", &path)?;
        }
        Ok(Some(shared))
    }

    pub fn rejoin(root: &Path) -> Result<Option<Self>> {
        read_membership(root)?.map(|membership| Self::new(root, &membership)).transpose()
    }

    fn new(root: &Path, membership: &Membership) -> Result<Self> {
        let bucket = Bucket::open(&membership.url, membership.patience);
        Ok(Self {
            bucket: bucket.map_err(|error| Error::Invalid(error.to_string()))?,
            host: membership.host.clone(),
            has_known_format: OnceLock::new(),
            last_failure: Mutex::default(),
            cache: Cache::new(root.join("cache"), membership.cache_bytes),
            fetches: Default::default(),
            prefetches: Default::default(),
            holds: Default::default(),
        })
    }

    fn format(&self) -> Result<()> {
        self.bucket.create()?;
        if !self.bucket.has(FORMAT_KEY)? {
            self.bucket.put(FORMAT_KEY, format!("{FORMAT}\n").as_bytes())?;
        }
        self.check_format()
    }

    /// Comes before every write.
    fn check_format(&self) -> Result<()> {
        if self.has_known_format.get().is_some() {
            return Ok(());
        }
        match self.bucket.get(FORMAT_KEY, 64, |bytes| String::from_utf8(bytes).ok())? {
            Some(format) if format.trim() == FORMAT => {
                let _ = self.has_known_format.set(());
                Ok(())
            }
            Some(format) => Err(Error::Unreachable(format!(
                "the store {self} has format {:?}, and this dsec reads format {FORMAT}; \
                 upgrade dsec, or use another store",
                format.trim()
            ))),
            None => Err(Error::Unreachable(format!(
                "the store {self} has lost its file `{FORMAT_KEY}`; check that it is the right one"
            ))),
        }
    }

    /// A hint is not worth waiting for a store that has just failed.
    pub fn note(&self, blob: &Digest) -> Option<Vec<u8>> {
        let lately = Instant::now().checked_sub(NOTES_REST)?;
        let get = || Ok(self.bucket.get(&key("notes", blob), MAX_NOTE_BYTES, Some)?);
        unseal(&self.unless_failed_since(lately, get).ok()??).map(Vec::from)
    }

    /// Makes a `request`, or else gives the failure of one that was made this way after `since`.
    /// Callers who wait in line would otherwise each sit out the whole patience in turn.
    fn unless_failed_since<T>(
        &self,
        since: Instant,
        request: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if let Some((_, why)) = lock(&self.last_failure).clone().filter(|(at, _)| *at > since) {
            return Err(Error::Unreachable(why));
        }
        request().inspect_err(|error| {
            if let Error::Unreachable(why) = error {
                *lock(&self.last_failure) = Some((Instant::now(), why.clone()));
            }
        })
    }

    pub fn set_note(&self, blob: &Digest, note: &[u8]) -> Result<()> {
        self.check_format()?;
        Ok(self.bucket.put(&key("notes", blob), &seal(note))?)
    }

    /// A hold, a claim or a sweep: a sealed list of digests. One that has gone is empty.
    fn digests(&self, key: &str) -> Result<Vec<Digest>> {
        let decode = |sealed: Vec<u8>| {
            Some(unseal(&sealed)?.as_chunks().0.iter().copied().map(Digest::from_bytes).collect())
        };
        Ok(self.bucket.get(key, MAX_LIST_BYTES, decode)?.unwrap_or_default())
    }

    fn put_digests<'a>(&self, key: &str, list: impl IntoIterator<Item = &'a Digest>) -> Result<()> {
        self.check_format()?;
        let bytes: Vec<u8> = list.into_iter().flat_map(Digest::as_bytes).copied().collect();
        Ok(self.bucket.put(key, &seal(&bytes))?)
    }

    /// The digests that name the objects in `directory`.
    fn names_in(&self, directory: &str) -> Result<Vec<(Digest, dsec_remote::Object)>> {
        let named = |object: dsec_remote::Object| {
            Some((object.key.rsplit('/').next()?.parse().ok()?, object))
        };
        Ok(self.bucket.list(directory)?.into_iter().filter_map(named).collect())
    }
}

impl fmt::Display for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bucket.fmt(f)
    }
}

fn read_membership(root: &Path) -> Result<Option<Membership>> {
    let path = root.join(MEMBERSHIP_FILE);
    let json = fs::read(&path).optional("read", &path)?;
    json.map(|json| serde_json::from_slice(&json).context("read", &path)).transpose()
}

fn key(directory: &str, digest: &Digest) -> String {
    format!("{directory}/{digest}")
}

fn chunk_key(digest: &Digest) -> String {
    format!("chunks/{digest:.2}/{digest}")
}

fn random_name() -> String {
    let mut bits = [0; 16];
    if rustix::rand::getrandom(&mut bits, rustix::rand::GetRandomFlags::empty()).is_err() {
        fastrand::fill(&mut bits);
    }
    format!("{:032x}", u128::from_le_bytes(bits))
}
