//! Pause, resume and rollback. A sandbox keeps its id through them, but not always its guest.

use std::sync::Arc;

use dsec_guest::{Afterwards, blocking, capabilities};
use dsec_protocol::api::PauseMethod;
use dsec_protocol::{Error, Progress, Result, SandboxId};
use tokio_util::sync::CancellationToken;

use super::Sandboxes;
use super::create::Seed;
use super::record::{SandboxRecord, Whereabouts};
use super::sandbox::{Life, Running, Sandbox};

impl Sandboxes {
    /// Stops the sandbox and frees its memory, as its kind allows. If that fails, it runs on.
    pub async fn pause(self: &Arc<Self>, id: &SandboxId) -> Result<()> {
        let (sandbox, _turn) = (self.get(id)?, self.turn_to_save().await?);
        let _changing = sandbox.changing.lock().await;
        let Some(running) = sandbox.status().active()? else { return Ok(()) };
        let paused = match capabilities(running.makeup.kind).pause {
            PauseMethod::Freeze => self.freeze(&sandbox, &running).await,
            _ => self.save(&sandbox, &running).await,
        };
        if paused.is_err() {
            running.guest.thaw().await;
        }
        paused
    }

    async fn freeze(&self, sandbox: &Sandbox, Running { guest, .. }: &Running) -> Result<()> {
        guest.freeze().await?;
        guest.reclaim().await?;
        self.record_state(sandbox, Whereabouts::Frozen(guest.handle().clone()))
    }

    async fn save(self: &Arc<Self>, sandbox: &Arc<Sandbox>, running: &Running) -> Result<()> {
        // Whatever it did after the checkpoint would be undone by the resume.
        let checkpoint = self.checkpoint(running, Afterwards::StayFrozen).await?;
        let (sandboxes, sandbox) = (self.clone(), sandbox.clone());
        blocking(move || {
            sandboxes.factory.checkpoints().persist(&checkpoint)?;
            sandboxes.replace_life(&sandbox, Life::Paused, "paused", |record| {
                record.state = Whereabouts::Paused(checkpoint.id().to_owned());
            })?;
            sandboxes.vacated.notify_one();
            let flushed = sandboxes.records.flush(sandbox.id.as_str());
            flushed.map_err(|error| error.with_progress(Progress::Unknown))
        })
        .await
    }

    /// Records a change that leaves the sandbox its guest.
    fn record_state(&self, sandbox: &Sandbox, state: Whereabouts) -> Result<()> {
        let mut status = sandbox.status();
        if let Life::Over(error) = &status.life {
            return Err(error.clone());
        }
        let record = SandboxRecord { state, ..status.record.clone() };
        self.records.save(sandbox.id.as_str(), &record).map(|()| status.record = record)
    }

    /// The sandbox's guest. A paused sandbox is resumed.
    pub async fn wake(self: &Arc<Self>, id: &SandboxId) -> Result<Running> {
        let sandbox = self.get(id)?;
        let _changing = sandbox.changing.lock().await;
        let (life, makeup) = {
            let status = sandbox.status();
            if let Some(running) = status.active()? {
                return Ok(running);
            }
            (status.life.clone(), status.record.makeup.clone())
        };
        if let Life::Running(frozen) = life {
            self.record_state(&sandbox, Whereabouts::Running(frozen.guest.handle().clone()))?;
            frozen.guest.thaw().await;
            return Ok(frozen);
        }
        let _busy = self.work.token();
        let (seed, _) =
            self.seed_from_store(sandbox.recorded_checkpoint().unwrap_or_default(), makeup).await?;
        self.regrow(&sandbox, seed, "resumed").await
    }

    /// Puts the sandbox, whatever state it is in, back to `snapshot`. If that fails, it stays as it was.
    pub async fn roll_back(
        self: &Arc<Self>,
        id: &SandboxId,
        snapshot: &str,
        files_only: bool,
    ) -> Result<()> {
        let (_busy, sandbox) = (self.work.token(), self.get(id)?);
        let mut seed = self.seed_from_snapshot(snapshot).await?;
        let _changing = sandbox.changing.lock().await;
        let own = sandbox.status().record.makeup.clone();
        if (own.kind, &own.image_digest) != (seed.makeup.kind, &seed.makeup.image_digest) {
            return Err(Error::invalid(format!(
                "snapshot {snapshot} is of another kind or image than sandbox {id}; use `dsec create --from`"
            )));
        }
        if !files_only {
            sandbox.refuse_to_lose_processes("a rollback would end them").await?;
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
