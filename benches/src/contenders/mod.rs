//! DSec and its peers behind one interface.

mod bubblewrap;
mod dsec;
mod dsec_client;
mod qemu;
mod qemu_guest;
mod runc;

use std::time::Duration;

use anyhow::Result;

pub use bubblewrap::Bubblewrap;
pub use dsec::{Dsec, Spares};
pub use dsec_client::DsecClient;
pub use qemu::Qemu;
pub use qemu_guest::QemuGuest;
pub use runc::Runc;

/// A way to run a command in a sandbox. Dropping one leaves nothing behind.
pub trait Contender {
    fn name(&self) -> String;

    /// Whether the targets apply to it.
    fn is_ours(&self) -> bool {
        false
    }

    /// Does what a user would have done beforehand. This is not timed.
    fn prepare(&mut self) -> Result<()> {
        Ok(())
    }

    /// Runs the command in a new sandbox, and returns the time from the spawn to the first byte.
    fn time_to_first_output(&mut self) -> Result<Duration>;

    /// Starts one more sandbox, runs the command in it, and leaves it idle.
    fn add_idle_sandbox(&mut self) -> Result<()>;

    /// Ends every sandbox, and every process that served them.
    fn stop(&mut self) -> Result<()>;
}
