//! The function's one BAR: a page for each block of registers.

use super::Transport;
use crate::memory::usize_from;
use crate::pci::{ConfigSpace, read_registers};
use crate::virtio::Device;

const BLOCK: u32 = 0x1000;
const COMMON: u32 = 0;
/// Drivers insist on it, but use it only with pin interrupts, which the function lacks.
const INTERRUPT_STATUS: u32 = BLOCK;
const DEVICE_CONFIG: u32 = 2 * BLOCK;
pub const DOORBELL: u32 = 3 * BLOCK;
pub const MSIX_TABLE: u32 = 4 * BLOCK;
pub const MSIX_PENDING: u32 = 5 * BLOCK;
pub const SIZE: u32 = 8 * BLOCK;

/// Adds the capabilities that tell a driver where each block is.
pub fn describe(config: &mut ConfigSpace) {
    const VENDOR_SPECIFIC: u8 = 0x09;
    for (kind, offset) in [(1, COMMON), (2, DOORBELL), (3, INTERRUPT_STATUS), (4, DEVICE_CONFIG)] {
        // The BAR's number stays 0. So does the last word, which for the doorbell is the distance
        // between the queues' addresses, and is padding for the others.
        let mut body = [0; 18];
        body[..2].copy_from_slice(&[20, kind]);
        body[6..10].copy_from_slice(&offset.to_le_bytes());
        body[10..14].copy_from_slice(&BLOCK.to_le_bytes());
        config.add_capability(VENDOR_SPECIFIC, body);
    }
}

impl<D: Device + ?Sized> Transport<D> {
    pub fn offset_in_bar(&self, address: u64) -> Option<u32> {
        let offset = u32::try_from(address.checked_sub(self.config.bar()?)?).ok()?;
        (offset < SIZE).then_some(offset)
    }

    pub fn read_bar(&self, offset: u32, data: &mut [u8]) {
        match split(offset) {
            (COMMON, offset) => read_registers(&self.common_registers(), offset, data),
            (DEVICE_CONFIG, offset) => read_registers(&self.device.config(), offset, data),
            (MSIX_TABLE, offset) => self.msix.read_table(offset, data),
            (MSIX_PENDING, offset) => self.msix.read_pending(offset, data),
            _ => data.fill(0),
        }
    }

    pub fn write_bar(&mut self, offset: u32, data: &[u8]) {
        match split(offset) {
            (COMMON, offset) => self.write_common(offset, data),
            (DEVICE_CONFIG, offset) => self.device.write_config(offset, data),
            (DOORBELL, _) => self.schedule(),
            (MSIX_TABLE, offset) => self.msix.write_table(offset, data),
            _ => {}
        }
    }
}

/// The start of a block, and an offset within it.
fn split(offset: u32) -> (u32, usize) {
    (offset / BLOCK * BLOCK, usize_from((offset % BLOCK).into()))
}
