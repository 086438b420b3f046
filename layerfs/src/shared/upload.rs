//! Adding content, under a claim that keeps collectors away from it.

use std::collections::HashSet;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use super::fetch::DAMAGED;
use super::gc::{SWEEP_LIFE, SWEEPS, is_live};
use super::{Shared, chunk_key, key, random_name};
use crate::build::Cancel;
use crate::{Blob, Digest, Error, Result, parallel};

pub(super) const CLAIMS: &str = "claims";

/// After this, a claim is taken to be a crashed writer's. A writer gives up after half of it.
pub(super) const CLAIM_LIFE: Duration = Duration::from_secs(24 * 3600);

const RECHECK: Duration = Duration::from_millis(200);

/// An object that says what a writer or a collector is about to do, and goes when that is over.
pub(super) struct Notice<'a> {
    shared: &'a Shared,
    pub key: String,
    posted: Instant,
}

impl<'a> Notice<'a> {
    pub fn post<'d>(
        shared: &'a Shared,
        directory: &str,
        digests: impl IntoIterator<Item = &'d Digest>,
    ) -> Result<Self> {
        let (key, posted) = (format!("{directory}/{}", random_name()), Instant::now());
        shared.put_digests(&key, digests).map(|()| Self { shared, key, posted })
    }

    pub fn age(&self) -> Duration {
        self.posted.elapsed()
    }

    /// The time of its posting by the store's clock, which is the only one that hosts compare.
    pub fn store_time(&self) -> Result<SystemTime> {
        let directory = self.key.split('/').next().unwrap_or_default();
        let listed = self.shared.bucket.list(directory)?.into_iter().find(|it| it.key == self.key);
        listed.map(|object| object.modified).ok_or_else(|| {
            Error::Unreachable(format!(
                "the store {} does not list what was just written to it; use one that does",
                self.shared
            ))
        })
    }
}

impl Drop for Notice<'_> {
    fn drop(&mut self) {
        // One that stays behind expires.
        let _ = self.shared.bucket.delete(&self.key);
    }
}

impl Shared {
    /// Uploads `lists` and their chunks, holds `blobs`, and calls `publish`. The other `blobs` must be
    /// held already. So must the chunks for which `packed` has no stored form.
    pub fn upload(
        &self,
        blobs: &[Digest],
        lists: &[(Digest, Blob)],
        cancel: Cancel,
        packed: impl Fn(&Digest) -> Result<Option<Vec<u8>>> + Sync,
        publish: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut claimed = HashSet::new();
        let chunks = lists.iter().flat_map(|(_, list)| &list.extents).map(|extent| extent.chunk);
        let chunks: Vec<_> = chunks.filter(|chunk| claimed.insert(*chunk)).collect();
        claimed.extend(blobs);
        let claim = Notice::post(self, CLAIMS, &claimed)?;
        self.await_sweeps(&claim, &claimed, cancel)?;

        let damaged = self.damaged()?;
        parallel::map(&chunks, parallel::REQUESTS, |chunk| {
            cancel.check()?;
            let Some(packed) = packed(chunk)? else { return Ok(()) };
            let (name, is_damaged) = (chunk_key(chunk), damaged.contains(chunk));
            if is_damaged || !self.bucket.has(&name)? {
                self.bucket.put(&name, &packed)?;
            }
            Ok(if is_damaged { self.bucket.delete(&key(DAMAGED, chunk)) } else { Ok(()) }?)
        })?;
        parallel::map(lists, parallel::REQUESTS, |(digest, list)| {
            Ok(self.bucket.put(&key("blobs", digest), &list.encode())?)
        })?;
        if !self.hold(blobs, || Ok(claim.age() < CLAIM_LIFE / 2))? {
            let why = format!("an upload to {self} has taken over 12 hours; try again");
            return Err(Error::Unreachable(why));
        }
        publish()
    }

    /// Waits for the collectors that may have missed `claim`, and mean to remove any of it.
    fn await_sweeps(
        &self,
        claim: &Notice,
        claimed: &HashSet<Digest>,
        cancel: Cancel,
    ) -> Result<()> {
        for sweep in self.bucket.list(SWEEPS)? {
            if self.digests(&sweep.key)?.iter().any(|doomed| claimed.contains(doomed)) {
                let posted = claim.store_time()?;
                while is_live(&sweep, SWEEP_LIFE, posted + claim.age())
                    && self.bucket.has(&sweep.key)?
                {
                    cancel.check()?;
                    thread::sleep(RECHECK);
                }
            }
        }
        Ok(())
    }
}
