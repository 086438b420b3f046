//! One clone of a template.

use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use dsec_agent::api::{LayerExtent, MachineStart};
use dsec_protocol::api::Limits;
use dsec_protocol::{Error, Result};
use dsec_snapshot::{Pager, Registration, WorkingSet};
use dsec_vmm::{Placement, Window};

use super::orders::Order;
use super::remote::Vmm;
use super::template::Template;
use crate::backend::Body;
use crate::cell::Cell;
use crate::jail::Process;
use crate::{IntoCallError, OpenLayer, disks, sys};

const EXIT_PATIENCE: Duration = Duration::from_secs(120);

pub struct MicroVm {
    process: Arc<Process>,
    vmm: Vmm,
    template: Arc<Template>,
    /// Where the VMM has its guest's memory.
    base: u64,
    paging_failure: Arc<OnceLock<Error>>,
    _paging: Registration,
}

impl MicroVm {
    /// Restores `template` in `cell`, ready to run.
    pub fn restore(cell: &mut Cell, template: Arc<Template>, pager: &Pager) -> Result<Self> {
        let disk = disks::copy(&template.disk, &cell.directory)?;
        let pool = template.pool.read_only().or_fail()?;
        let order = Order::Restore {
            state: &*template.state,
            layout: template.layout.clone(),
            working_set: template.working_set.get().cloned(),
        };
        let vmm = Vmm::launch(cell, order, &disk, &[pool.as_fd()])?;
        let clone = Self::serve(cell, vmm, template, pager)?;
        clone.vmm.await_ready().map_err(|error| clone.explain(error))?;
        Ok(clone)
    }

    /// Serves the page faults of the VMM in `cell`, which is about to say where its memory is.
    pub fn serve(cell: &Cell, vmm: Vmm, template: Arc<Template>, pager: &Pager) -> Result<Self> {
        let (base, userfault) = vmm.await_mapping()?;
        let process = cell.process().or_fail()?.clone();
        let paging_failure = Arc::new(OnceLock::new());
        let on_failure = {
            let (process, cause) = (process.clone(), paging_failure.clone());
            let template = template.clone();
            move |error| {
                template.note_failure(&error);
                let _ = cause.set(Error::platform(format!("cannot page its memory in: {error}")));
                process.kill();
            }
        };
        let _paging = pager.serve(template.pool.clone(), userfault, base, on_failure).or_fail()?;
        Ok(Self { process, vmm, template, base, paging_failure, _paging })
    }

    /// The pages that it has touched so far.
    pub fn working_set(&self) -> Result<WorkingSet> {
        WorkingSet::observe(self.process.pid(), self.base, self.template.layout.size()).or_fail()
    }

    /// A VMM whose memory cannot be paged in is killed, and knows nothing of the cause.
    fn explain(&self, error: Error) -> Error {
        self.paging_failure.get().cloned().unwrap_or(error)
    }
}

/// If KVM took a fault that nobody serves, it would put zeros into the pool of every clone.
impl Drop for MicroVm {
    fn drop(&mut self) {
        self.process.kill();
        self.process.await_exit(EXIT_PATIENCE);
    }
}

impl Body for MicroVm {
    fn start(
        &mut self,
        _: &Cell,
        layers: Vec<OpenLayer>,
        limits: Limits,
    ) -> Result<Option<MachineStart>> {
        let files: Vec<_> = layers.iter().map(|layer| layer.file.as_fd()).collect();
        let placements = self.vmm.run(&files).map_err(|error| self.explain(error))?;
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
        self.paging_failure.get().cloned().or_else(|| self.vmm.last_words())
    }
}
