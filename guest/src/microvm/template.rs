//! Templates: a booted kernel, a waiting agent and a mounted blank disk, but no image. There is one
//! for each shape of machine, booted on first use and kept in the store.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use dsec_layerfs::{ErrorKind, SparseDisk, Store};
use dsec_protocol::api::Limits;
use dsec_protocol::{Error, Result};
use dsec_snapshot::{Layout, Pager, Pool, Snapshot, WorkingSet};
use dsec_vmm::linux::Kernel;
use dsec_vmm::{MachineState, Shape};

use super::boot::{Saved, boot};
use super::boot_files::{self, COMMAND_LINE, MODULES};
use super::rehearsal::rehearse;
use crate::cell::Cells;
use crate::{AGENT, IntoCallError, Settings, doctor, lock};

const PREFIX: &str = "template-";

pub struct Template {
    pub name: String,
    pub state: Box<MachineState>,
    pub disk: SparseDisk,
    pub layout: Layout,
    pub pool: Arc<Pool>,
    /// Unset until the rehearsal has found it.
    pub working_set: OnceLock<WorkingSet>,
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
    cells: Cells,
    open: Mutex<HashMap<String, Arc<Template>>>,
    /// Held while a template is loaded, booted or removed. Open ones are used meanwhile.
    making: Mutex<()>,
    boots: AtomicU64,
}

impl Templates {
    pub fn new(settings: &Settings, store: &Store, pager: Arc<Pager>, cells: Cells) -> Self {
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
            cells,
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

    /// The template for `limits`, if it is open and sound.
    pub fn ready(&self, limits: Limits) -> Option<Arc<Template>> {
        self.find(&self.name(limits)).filter(|template| !template.damaged.load(Ordering::Relaxed))
    }

    /// The template for `limits`. However many ask at once, it is booted once.
    pub fn get(&self, limits: Limits) -> Result<Arc<Template>> {
        if let Some(template) = self.ready(limits) {
            return Ok(template);
        }
        let _making = lock(&self.making);
        if let Some(template) = self.ready(limits) {
            return Ok(template);
        }
        let name = self.name(limits);
        if self.find(&name).is_none() {
            match self.load(&name) {
                Ok(Some(template)) => return Ok(template),
                Ok(None) => {}
                Err(error) => tracing::warn!(name, %error, "booting a template again"),
            }
        }
        self.make(&name, self.machine_shape(limits), limits)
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

    fn name(&self, limits: Limits) -> String {
        let Shape { memory, vcpus, .. } = self.machine_shape(limits);
        format!("{}-{memory}-{vcpus}-{}", self.family, limits.disk.0)
    }

    fn find(&self, name: &str) -> Option<Arc<Template>> {
        lock(&self.open).get(name).cloned()
    }

    fn load(&self, name: &str) -> Result<Option<Arc<Template>>> {
        let Some(snapshot) = Snapshot::open(&self.store, name).or_fail()? else { return Ok(None) };
        Ok(Some(self.keep(self.unpack(name, &snapshot)?)))
    }

    fn make(&self, name: &str, shape: Shape, limits: Limits) -> Result<Arc<Template>> {
        let (began, kernel) = (Instant::now(), self.kernel()?);
        // A damaged one goes first, or the new one would share its bad chunks.
        Snapshot::remove(&self.store, name).or_fail()?;
        self.boots.fetch_add(1, Ordering::Relaxed);
        let make = || {
            let (memory, saved) = boot(kernel, shape, limits.disk, &self.cells)?;
            let saved = rmp_serde::to_vec_named(&saved).map_err(Error::platform)?;
            let snapshot = Snapshot::save(&self.store, name, &memory, &saved).or_fail()?;
            let template = self.unpack(name, &snapshot)?;
            let working_set = rehearse(&template, &self.pager, &self.cells)?;
            snapshot.save_working_set(&self.store, name, &working_set).or_fail()?;
            let _ = template.working_set.set(working_set);
            Ok(template)
        };
        let template = make().map_err(|mut error: Error| {
            let _ = Snapshot::remove(&self.store, name);
            error.message = format!("cannot boot {}: {error}", kernel.path().display());
            error
        })?;
        tracing::info!(name, took = ?began.elapsed(), "booted a template");
        Ok(self.keep(template))
    }

    fn unpack(&self, name: &str, snapshot: &Snapshot) -> Result<Arc<Template>> {
        let Saved { state, disk } =
            rmp_serde::from_slice(snapshot.state()).map_err(Error::platform)?;
        Ok(Arc::new(Template {
            name: name.to_owned(),
            state,
            disk,
            layout: snapshot.layout().clone(),
            pool: self.pager.pool(snapshot).or_fail()?,
            working_set: snapshot.working_set().cloned().map_or_else(OnceLock::new, OnceLock::from),
            damaged: AtomicBool::new(false),
        }))
    }

    fn keep(&self, template: Arc<Template>) -> Arc<Template> {
        lock(&self.open).insert(template.name.clone(), template.clone());
        template
    }
}
