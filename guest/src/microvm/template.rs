//! Templates: a booted kernel, a waiting agent and a mounted blank disk, but no image. There is one
//! for each shape of machine, booted on first use and kept in the store.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dsec_agent::api::Request;
use dsec_agent::context::Context;
use dsec_layerfs::{ErrorKind, SparseDisk, Store};
use dsec_protocol::api::Limits;
use dsec_protocol::{Error, Result};
use dsec_snapshot::{Layout, Pager, Pool, Snapshot};
use dsec_vmm::linux::Kernel;
use dsec_vmm::{MachineState, Shape};
use serde::{Deserialize, Serialize};

use super::boot_files::{self, COMMAND_LINE, MODULES};
use super::orders::Order;
use super::remote::Vmm;
use crate::cell::{AGENT_SOCKET, Cell};
use crate::cgroup::Cgroup;
use crate::disks::BlankDisks;
use crate::guest::call_agent;
use crate::{AGENT, IntoCallError, Settings, doctor, lock};

const PREFIX: &str = "template-";

/// A boot takes a second or two on hardware, and minutes on a busy emulator.
const BOOT_PATIENCE: Duration = Duration::from_secs(240);
const BOOT_POLL: Duration = Duration::from_millis(100);

/// What is saved beside a template's memory.
#[derive(Serialize, Deserialize)]
struct Saved {
    state: Box<MachineState>,
    disk: SparseDisk,
}

pub struct Template {
    pub name: String,
    pub state: Box<MachineState>,
    pub disk: SparseDisk,
    pub layout: Layout,
    pub pool: Arc<Pool>,
    damaged: AtomicBool,
}

impl Template {
    /// If `error` shows that the template is damaged, the next create boots a new one.
    pub fn note_failure(&self, error: &dsec_snapshot::Error) {
        if matches!(error, dsec_snapshot::Error::Store(cause) if cause.kind() != ErrorKind::Io) {
            self.damaged.store(true, Ordering::Relaxed);
        }
    }
}

pub struct Templates {
    kernel: Result<Kernel>,
    layer_window: u64,
    /// Starts the name of each template that this daemon would have booted in just the same way.
    family: String,
    store: Store,
    pager: Arc<Pager>,
    directories: PathBuf,
    cgroups: Cgroup,
    open: Mutex<HashMap<String, Arc<Template>>>,
    /// Held while a template is loaded, booted or removed. Open ones are used meanwhile.
    making: Mutex<()>,
    boots: AtomicU64,
}

impl Templates {
    pub fn new(
        settings: &Settings,
        store: &Store,
        pager: Arc<Pager>,
        directories: &Path,
        cgroups: &Cgroup,
    ) -> Self {
        let kernel = boot_files::find_kernel(settings.kernel.as_deref());
        let layer_window = settings.layer_window.0;
        let host = rustix::system::uname();
        let ingredients = format!(
            "{:?}",
            (
                (kernel.as_ref().map(Kernel::identity).ok(), COMMAND_LINE, MODULES, layer_window),
                (env!("CARGO_PKG_VERSION"), MachineState::VERSION, blake3::hash(AGENT)),
                (host.release(), doctor::processor("model name"), doctor::processor("flags")),
            )
        );
        Self {
            kernel,
            layer_window,
            family: format!("{PREFIX}{:.16}", blake3::hash(ingredients.as_bytes()).to_hex()),
            store: store.clone(),
            pager,
            directories: directories.to_owned(),
            cgroups: cgroups.clone(),
            open: Mutex::default(),
            making: Mutex::default(),
            boots: AtomicU64::new(0),
        }
    }

    pub fn kernel(&self) -> Result<&Kernel> {
        self.kernel.as_ref().map_err(Error::clone)
    }

    /// The guest kernel spends 1/64 of the layer window on describing it, which comes on top.
    pub fn machine_shape(&self, limits: Limits) -> Shape {
        let memory = (limits.memory.0 + self.layer_window / 64).next_multiple_of(2 << 20);
        let vcpus = limits.cpus.try_into().unwrap_or(u8::MAX);
        Shape { memory, vcpus, layer_window: self.layer_window }
    }

