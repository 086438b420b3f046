//! Pause, resume and rollback: a sandbox gives up its guest, and gets another under the same id.

use std::sync::Arc;

use dsec_guest::{Afterwards, blocking};
use dsec_protocol::{Error, Progress, Result, SandboxId};
use tokio_util::sync::CancellationToken;

use super::Sandboxes;
use super::create::Seed;
use super::record::{SandboxRecord, Whereabouts};
use super::sandbox::{Life, Running, Sandbox};

impl Sandboxes {
    /// Saves the sandbox durably and ends its guest. If that fails, it runs on.
    pub async fn pause(self: &Arc<Self>, id: &SandboxId) -> Result<()> {
        let (sandbox, _turn) = (self.get(id)?, self.turn_to_save().await?);
        let _changing = sandbox.changing.lock().await;
        let running = match sandbox.status().life.clone() {
            Life::Running(running) => running,
            Life::Paused => return Ok(()),
            Life::Over(error) => return Err(error),
        };
        // Whatever it did after the checkpoint would be undone by the resume.
        let checkpoint = self.checkpoint(&running, Afterwards::StayFrozen).await?;
        let (sandboxes, paused) = (self.clone(), sandbox.clone());
        let saved = blocking(move || {
            sandboxes.factory.checkpoints().persist(&checkpoint)?;
            sandboxes.replace_life(&paused, Life::Paused, "paused", |record| {
                record.state = Whereabouts::Paused(checkpoint.id().to_owned());
            })
        });
        if let Err(error) = saved.await {
            running.guest.thaw().await;
            return Err(error);
        }
        let (sandboxes, id) = (self.clone(), id.clone());
        let flushed = blocking(move || sandboxes.records.flush(id.as_str())).await;
        flushed.map_err(|error| error.with_progress(Progress::Unknown))
    }

    /// The sandbox's guest. A paused sandbox is resumed.
    pub async fn wake(self: &Arc<Self>, id: &SandboxId) -> Result<Running> {
        let sandbox = self.get(id)?;
        let _changing = sandbox.changing.lock().await;
        let makeup = {
            let status = sandbox.status();
            match &status.life {
                Life::Running(running) => return Ok(running.clone()),
                Life::Paused => status.record.makeup.clone(),
                Life::Over(error) => return Err(error.clone()),
            }
        };
        let _busy = self.work.token();
        let (seed, _) =
            self.seed_from_store(sandbox.recorded_checkpoint().unwrap_or_default(), makeup).await?;
        self.regrow(&sandbox, seed, "resumed").await
    }

    /// Puts the sandbox, whatever state it is in, back to `snapshot`. If that fails, it stays as it was.
    pub async fn roll_back(self: &Arc<Self>, id: &SandboxId, snapshot: &str) -> Result<()> {
        let (_busy, sandbox) = (self.work.token(), self.get(id)?);
        let mut seed = self.seed_from_snapshot(snapshot).await?;
        let _changing = sandbox.changing.lock().await;
        let own = sandbox.status().record.makeup.clone();
        if (own.kind, &own.image_digest) != (seed.makeup.kind, &seed.makeup.image_digest) {
            return Err(Error::invalid(format!(
                "snapshot {snapshot} is of another kind or image than sandbox {id}; use `dsec create --from`"
            )));
        }
        seed.makeup.defaults = own.defaults;
        self.regrow(&sandbox, seed, "rolled back").await.map(drop)
    }

    async fn regrow(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        seed: Seed,
        what: &str,
    ) -> Result<Running> {
        let job = sandbox.status().record.job.clone();
        let running = self
            .start(seed, job.as_deref(), Some(sandbox.id.clone()), &CancellationToken::new())
            .await?;
        let replaced = self.replace_life(sandbox, Life::Running(running.clone()), what, |record| {
            record.makeup = (*running.makeup).clone();
            record.state = Whereabouts::Running(running.guest.handle().clone());
        });
        if let Err(error) = replaced {
            running.guest.destroy(error.clone()).await;
            return Err(error);
        }
        Ok(running)
    }

    /// Records a new `life`, and only then ends the old one.
    fn replace_life(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        life: Life,
        what: &str,
        change: impl FnOnce(&mut SandboxRecord),
    ) -> Result<()> {
        let mut status = sandbox.status();
        // A removal takes it off the list before it takes this lock.
        self.get(&sandbox.id)?;
        let mut record = status.record.clone();
        change(&mut record);
        self.records.save(sandbox.id.as_str(), &record)?;

        self.watch(sandbox, &life);
        let cut_off =
            Error::platform(format!("sandbox {} was {what} while this call ran", sandbox.id));
        let old_record = std::mem::replace(&mut status.record, record);
        let old_life = std::mem::replace(&mut status.life, life);
        self.retire(old_life, &old_record.state, cut_off.with_progress(Progress::Unknown));
        Ok(())
    }
}
