//! From a request to a running sandbox.

use std::pin::pin;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use dsec_guest::Blueprint;
use dsec_protocol::api::{self, Kind, Spec, State};
use dsec_protocol::{ByteSize, Error, ErrorCode, Result};
use dsec_scheduler::Demand;
use tokio_util::sync::CancellationToken;

use super::defaults::Defaults;
use super::record::Record;
use super::{Sandbox, Sandboxes, stopping};

/// Disks are sparse, so this is not room for them to fill. It keeps a sandbox from starting where
/// its first writes would fail.
const LEAST_FREE_SPACE: ByteSize = ByteSize::mib(32);

const MAX_JOB_NAME: usize = 128;

impl Sandboxes {
    /// Makes a sandbox, unless the call is `abandoned` first: nobody would learn its id.
    pub async fn create(
        self: &Arc<Self>,
        kind: Kind,
        spec: Spec,
        abandoned: impl Future<Output = ()>,
        disconnected: CancellationToken,
    ) -> Result<api::Sandbox> {
        let _busy = self.work.token();
        let mut abandoned = pin!(abandoned);
        let gone = || Error::platform("the client has gone");
        let job = spec.job.as_deref().map_or(Ok(""), check_job)?;
        let footprint = self.factory.check(kind, spec.limits)?;
        let demand = Demand { limit: spec.limits.memory.0, footprint: footprint.0 };
        self.gate.check(demand)?;
        let (image, layers) = self.images.resolve(spec.image.as_deref()).await?;
        let defaults = Defaults::new(&image.config, &spec)?;
        // Before admission, or those who wait for one boot would take every place.
        self.factory.warm_up(kind, spec.limits).await?;

        let pass = tokio::select! {
            biased;
            () = self.closing.cancelled() => return Err(stopping()),
            () = &mut abandoned => return Err(gone()),
            pass = self.gate.admit(job, demand) => pass?,
        };
        self.check_free_space()?;
        let workdir = defaults.workdir.clone();
        let blueprint = Blueprint { kind, layers, limits: spec.limits, workdir };
        let guest = self.factory.create(blueprint).await?;
        drop(pass);

        let handle = guest.handle().clone();
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let sandbox = api::Sandbox {
            id: handle.id.clone(),
            kind,
            state: State::Running,
            failure: None,
            image: image.name.to_string(),
            image_digest: image.digest.to_string(),
            limits: spec.limits,
            job: spec.job,
            created_ms: now.as_millis().try_into().unwrap_or(u64::MAX),
            pid: handle.pid,
            memory_used: None,
        };
        let record = Record {
            sandbox: sandbox.clone(),
            guest: handle,
            defaults,
            image_size: ByteSize(image.size()),
            ephemeral: spec.ephemeral,
        };
        let recorded = tokio::select! {
            biased;
            () = abandoned => Err(gone()),
            recorded = async { self.records.save(&record) } => recorded,
        };
        if let Err(error) = recorded {
            guest.destroy().await;
            return Err(error);
        }
        self.enlist(Sandbox::new(record, Ok(guest)), spec.ephemeral.then_some(disconnected));
        Ok(sandbox)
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

fn check_job(name: &str) -> Result<&str> {
    if (1..=MAX_JOB_NAME).contains(&name.len()) && !name.contains(char::is_control) {
        return Ok(name);
    }
    Err(Error::invalid(format!("a job's name must be 1 to {MAX_JOB_NAME} bytes of printable text")))
}
