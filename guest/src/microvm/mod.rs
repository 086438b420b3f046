//! MicroVMs: clones of a template, each in a jailed VMM process.
//!
//! - `template`: booting a machine once for each shape, and keeping its snapshot.
//! - `boot_files`: the kernel and initramfs for that.
//! - `orders`, `remote`, `vmm_process`: the messages to a VMM, the daemon's end, and the VMM's.

mod boot_files;
mod orders;
mod remote;
mod template;
mod vmm_process;

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

pub use boot_files::find_kernel;
use dsec_agent::api::{LayerExtent, MachineStart};
use dsec_layerfs::{Digest, Store};
use dsec_protocol::api::Limits;
use dsec_protocol::{ByteSize, Error, Result};
use dsec_snapshot::{Pager, Registration};
use dsec_vmm::{Placement, Shape, Window};
pub use vmm_process::vmm_main;

use self::orders::Order;
use self::remote::Vmm;
use self::template::{Template, Templates};
use crate::backend::{Backend, Body};
use crate::cell::Cell;
use crate::cgroup::Cgroup;
use crate::{IntoCallError, Settings, disks, doctor, sys};

/// Where the templates' memory is, in the state directory.
const POOLS: &str = "pools";

/// What a VMM may use beyond its guest's memory: itself, KVM's tables, and disk writes in flight.
const VMM_MEMORY: u64 = 64 << 20;

/// A VMM's threads beyond its vCPUs: its own, KVM's, and io_uring's workers.
const VMM_THREADS: u32 = 256;

pub struct MicroVms {
    templates: Templates,
    pager: Arc<Pager>,
}

impl MicroVms {
    pub fn open(
        settings: &Settings,
        store: &Store,
        directories: &Path,
        cgroups: &Cgroup,
    ) -> Result<Self> {
        doctor::require(doctor::microvm_checks())?;
        let pager = Arc::new(Pager::open(store.clone(), &settings.home.join(POOLS)).or_fail()?);
        let templates = Templates::new(settings, store, pager.clone(), directories, cgroups);
        Ok(Self { templates, pager })
    }

    /// Serves the page faults of the VMM in `cell`, which is about to say where its memory is.
    fn serve(&self, cell: &Cell, vmm: Vmm, template: Arc<Template>) -> Result<MicroVm> {
        let (base, userfault) = vmm.await_mapping()?;
        let paging_failure = Arc::new(OnceLock::new());
        let on_failure = {
            let (process, cause) = (cell.process().or_fail()?.clone(), paging_failure.clone());
            let template = template.clone();
            move |error| {
                template.note_failure(&error);
                let _ = cause.set(Error::platform(format!("cannot page its memory in: {error}")));
                process.kill();
            }
        };
        let _paging =
            self.pager.serve(template.pool.clone(), userfault, base, on_failure).or_fail()?;
        Ok(MicroVm { vmm, template, paging_failure, _paging })
    }
}

pub fn unmount_pools(home: &Path) -> Result<()> {
    Pager::unmount(&home.join(POOLS)).or_fail()
}

impl Backend for MicroVms {
    fn can_create(&self) -> Result<()> {
        self.templates.kernel().map(drop)
    }

    fn bounds(&self) -> (ByteSize, u16) {
        (ByteSize::mib(128), Shape::MAX_VCPUS.into())
    }

    fn footprint(&self) -> ByteSize {
        ByteSize::mib(16)
    }

    fn shape(&self, mut limits: Limits) -> Limits {
        limits.processes = Limits::default().processes;
        limits
    }

    fn prepare(&self, cell: &mut Cell, shape: Limits) -> Result<Box<dyn Body>> {
        let template = self.templates.get(shape)?;
        let machine = self.templates.machine_shape(shape);
        // KVM's tables grow with the guest's memory.
        let memory = machine.memory + machine.memory / 128 + VMM_MEMORY;
        cell.cgroup.limit(memory, shape.cpus, VMM_THREADS + u32::from(shape.cpus)).or_fail()?;

        let disk = disks::copy(&template.disk, &cell.directory)?;
        let order = Order::Restore { state: &*template.state, layout: template.layout.clone() };
        let pool = template.pool.read_only().or_fail()?;
        let vmm = Vmm::launch(cell, order, &disk, &[pool.as_fd()])?;
        let microvm = self.serve(cell, vmm, template)?;
        microvm.vmm.await_ready().map_err(|error| microvm.paging_failure().unwrap_or(error))?;
        Ok(Box::new(microvm))
    }

    fn adopt(&self, cell: &Cell, origin: Option<&str>) -> Result<Box<dyn Body>> {
        let template = self.templates.reopen(origin.unwrap_or_default())?;
        Ok(Box::new(self.serve(cell, Vmm::reconnect(cell)?, template)?))
    }

    fn tidy(&self) {
        if let Err(error) = self.templates.tidy().and_then(|()| self.pager.trim().or_fail()) {
            tracing::warn!(%error, "cannot free unused templates");
        }
    }

    fn shared_memory(&self) -> u64 {
        self.templates.resident_bytes()
    }

    fn boots(&self) -> u64 {
        self.templates.boots()
    }
}

struct MicroVm {
    vmm: Vmm,
    template: Arc<Template>,
    paging_failure: Arc<OnceLock<Error>>,
    _paging: Registration,
}

impl MicroVm {
    fn paging_failure(&self) -> Option<Error> {
        self.paging_failure.get().cloned()
    }
}

impl Body for MicroVm {
    fn start(
        &mut self,
        _: &Cell,
        layers: Vec<(Digest, File)>,
        limits: Limits,
    ) -> Result<Option<MachineStart>> {
        let files: Vec<_> = layers.iter().map(|(_, file)| file.as_fd()).collect();
        let placements =
            self.vmm.run(&files).map_err(|error| self.paging_failure().unwrap_or(error))?;
        let extent = |Placement { window, offset, len }| LayerExtent {
            pmem: window == Window::Pmem,
            offset,
            len,
        };
        Ok(Some(MachineStart {
            now: SystemTime::now(),
            entropy: sys::random().or_fail()?,
            layers: placements.into_iter().map(extent).collect(),
            processes: limits.processes,
        }))
    }

    fn origin(&self) -> Option<String> {
        Some(self.template.name.clone())
    }

    fn last_words(&mut self) -> Option<Error> {
        self.paging_failure().or_else(|| self.vmm.last_words())
    }
}
