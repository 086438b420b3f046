//! The messages between the daemon and a VMM process, over [`dsec_agent::link`].
//!
//! A VMM outlives the daemon that started it. So [`Notice::Mapped`] and [`Notice::Failed`], which a
//! later daemon reads, must stay as they are.

use dsec_protocol::Error;
use dsec_snapshot::{Layout, WorkingSet};
use dsec_vmm::{MachineState, Placement, Shape};
use serde::{Deserialize, Serialize};

/// The first message to a VMM. It carries the disk, the agent's listener, the VMM's own listener,
/// and then the descriptors of the order.
#[derive(Serialize, Deserialize)]
pub struct Commission<State = Box<MachineState>> {
    /// The user to run as.
    pub uid: u32,
    pub order: Order<State>,
}

/// How to make the machine. Answered by [`Notice::Ready`].
#[derive(Serialize, Deserialize)]
pub enum Order<State = Box<MachineState>> {
    /// Carries the kernel and the initramfs.
    Boot(Shape),
    /// Carries the pool. [`Notice::Mapped`] comes first. Without a working set, the clone is
    /// made so that its own can be observed.
    Restore { state: State, layout: Layout, working_set: Option<WorkingSet> },
}

/// What to do with the machine.
#[derive(Serialize, Deserialize)]
pub enum Instruction {
    /// Carries the layers to attach first. Answered by [`Notice::Running`].
    Run,
    /// Pauses it for good. Carries a file for its memory. Answered by [`Notice::Saved`].
    Save,
}

/// From the VMM.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// Carries the userfaultfd. It also greets each later daemon.
    Mapped {
        base: u64,
    },
    Ready,
    Running(Vec<Placement>),
    Saved(Box<MachineState>),
    /// The VMM's last message.
    Failed(Error),
}
