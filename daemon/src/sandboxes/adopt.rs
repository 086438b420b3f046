//! Taking over from earlier daemons.

use std::sync::{Arc, Mutex};

use dsec_guest::{Factory, Handle, blocking};
use dsec_protocol::{Error, Progress, Result};
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::record::{SandboxRecord, SnapshotRecord, Whereabouts};
use super::sandbox::Life;
use super::{Running, Sandboxes};
use crate::Home;
use crate::admission::Gate;
use crate::images::Images;
use crate::records::Records;

impl Sandboxes {
    /// Takes over the sandboxes and snapshots that earlier daemons left, and removes all else.
    pub async fn adopt(
        home: Home,
        factory: Arc<Factory>,
        images: Images,
        gate: Arc<Gate>,
    ) -> Result<Arc<Self>> {
        blocking(move || {
            let snapshot_records = Records::<SnapshotRecord>::open(home.path().join("snapshots"))?;
            let snapshots =
                snapshot_records.load()?.into_iter().map(|it| (it.snapshot.id.clone(), it));
            let sandboxes = Arc::new(Self {
                records: Records::open(home.path().join("sandboxes"))?,
                snapshots: Mutex::new(snapshots.collect()),
                snapshot_records,
                home,
                factory,
                images,
                gate,
                all: Mutex::default(),
                litter: Notify::new(),
                vacated: Notify::new(),
                saving: Arc::new(Semaphore::new(
                    std::thread::available_parallelism().map_or(1, usize::from).max(2),
                )),
                closing: CancellationToken::new(),
                work: TaskTracker::new(),
            });
            sandboxes.adopt_recorded()?;
            Ok(sandboxes)
        })
        .await
    }

    fn adopt_recorded(self: &Arc<Self>) -> Result<()> {
        let (ephemeral, kept): (Vec<_>, Vec<_>) =
            self.records.load()?.into_iter().partition(|it| it.ephemeral);
        ephemeral.iter().for_each(|record| self.records.delete(record.id.as_str()));
        let guest = |record: &SandboxRecord| Some(record.state.guest()?.id.clone());
        self.factory.remove_all_but(&kept.iter().filter_map(guest).collect())?;
        for record in kept {
            let life = match &record.state {
                Whereabouts::Running(handle) | Whereabouts::Frozen(handle) => {
                    self.adopt_guest(&record, handle)
                }
                Whereabouts::Paused(_) => Life::Paused,
                Whereabouts::Failed(error) => Life::Over(error.clone()),
            };
            self.enlist(record, life, None);
        }
        Ok(())
    }

    fn adopt_guest(&self, record: &SandboxRecord, handle: &Handle) -> Life {
        match self.factory.adopt(handle, &record.id) {
            Ok(guest) => {
                // A daemon may have died in the middle of a checkpoint.
                if matches!(record.state, Whereabouts::Running(_)) {
                    guest.thaw_soon();
                }
                // Without its layers it runs on, and only its snapshots fail.
                let layers = self.images.layers.open(&record.makeup.layers).unwrap_or_default();
                Life::Running(Running::new(guest, &record.makeup, layers))
            }
            Err(error) => {
                let lost = Error::platform(format!("sandbox {} is lost: {error}", record.id));
                Life::Over(lost.with_progress(Progress::SandboxLost))
            }
        }
    }
}
