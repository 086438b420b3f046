//! Makes guests of every kind that this host can run, and adopts those of an earlier daemon.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::mem::ManuallyDrop;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dsec_agent::api::{MachineStart, Request, Start};
use dsec_agent::context::Context;
use dsec_layerfs::disk::DISK_SIZES;
use dsec_layerfs::{Digest, Layer, Store};
use dsec_protocol::api::{Kind, Limits};
use dsec_protocol::{ByteSize, Error, ErrorCode, Progress, Result, SandboxId};
use tokio::sync::RwLock;

use crate::backend::{Backend, Body};
use crate::cell::{AGENT_SOCKET, Cell, Cells};
use crate::cgroup;
use crate::checkpoint::{Checkpoint, Checkpoints};
use crate::container::Containers;
use crate::guest::Parts;
use crate::microvm::{self, MicroVms};
use crate::single_flight::SingleFlight;
use crate::spares::Spares;
use crate::{Guest, Handle, IntoCallError, blocking, lock};

/// The kernel's own ceiling, less room for the agent.
const MAX_PROCESSES: u32 = 4_000_000;

/// The operator's choices.
#[derive(Debug, Clone)]
pub struct Settings {
    /// The state directory.
    pub home: PathBuf,
    /// The kernel for microVMs. The default is the host's own.
    pub kernel: Option<PathBuf>,
    /// How much of a microVM's layers can be mapped straight from the host's cache.
    pub layer_window: ByteSize,
    /// How many guests to keep prepared for each shape that was asked for lately.
    pub spares: usize,
}

/// A layer that stays readable whatever becomes of its image.
#[derive(Debug, Clone)]
pub struct OpenLayer {
    /// Its name in the store.
    pub digest: Digest,
    /// Its content.
    pub file: Arc<File>,
}

/// The guest to make.
pub struct Blueprint {
    /// Its kind.
    pub kind: Kind,
    /// Its image's layers, bottom first.
    pub layers: Vec<OpenLayer>,
    /// What it may use.
    pub limits: Limits,
    /// A directory to make if the image lacks it.
    pub workdir: Option<String>,
    /// What it goes on from. Without one, it starts afresh.
    pub checkpoint: Option<Checkpoint>,
    /// The sandbox that it will serve, if that has had a guest before.
    pub sandbox: Option<SandboxId>,
}

/// A prepared guest, and a connection that its agent will find waiting.
struct Spare(Parts, UnixStream);

/// The maker of all guests of one state directory.
pub struct Factory {
    home: PathBuf,
    cells: Cells,
    checkpoints: Arc<Checkpoints>,
    backends: BTreeMap<Kind, Result<Box<dyn Backend>>>,
    spares: Mutex<Spares<(Kind, Limits), Spare>>,
    warming: SingleFlight<(Kind, Limits), Result<()>>,
    /// Held for reading while a spare is being made.
    refilling: RwLock<()>,
}

impl Factory {
    /// Sets the host up. A kind that it cannot run is no error until it is asked for. This blocks.
    pub fn open(settings: &Settings, store: &Store) -> Result<Arc<Self>> {
        let directory = settings.home.join("guests");
        fs::create_dir_all(&directory).cannot("make the guests' directory").or_fail()?;
        let cells = Cells { directory, cgroup: cgroup::open_root(&settings.home).or_fail()? };
        let checkpoints = Arc::new(Checkpoints::new(store.clone()));
        let backends = BTreeMap::from([
            (Kind::Container, Containers::open().map(|it| Box::new(it) as Box<dyn Backend>)),
            (
                Kind::MicroVm,
                MicroVms::open(settings, store, &cells, checkpoints.clone())
                    .map(|it| Box::new(it) as _),
            ),
        ]);
        Ok(Arc::new(Self {
            home: settings.home.clone(),
            cells,
            checkpoints,
            backends,
            spares: Mutex::new(Spares::new(settings.spares)),
            warming: SingleFlight::new(),
            refilling: RwLock::new(()),
        }))
    }

    /// The checkpoints of its guests.
    pub fn checkpoints(&self) -> &Arc<Checkpoints> {
        &self.checkpoints
    }

    /// The kinds that this host cannot run, each with the cause and the cure.
    pub fn unavailable(&self) -> BTreeMap<Kind, String> {
        let why = |backend: &Result<Box<dyn Backend>>| match backend {
            Ok(backend) => backend.can_create().err(),
            Err(error) => Some(error.clone()),
        };
        self.backends.iter().filter_map(|(kind, it)| Some((*kind, why(it)?.message))).collect()
    }

