//! The one boot that a template takes.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use dsec_agent::api::Request;
use dsec_agent::context::Context;
use dsec_layerfs::SparseDisk;
use dsec_protocol::{ByteSize, Result};
use dsec_vmm::linux::Kernel;
use dsec_vmm::{MachineState, Shape};
use serde::{Deserialize, Serialize};

use super::boot_files;
use super::orders::Order;
use super::remote::Vmm;
use crate::IntoCallError;
use crate::cell::{AGENT_SOCKET, Cell, Cells};
use crate::disks::BlankDisks;
use crate::guest::call_agent;

/// A boot takes a second or two on hardware, and minutes on a busy emulator.
const BOOT_PATIENCE: Duration = Duration::from_secs(240);
const BOOT_POLL: Duration = Duration::from_millis(100);

/// What is saved beside a template's memory.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub state: Box<MachineState>,
    pub disk: SparseDisk,
}

/// Boots `kernel` until the agent is at rest, and returns the machine's memory and all else.
pub fn boot(kernel: &Kernel, shape: Shape, disk: ByteSize, cells: &Cells) -> Result<(File, Saved)> {
    let [kernel, initramfs] = boot_files::build(kernel)?;
    let mut cell = cells.create().or_fail()?;
    let disk = BlankDisks::default().make(disk, &cell.directory)?;
    let vmm =
        Vmm::launch(&mut cell, Order::Boot(shape), &disk, &[kernel.as_fd(), initramfs.as_fd()])?;
    drop((kernel, initramfs));
    vmm.await_ready()?;
    vmm.run(&[])?;
    let settled = tokio::time::timeout(BOOT_PATIENCE, settle(&cell));
    if !matches!(tokio::runtime::Handle::current().block_on(settled), Ok(Ok(()))) {
        return Err(vmm.give_up());
    }
    let memory = tempfile::tempfile_in(&cell.directory).cannot("save the template").or_fail()?;
    let state = vmm.save(&memory)?;
    Ok((memory, Saved { state, disk: SparseDisk::from_file(&disk).or_fail()? }))
}

/// Until the agent listens, the guest refuses connections. Once the VMM has ended, the host does.
async fn settle(cell: &Cell) -> Result<()> {
    loop {
        let agent = call_agent(cell.connect(AGENT_SOCKET).or_fail()?)?;
        if agent.call(&Request::Settle {}).await.is_ok() {
            return Ok(());
        }
        tokio::time::sleep(BOOT_POLL).await;
    }
}