    /// The template for `limits`. However many ask at once, it is booted once.
    pub fn get(&self, limits: Limits) -> Result<Arc<Template>> {
        let shape = self.machine_shape(limits);
        let name = format!("{}-{}-{}-{}", self.family, shape.memory, shape.vcpus, limits.disk.0);
        let sound = || self.find(&name).filter(|it| !it.damaged.load(Ordering::Relaxed));
        if let Some(template) = sound() {
            return Ok(template);
        }
        let _making = lock(&self.making);
        if let Some(template) = sound() {
            return Ok(template);
        }
        if self.find(&name).is_none() {
            match self.load(&name) {
                Ok(Some(template)) => return Ok(template),
                Ok(None) => {}
                Err(error) => tracing::warn!(name, %error, "booting a template again"),
            }
        }
        let kernel = self.kernel()?;
        // A damaged one goes first, or the new one would share its bad chunks.
        Snapshot::remove(&self.store, &name).or_fail()?;
        let snapshot = self.boot(&name, shape, limits).map_err(|mut error| {
            error.message = format!("cannot boot {}: {error}", kernel.path().display());
            error
        })?;
        self.keep(&name, &snapshot)
    }

    /// The template of a guest that an earlier daemon started.
    pub fn reopen(&self, name: &str) -> Result<Arc<Template>> {
        let template = self.find(name).map_or_else(|| self.load(name), |open| Ok(Some(open)))?;
        template
            .ok_or_else(|| Error::platform(format!("its template {name:?} is not in the store")))
    }

    /// Closes the templates that no guest uses, and removes those that none ever will again.
    pub fn tidy(&self) -> Result<()> {
        let Ok(_making) = self.making.try_lock() else { return Ok(()) };
        lock(&self.open)
            .retain(|_, it| Arc::strong_count(it) > 1 || it.damaged.load(Ordering::Relaxed));
        for name in Snapshot::names(&self.store).or_fail()? {
            if self.kernel.is_ok()
                && name.starts_with(PREFIX)
                && !name.starts_with(&self.family)
                && self.find(&name).is_none()
            {
                Snapshot::remove(&self.store, &name).or_fail()?;
            }
        }
        Ok(())
    }

    pub fn resident_bytes(&self) -> u64 {
        lock(&self.open).values().map(|template| template.pool.resident_bytes()).sum()
    }

    pub fn boots(&self) -> u64 {
        self.boots.load(Ordering::Relaxed)
    }

    fn find(&self, name: &str) -> Option<Arc<Template>> {
        lock(&self.open).get(name).cloned()
    }

    fn load(&self, name: &str) -> Result<Option<Arc<Template>>> {
        Snapshot::open(&self.store, name).or_fail()?.map(|it| self.keep(name, &it)).transpose()
    }

    fn keep(&self, name: &str, snapshot: &Snapshot) -> Result<Arc<Template>> {
        let Saved { state, disk } =
            rmp_serde::from_slice(snapshot.state()).map_err(Error::platform)?;
        let template = Arc::new(Template {
            name: name.to_owned(),
            state,
            disk,
            layout: snapshot.layout().clone(),
            pool: self.pager.pool(snapshot).or_fail()?,
            damaged: AtomicBool::new(false),
        });
        lock(&self.open).insert(name.to_owned(), template.clone());
        Ok(template)
    }

    fn boot(&self, name: &str, shape: Shape, limits: Limits) -> Result<Snapshot> {
        let began = Instant::now();
        let [kernel, initramfs] = boot_files::build(self.kernel()?)?;
        let mut cell = Cell::create(&self.directories, &self.cgroups).or_fail()?;
        let disk = BlankDisks::default().make(limits.disk, &cell.directory)?;
        let vmm = Vmm::launch(
            &mut cell,
            Order::Boot(shape),
            &disk,
            &[kernel.as_fd(), initramfs.as_fd()],
        )?;
        drop((kernel, initramfs));
        vmm.await_ready()?;
        vmm.run(&[])?;
        self.boots.fetch_add(1, Ordering::Relaxed);
        let settled = tokio::time::timeout(BOOT_PATIENCE, settle(&cell));
        if !matches!(tokio::runtime::Handle::current().block_on(settled), Ok(Ok(()))) {
            return Err(vmm.give_up());
        }

        let memory =
            tempfile::tempfile_in(&cell.directory).cannot("save the template").or_fail()?;
        let saved =
            Saved { state: vmm.save(&memory)?, disk: SparseDisk::from_file(&disk).or_fail()? };
        drop(cell);
        let saved = rmp_serde::to_vec_named(&saved).map_err(Error::platform)?;
        let snapshot = Snapshot::save(&self.store, name, &memory, &saved).or_fail()?;
        tracing::info!(name, took = ?began.elapsed(), "booted a template");
        Ok(snapshot)
    }
}

/// Waits until the agent is up and at rest. Until it listens, the guest refuses connections.
async fn settle(cell: &Cell) -> Result<()> {
    while call_agent(cell.connect(AGENT_SOCKET).or_fail()?)?
        .call(&Request::Settle {})
        .await
        .is_err()
    {
        tokio::time::sleep(BOOT_POLL).await;
    }
    Ok(())
}
