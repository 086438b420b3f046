//! Routes a vCPU's port and memory accesses. Where no device answers, reads give all ones and
//! writes vanish, as on a PC.

use super::Board;
use crate::Stop;
use crate::layout::{
    PCI_ADDRESS_PORT, PCI_DATA_PORTS, RESET_PORT, SERIAL_PORTS, SLEEP_PORT, SLEEP_TYPE_OFF,
};
use crate::pci::ConfigAddress;
use crate::virtio::{Device, Transport};

/// What ACPI writes to the sleep control register: the type, and the bit that means "now".
const POWER_OFF: u8 = SLEEP_TYPE_OFF << 2 | 1 << 5;

impl Board {
    pub fn read_port(&mut self, port: u16, data: &mut [u8]) {
        data.fill(0xff);
        match (port, data) {
            (_, [byte]) if SERIAL_PORTS.contains(&port) => *byte = self.serial.read(port),
            (SLEEP_PORT, [status]) => *status = 0,
            (PCI_ADDRESS_PORT, data @ [_, _, _, _]) => {
                data.copy_from_slice(&self.config_address.0.to_le_bytes());
            }
            (_, data) => match self.config_target(port) {
                Some((0, offset)) => self.host_bridge.read(offset, data),
                Some((slot, offset)) => {
                    if let Some(transport) = self.in_slot(slot) {
                        transport.read_config(offset, data);
                    }
                }
                None => {}
            },
        }
    }

    /// Fails if the write ends the machine.
    pub fn write_port(&mut self, port: u16, data: &[u8]) -> Result<(), Stop> {
        match (port, data) {
            (_, &[byte]) if SERIAL_PORTS.contains(&port) => self.serial.write(port, byte),
            (SLEEP_PORT, [POWER_OFF]) => return Err(Stop::PowerOff),
            (RESET_PORT, _) => return Err(Stop::Reset),
            (PCI_ADDRESS_PORT, &[a, b, c, d]) => {
                self.config_address = ConfigAddress(u32::from_le_bytes([a, b, c, d]));
            }
            _ => {
                if let Some((slot, offset)) = self.config_target(port)
                    && let Some(transport) = self.in_slot(slot)
                {
                    transport.write_config(offset, data);
                }
            }
        }
        Ok(())
    }

    pub fn read_memory(&mut self, address: u64, data: &mut [u8]) {
        match self.bar_at(address) {
            Some((transport, offset)) => transport.read_bar(offset, data),
            None => data.fill(0xff),
        }
    }

    pub fn write_memory(&mut self, address: u64, data: &[u8]) {
        if let Some((transport, offset)) = self.bar_at(address) {
            transport.write_bar(offset, data);
        }
    }

    /// The slot and offset that `port` leads to, if it is a window on configuration space.
    fn config_target(&self, port: u16) -> Option<(usize, usize)> {
        let (slot, word) =
            self.config_address.target().filter(|_| PCI_DATA_PORTS.contains(&port))?;
        Some((slot, word + usize::from(port - PCI_DATA_PORTS.start)))
    }

    fn bar_at(&mut self, address: u64) -> Option<(&mut Transport<dyn Device>, u32)> {
        self.transports().into_iter().find_map(|transport| {
            let offset = transport.offset_in_bar(address)?;
            Some((transport, offset))
        })
    }
}
