//! Snapshots.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dsec_guest::{Afterwards, Checkpoint, blocking, capabilities};
use dsec_protocol::api::{self, Key};
use dsec_protocol::{Error, ErrorCode, Result};
use tokio::sync::RwLockWriteGuard;

use super::Sandboxes;
use super::create::Seed;
use super::record::{Makeup, SnapshotRecord};
use super::sandbox::{Life, Running, Sandbox};
use crate::journal::Owner;
use crate::lock;
use crate::records::now_ms;

const MAX_NAME: usize = 128;

impl Sandboxes {
    /// Saves a running or a paused sandbox. Once this returns, the snapshot survives a power cut.
    pub async fn snapshot(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        name: Option<String>,
        key: Option<&Key>,
    ) -> Result<api::Snapshot> {
        let key = key.map(|key| sandbox.qualify(key));
        // A daemon may have died after it had taken this one, and before it could say so.
        if let Some(taken) =
            lock(&self.snapshots).values().find(|it| key.is_some() && it.key == key)
        {
            return Ok(taken.snapshot.clone());
        }
        check_name(&lock(&self.snapshots), name.as_deref())?;
        let (_turn, changing) = self.turn_to_save(sandbox).await?;
        let (Seed { makeup, history, .. }, checkpoint) =
            self.seed_from_sandbox(sandbox, changing, true).await?;
        // A paused sandbox gives the same checkpoint each time.
        let checkpoint = if checkpoint.is_stored() {
            self.factory.checkpoints().duplicate(&checkpoint)?
        } else {
            checkpoint
        };
        let snapshot = api::Snapshot {
            id: checkpoint.id().to_owned(),
            name,
            sandbox: sandbox.id.clone(),
            kind: makeup.kind,
            holds: capabilities(makeup.kind).snapshot_holds,
            image: makeup.image.clone(),
            job: sandbox.status().record.terms.job.clone(),
            size: checkpoint.size(),
            created_ms: now_ms(),
        };
        let sandboxes = self.clone();
        blocking(move || {
            let (id, records) = (snapshot.id.as_str(), &sandboxes.snapshot_records);
            let save = || {
                sandboxes.factory.checkpoints().persist(&checkpoint)?;
                history.iter().try_for_each(|history| sandboxes.shelf.save(id, history))?;
                let record = SnapshotRecord { snapshot: snapshot.clone(), makeup, key };
                records.save(id, &record)?;
                let listed = records.flush(id).and_then(|()| {
                    let mut snapshots = lock(&sandboxes.snapshots);
                    check_name(&snapshots, snapshot.name.as_deref())?;
                    Ok(snapshots.insert(id.to_owned(), record))
                });
                listed.inspect_err(|_| records.delete(id))
            };
            save().inspect_err(|_| sandboxes.shelf.remove(Owner::Snapshot(id)))?;
            Ok(snapshot)
        })
        .await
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
        let id = resolve(&snapshots, id)?.snapshot.id.clone();
        snapshots.remove(&id);
        self.snapshot_records.delete(&id);
        self.shelf.remove(Owner::Snapshot(&id));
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
        let SnapshotRecord { snapshot, makeup, .. } = resolve(&lock(&self.snapshots), id)?.clone();
        let history = Some(self.shelf.history_of(&snapshot.id)?);
        Ok(Seed { history, ..self.seed_from_store(snapshot.id, makeup).await?.0 })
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
    pub(super) async fn seed_from_sandbox(
        &self,
        sandbox: &Sandbox,
        _changing: RwLockWriteGuard<'_, ()>,
        files_only: bool,
    ) -> Result<(Seed, Checkpoint)> {
        if !files_only {
            sandbox.refuse_to_lose_processes("its forks would start without them").await?;
        }
        let (life, makeup, afterwards) = {
            let status = sandbox.status();
            let afterwards =
                if status.is_frozen() { Afterwards::StayFrozen } else { Afterwards::GoOn };
            (status.life.clone(), status.record.makeup.clone(), afterwards)
        };
        let (seed, checkpoint) = match life {
            Life::Running(running) if running.layers.is_empty() => Err(Error::platform(format!(
                "the image of sandbox {} is missing from the store; import it again, and restart the daemon",
                sandbox.id
            ))),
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
        }?;
        Ok((Seed { history: Some(sandbox.journal().mark()), ..seed }, checkpoint))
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

/// The snapshot with this id or name.
fn resolve<'a>(
    snapshots: &'a BTreeMap<String, SnapshotRecord>,
    wanted: &str,
) -> Result<&'a SnapshotRecord> {
    let named = || snapshots.values().find(|it| it.snapshot.name.as_deref() == Some(wanted));
    snapshots.get(wanted).or_else(named).ok_or_else(|| {
        Error::new(
            ErrorCode::NotFound,
            format!("there is no snapshot {wanted:?}; `dsec snapshot ls` lists them"),
        )
    })
}

fn check_name(snapshots: &BTreeMap<String, SnapshotRecord>, name: Option<&str>) -> Result<()> {
    let Some(name) = name else { return Ok(()) };
    api::check_label("a snapshot's name", name, MAX_NAME)?;
    if resolve(snapshots, name).is_ok() {
        return Err(Error::invalid(format!(
            "there is a snapshot {name:?} already; remove it, or choose another name"
        )));
    }
    Ok(())
}
