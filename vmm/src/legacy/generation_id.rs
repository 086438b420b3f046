//! The VM generation id: 16 random bytes whose change tells a guest that it is now a copy.

use std::io;

use rustix::rand::{GetRandomFlags, getrandom};
use vm_memory::{Bytes, GuestAddress};

use crate::error::{HostError, Purpose};
use crate::layout;
use crate::memory::Ram;
use crate::vm::Chipset;

pub fn write_generation_id(ram: &Ram) -> Result<(), HostError> {
    let mut id = [0; 16];
    getrandom(&mut id, GetRandomFlags::empty()).to("draw a VM generation id")?;
    let written = ram.guest().write_slice(&id, GuestAddress(layout::GENERATION_ID));
    written.map_err(io::Error::other).to("write the VM generation id")
}

pub fn announce_generation_id(chipset: &dyn Chipset) {
    chipset.pulse_irq(layout::GENERATION_ID_IRQ);
}