    /// Checks that a guest like this can be made, and returns the memory that it takes at first.
    pub fn check(&self, kind: Kind, limits: Limits) -> Result<ByteSize> {
        let backend = self.backend(kind)?;
        backend.can_create().map_err(|error| unsupported(kind, &error.message))?;
        let (least_memory, most_cpus) = backend.bounds();
        let Limits { memory, cpus, disk, processes, .. } = limits;
        let (least_disk, most_disk) = (ByteSize(*DISK_SIZES.start()), ByteSize(*DISK_SIZES.end()));
        let (asked, allowed) = if memory < least_memory {
            (format!("{memory} of memory"), format!("{least_memory} or more"))
        } else if !(1..=most_cpus).contains(&cpus) {
            (format!("{cpus} CPUs on this host"), format!("1 to {most_cpus}"))
        } else if !DISK_SIZES.contains(&disk.0) {
            (format!("a disk of {disk}"), format!("{least_disk} to {most_disk}"))
        } else if !(1..=MAX_PROCESSES).contains(&processes) {
            (format!("{processes} processes"), format!("1 to {MAX_PROCESSES}"))
        } else {
            return Ok(backend.footprint());
        };
        Err(Error::invalid(format!("a {kind} cannot have {asked}; ask for {allowed}")))
    }

    /// Does the slow work that such guests share, such as booting their template, unless it is done.
    /// Those who wait for it hold no thread. It must not be cancelled.
    pub async fn warm_up(self: &Arc<Self>, kind: Kind, limits: Limits) -> Result<()> {
        let backend = self.backend(kind)?;
        let (factory, shape) = (self.clone(), backend.shape(limits));
        if backend.is_warm(shape) {
            return Ok(());
        }
        self.warming
            .run((kind, shape), blocking(move || factory.backend(kind)?.warm_up(shape)))
            .await
    }

    /// Makes a guest that [`Self::check`] has passed. It must not be cancelled.
    pub async fn create(self: &Arc<Self>, blueprint: Blueprint) -> Result<Guest> {
        let began = Instant::now();
        let Blueprint { kind, layers, limits, workdir, checkpoint, sandbox } = blueprint;
        let afresh = checkpoint.is_none();
        let shape = self.backend(kind)?.shape(limits);
        let factory = self.clone();
        let (Spare(parts, agent), machine) = blocking(move || {
            let mut spare = match &checkpoint {
                Some(checkpoint) => factory
                    .occupy_cell(|cell| factory.backend(kind)?.restore(cell, limits, checkpoint))?,
                None => factory.take_or_prepare(kind, shape)?,
            };
            let Parts { cell, body } = &mut spare.0;
            let machine = body.start(cell, layers, limits)?;
            Ok((spare, machine))
        })
        .await?;

        let sandbox = sandbox.unwrap_or_else(|| parts.cell.id.clone());
        let hostname = sandbox.to_string();
        let request = match machine {
            Some(MachineStart { freshness, .. }) if !afresh => {
                Request::Awaken { hostname, workdir, freshness }
            }
            machine => Request::Start(Start { hostname, workdir, machine }),
        };
        let guest = Guest::new(kind, sandbox, parts, agent)?;
        if let Err(error) = guest.tell(&request).await {
            guest.destroy(error.clone()).await;
            return Err(error.with_progress(Progress::NotStarted));
        }
        if afresh {
            tokio::spawn(self.clone().refill(kind, shape, began.elapsed()));
        }
        Ok(guest)
    }

    fn take_or_prepare(&self, kind: Kind, shape: Limits) -> Result<Spare> {
        let (spare, evicted) = lock(&self.spares).take((kind, shape), Instant::now());
        drop(evicted);
        let alive = |spare: &Spare| spare.0.cell.process().is_ok_and(|it| !it.has_exited());
        spare.filter(alive).map_or_else(|| self.prepare(kind, shape), Ok)
    }

    fn prepare(&self, kind: Kind, shape: Limits) -> Result<Spare> {
        self.occupy_cell(|cell| self.backend(kind)?.prepare(cell, shape))
    }

    fn occupy_cell(&self, with: impl FnOnce(&mut Cell) -> Result<Box<dyn Body>>) -> Result<Spare> {
        let mut cell = self.cells.create().or_fail()?;
        let body = with(&mut cell)?;
        let agent = cell.connect(AGENT_SOCKET).or_fail()?;
        Ok(Spare(Parts { cell, body }, agent))
    }

    /// Replaces the spare that a create used, or would have used.
    async fn refill(self: Arc<Self>, kind: Kind, shape: Limits, create_took: Duration) {
        // The new guest's first command goes first. The create shows how fast this host is.
        let pause = (2 * create_took).clamp(Duration::from_millis(10), Duration::from_secs(2));
        tokio::time::sleep(pause).await;
        let _refilling = self.refilling.read().await;
        let factory = self.clone();
        let filled = blocking(move || {
            while lock(&factory.spares).claim_refill(&(kind, shape)) {
                let spare = factory.prepare(kind, shape);
                let failure = spare.as_ref().err().cloned();
                let unwanted = lock(&factory.spares).put(&(kind, shape), spare.ok());
                drop(unwanted);
                failure.map_or(Ok(()), Err)?;
            }
            Ok(())
        });
        if let Err(error) = filled.await {
            tracing::warn!(%kind, %error, "cannot prepare a spare");
        }
    }

