//! Snapshots and forks.

use std::collections::BTreeSet;
use std::sync::Arc;

use dsec_guest::{Afterwards, Checkpoint, blocking, capabilities};
use dsec_protocol::{Error, ErrorCode, Result, SandboxId, api};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::Sandboxes;
use super::create::Seed;
use super::record::{Makeup, SnapshotRecord, now_ms};
use super::sandbox::{Life, Running, Sandbox};
use crate::lock;

/// As many as the largest job that DSec is built for.
const MAX_FORKS: u16 = 32_000;

impl Sandboxes {
    /// Saves a running or a paused sandbox. Once this returns, the snapshot survives a power cut.
    pub async fn snapshot(self: &Arc<Self>, id: &SandboxId) -> Result<api::Snapshot> {
        let (sandbox, _turn) = (self.get(id)?, self.turn_to_save().await?);
        let (Seed { makeup, .. }, checkpoint) = self.seed_from_sandbox(&sandbox, true).await?;
        // A paused sandbox gives the same checkpoint each time.
        let checkpoint = if checkpoint.is_stored() {
            self.factory.checkpoints().duplicate(&checkpoint)?
        } else {
            checkpoint
        };
        let snapshot = api::Snapshot {
            id: checkpoint.id().to_owned(),
            sandbox: id.clone(),
            kind: makeup.kind,
            holds: capabilities(makeup.kind).snapshot_holds,
            image: makeup.image.clone(),
            job: sandbox.status().record.job.clone(),
            size: checkpoint.size(),
            created_ms: now_ms(),
        };
        let sandboxes = self.clone();
        blocking(move || {
            sandboxes.factory.checkpoints().persist(&checkpoint)?;
            let record = SnapshotRecord { snapshot: snapshot.clone(), makeup };
            let records = &sandboxes.snapshot_records;
            records.save(&snapshot.id, &record)?;
            records.flush(&snapshot.id).inspect_err(|_| records.delete(&snapshot.id))?;
            lock(&sandboxes.snapshots).insert(snapshot.id.clone(), record);
            Ok(snapshot)
        })
        .await
    }

