//! The devices that are not on the PCI bus.

mod generation_id;
mod serial;

pub use generation_id::{announce_generation_id, write_generation_id};
pub use serial::{Console, SerialPort, SerialState};