    /// Takes over a guest that an earlier daemon started. This blocks.
    ///
    /// One that lives but cannot be served is left running: the next daemon may do better.
    pub fn adopt(&self, handle: &Handle, sandbox: &SandboxId) -> Result<Guest> {
        let cell = self.cells.claim(handle.id.clone());
        if !cell.holds(handle.pid) {
            return Err(Error::platform("it ended while no daemon was running"));
        }
        let mut cell = ManuallyDrop::new(cell);
        cell.find_process(handle.pid).or_fail()?;
        let agent = cell.connect(AGENT_SOCKET).or_fail()?;
        let body = self.backend(handle.kind)?.adopt(&cell, handle.origin.as_deref())?;
        let parts = Parts { cell: ManuallyDrop::into_inner(cell), body };
        Guest::new(handle.kind, sandbox.clone(), parts, agent).inspect(Guest::thaw_soon)
    }

    /// Removes whatever is left of the guest `id`, which has no [`Guest`]. This blocks.
    pub fn discard(&self, id: SandboxId) {
        drop(self.cells.claim(id));
    }

    /// Removes what earlier daemons left: spares, and guests that were half made. This blocks.
    pub fn remove_all_but(&self, adopted: &BTreeSet<SandboxId>) -> Result<()> {
        for entry in fs::read_dir(&self.cells.directory).cannot("list the guests").or_fail()? {
            let id = entry.or_fail()?.file_name().to_string_lossy().parse::<SandboxId>();
            if let Some(id) = id.ok().filter(|id| !adopted.contains(id)) {
                self.discard(id);
            }
        }
        Ok(())
    }

    /// The memory that all guests use. Up to `exact_above` it may include cached files, which
    /// spares the kernel a visit to every guest.
    pub fn memory_used(&self, exact_above: u64) -> Result<u64> {
        let shared: u64 = self.available().map(|backend| backend.shared_memory()).sum();
        match self.cells.cgroup.memory_charged().or_fail()? + shared {
            charged if charged <= exact_above => Ok(charged),
            _ => Ok(self.cells.cgroup.memory_held().or_fail()? + shared),
        }
    }

    /// The memory that this daemon may hand out: the host's, or its own cgroup's limit if lower.
    pub fn memory_ceiling(&self) -> u64 {
        let host = rustix::system::sysinfo();
        self.cells.cgroup.memory_ceiling().min(host.totalram * u64::from(host.mem_unit))
    }

    /// How many kernels have been booted to make templates.
    pub fn boots(&self) -> u64 {
        self.available().map(|backend| backend.boots()).sum()
    }

    /// Lets go of the layers of an image that was removed, so that their disk space is freed.
    pub fn forget_layers(&self, layers: &[Layer]) {
        let digests: Vec<_> = layers.iter().map(|layer| layer.digest).collect();
        self.available().for_each(|backend| backend.forget_layers(&digests));
    }

    /// Frees spares and templates that have not been used lately. This blocks.
    pub fn tidy(&self) {
        let expired = lock(&self.spares).expire(Instant::now());
        drop(expired);
        self.available().for_each(|backend| backend.tidy());
    }

    /// Removes the spares, and, unless guests are left running, every mount and cgroup.
    pub async fn close(self: &Arc<Self>) -> Result<()> {
        let _no_refills = self.refilling.write().await;
        let factory = self.clone();
        blocking(move || {
            let spares = lock(&factory.spares).close();
            drop(spares);
            if fs::read_dir(&factory.cells.directory).or_fail()?.next().is_none() {
                microvm::unmount_pools(&factory.home)?;
                cgroup::close_root(&factory.cells.cgroup, &factory.home).or_fail()?;
            }
            Ok(())
        })
        .await
    }

    fn backend(&self, kind: Kind) -> Result<&dyn Backend> {
        let why = match self.backends.get(&kind) {
            Some(Ok(backend)) => return Ok(backend.as_ref()),
            Some(Err(error)) => &error.message,
            None => "this version does not have that kind",
        };
        Err(unsupported(kind, why))
    }

    fn available(&self) -> impl Iterator<Item = &dyn Backend> {
        self.backends.values().flatten().map(Box::as_ref)
    }
}

fn unsupported(kind: Kind, why: &str) -> Error {
    Error::new(ErrorCode::Unsupported, format!("this host cannot run a {kind}: {why}"))
}