    /// Makes `count` sandboxes that go on from where this one is, or none.
    pub async fn fork(
        self: &Arc<Self>,
        id: &SandboxId,
        count: u16,
        files_only: bool,
        abandoned: &CancellationToken,
    ) -> Result<Vec<api::Sandbox>> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::invalid(format!(
                "cannot make {count} forks; ask for 1 to {MAX_FORKS}"
            )));
        }
        let (_busy, sandbox) = (self.work.token(), self.get(id)?);
        let turn = self.turn_to_save().await?;
        let (seed, checkpoint) = self.seed_from_sandbox(&sandbox, files_only).await?;
        // The forks run from memory meanwhile. The store is what lets a later daemon adopt them.
        let checkpoints = self.factory.checkpoints().clone();
        tokio::task::spawn_blocking(move || {
            if let Err(error) = checkpoints.persist(&checkpoint) {
                tracing::warn!(%error, "forks will not outlive this daemon");
            }
            drop(turn);
        });

        let (job, give_up) = (sandbox.status().record.job.clone(), abandoned.child_token());
        let mut forks = JoinSet::new();
        for _ in 0..count {
            let (sandboxes, seed, job, give_up) =
                (self.clone(), seed.clone(), job.clone(), give_up.clone());
            forks.spawn(async move { sandboxes.sprout(seed, job, &give_up, None).await });
        }
        let (mut children, mut failure) = (Vec::new(), None);
        while let Some(forked) = forks.join_next().await {
            match forked.map_err(Error::platform).flatten() {
                Ok(child) => children.push(child),
                Err(error) => failure = failure.or(Some(error)).inspect(|_| give_up.cancel()),
            }
        }
        if give_up.is_cancelled() {
            children.iter().for_each(|child| drop(self.remove(&child.id)));
            return Err(failure.unwrap_or_else(|| Error::platform("the client has gone")));
        }
        Ok(children)
    }

    /// Oldest first.
    pub fn list_snapshots(&self) -> Vec<api::Snapshot> {
        let mut listed: Vec<_> =
            lock(&self.snapshots).values().map(|it| it.snapshot.clone()).collect();
        listed.sort_by_key(|snapshot| snapshot.created_ms);
        listed
    }

    /// Forgets a snapshot. What was made from it goes on.
    pub fn remove_snapshot(&self, id: &str) -> Result<()> {
        let mut snapshots = lock(&self.snapshots);
        snapshots.remove(id).ok_or_else(|| unknown(id))?;
        self.snapshot_records.delete(id);
        self.litter.notify_one();
        Ok(())
    }

    /// Frees the checkpoints and layers that no snapshot or sandbox needs.
    pub async fn sweep(self: &Arc<Self>) {
        let sandboxes = self.clone();
        let swept = blocking(move || {
            sandboxes.factory.checkpoints().sweep(|| {
                let mut listed: BTreeSet<_> =
                    sandboxes.all().iter().filter_map(|it| it.recorded_checkpoint()).collect();
                listed.extend(lock(&sandboxes.snapshots).keys().cloned());
                listed
            })?;
            sandboxes.images.layers.release_unused()
        });
        if let Err(error) = swept.await {
            tracing::warn!(%error, "cannot free unused snapshots");
        }
    }

    pub(super) async fn seed_from_snapshot(&self, id: &str) -> Result<Seed> {
        let makeup = lock(&self.snapshots).get(id).ok_or_else(|| unknown(id))?.makeup.clone();
        Ok(self.seed_from_store(id.to_owned(), makeup).await?.0)
    }

    pub(super) async fn seed_from_store(
        &self,
        checkpoint: String,
        makeup: Makeup,
    ) -> Result<(Seed, Checkpoint)> {
        let (factory, images) = (self.factory.clone(), self.images.clone());
        blocking(move || {
            let checkpoint = factory.checkpoints().open(&checkpoint)?;
            let layers = images.layers.open(&makeup.layers)?;
            Ok((Seed::from_checkpoint(checkpoint.clone(), makeup, layers), checkpoint))
        })
        .await
    }

    /// The sandbox as it is now. A paused one stays paused.
    async fn seed_from_sandbox(
        &self,
        sandbox: &Sandbox,
        files_only: bool,
    ) -> Result<(Seed, Checkpoint)> {
        let _changing = sandbox.changing.lock().await;
        if !files_only {
            sandbox.refuse_to_lose_processes("its forks would start without them").await?;
        }
        let (life, makeup, afterwards) = {
            let status = sandbox.status();
            let afterwards =
                if status.is_frozen() { Afterwards::StayFrozen } else { Afterwards::GoOn };
            (status.life.clone(), status.record.makeup.clone(), afterwards)
        };
        match life {
            Life::Running(running) => {
                let checkpoint = self.checkpoint(&running, afterwards).await?;
                Ok((
                    Seed::from_checkpoint(checkpoint.clone(), makeup, running.layers.to_vec()),
                    checkpoint,
                ))
            }
            Life::Paused => {
                let paused_in = sandbox.recorded_checkpoint().unwrap_or_default();
                self.seed_from_store(paused_in, makeup).await
            }
            Life::Over(error) => Err(error),
        }
    }

    pub(super) async fn checkpoint(
        &self,
        running: &Running,
        afterwards: Afterwards,
    ) -> Result<Checkpoint> {
        let layers = running.makeup.layers.iter().map(|layer| layer.digest).collect();
        running.guest.checkpoint(layers, self.factory.checkpoints().clone(), afterwards).await
    }
}

fn unknown(id: &str) -> Error {
    Error::new(
        ErrorCode::NotFound,
        format!("there is no snapshot {id:?}; `dsec snapshot ls` lists them"),
    )
}
