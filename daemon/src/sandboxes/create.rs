//! From a request to a running sandbox.

use std::sync::Arc;

use dsec_guest::{Blueprint, Checkpoint, OpenLayer};
use dsec_protocol::api::{self, Kind, Spec};
use dsec_protocol::{ByteSize, Error, ErrorCode, Result, SandboxId};
use dsec_scheduler::Demand;
use tokio_util::sync::CancellationToken;

use super::defaults::Defaults;
use super::record::{Makeup, SandboxRecord, Whereabouts, now_ms};
use super::sandbox::Life;
use super::{Running, Sandboxes, stopping};

/// Disks are sparse, so this is not room for them to fill. It keeps a sandbox from starting where
/// its first writes would fail.
const LEAST_FREE_SPACE: ByteSize = ByteSize::mib(32);

const MAX_JOB_NAME: usize = 128;

/// All that it takes to start a guest.
#[derive(Clone)]
pub(super) struct Seed {
    pub makeup: Makeup,
    pub layers: Vec<OpenLayer>,
    /// Without one, it starts afresh on its image.
    pub checkpoint: Option<Checkpoint>,
    /// A directory to make if it is missing.
    pub workdir: Option<String>,
}

impl Seed {
    pub fn from_checkpoint(checkpoint: Checkpoint, makeup: Makeup, layers: Vec<OpenLayer>) -> Self {
        Self { makeup, layers, checkpoint: Some(checkpoint), workdir: None }
    }
}

impl Sandboxes {
    /// Makes a sandbox, unless the call is `abandoned` first: nobody would learn its id.
    pub async fn create(
        self: &Arc<Self>,
        spec: Spec,
        default_kind: Kind,
        abandoned: &CancellationToken,
        disconnected: CancellationToken,
    ) -> Result<api::Sandbox> {
        let _busy = self.work.token();
        spec.job.as_deref().map(check_job).transpose()?;
        let mut seed = match &spec.from {
            Some(snapshot) => self.seed_from_snapshot(snapshot).await?,
            None => self.seed_from_image(spec.kind.unwrap_or(default_kind), &spec).await?,
        };
        let Makeup { kind, image, defaults, .. } = &mut seed.makeup;
        if spec.from.is_some()
            && (spec.image.is_some() || spec.kind.is_some_and(|asked| asked != *kind))
        {
            return Err(Error::invalid(format!(
                "the snapshot is of a {kind} on {image:?}; name no other kind or image"
            )));
        }
        defaults.update(&spec)?;
        seed.workdir = if spec.from.is_some() { spec.workdir } else { defaults.workdir.clone() };
        self.sprout(seed, spec.job, abandoned, spec.ephemeral.then_some(disconnected)).await
    }

    async fn seed_from_image(&self, kind: Kind, spec: &Spec) -> Result<Seed> {
        let limits = spec.limits;
        self.gate.check(self.demand(kind, limits)?)?;
        let (image, layers) = self.images.resolve(spec.image.as_deref()).await?;
        // Before admission, or those who wait for one boot would take every place.
        self.factory.warm_up(kind, limits).await?;
        let (name, image_digest) = (image.name.to_string(), image.digest.to_string());
        let defaults = Defaults::of(&image.config);
        let makeup =
            Makeup { kind, image: name, image_digest, layers: image.layers, limits, defaults };
        Ok(Seed { makeup, layers, checkpoint: None, workdir: None })
    }

    /// Makes and lists a new sandbox.
    pub(super) async fn sprout(
        self: &Arc<Self>,
        seed: Seed,
        job: Option<String>,
        abandoned: &CancellationToken,
        owner: Option<CancellationToken>,
    ) -> Result<api::Sandbox> {
        let running = self.start(seed, job.as_deref(), None, abandoned).await?;
        let handle = running.guest.handle().clone();
        let record = SandboxRecord {
            id: handle.id.clone(),
            job,
            created_ms: now_ms(),
            ephemeral: owner.is_some(),
            makeup: Makeup::clone(&running.makeup),
            state: Whereabouts::Running(handle),
        };
        let recorded = match abandoned.is_cancelled() {
            true => Err(gone()),
            false => self.records.save(record.id.as_str(), &record),
        };
        if let Err(error) = recorded {
            running.guest.destroy(error.clone()).await;
            return Err(error);
        }
        Ok(self.enlist(record, Life::Running(running), owner).describe())
    }

    /// Waits for admission and starts a guest, for the `sandbox` that exists or else for a new one.
    pub(super) async fn start(
        &self,
        Seed { makeup, layers, checkpoint, workdir }: Seed,
        job: Option<&str>,
        sandbox: Option<SandboxId>,
        abandoned: &CancellationToken,
    ) -> Result<Running> {
        let Makeup { kind, limits, .. } = makeup;
        let _pass = tokio::select! {
            biased;
            () = self.closing.cancelled() => return Err(stopping()),
            () = abandoned.cancelled() => return Err(gone()),
            pass = self.gate.admit(job.unwrap_or_default(), self.demand(kind, limits)?) => pass?,
        };
        self.check_free_space()?;
        let blueprint =
            Blueprint { kind, layers: layers.clone(), limits, workdir, checkpoint, sandbox };
        Ok(Running::new(self.factory.create(blueprint).await?, &makeup, layers))
    }

    fn demand(&self, kind: Kind, limits: api::Limits) -> Result<Demand> {
        Ok(Demand { limit: limits.memory.0, footprint: self.factory.check(kind, limits)?.0 })
    }

    fn check_free_space(&self) -> Result<()> {
        let free = self.home.free_space()?;
        if free >= LEAST_FREE_SPACE {
            return Ok(());
        }
        let home = self.home.path().display();
        Err(Error::new(
            ErrorCode::AtCapacity,
            format!(
                "the disk that holds {home} is full, with {free} left; free some space, \
                 for instance with `dsec rm` or `dsec image rm`"
            ),
        ))
    }
}

fn gone() -> Error {
    Error::platform("the client has gone")
}

fn check_job(name: &str) -> Result<()> {
    if (1..=MAX_JOB_NAME).contains(&name.len()) && !name.contains(char::is_control) {
        return Ok(());
    }
    Err(Error::invalid(format!("a job's name must be 1 to {MAX_JOB_NAME} bytes of printable text")))
}
