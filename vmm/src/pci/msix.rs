//! MSI-X: a table in which the guest says what message each interrupt vector sends.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{ConfigSpace, read_registers};
use crate::StateError;
use crate::vm::Chipset;

const CAPABILITY_ID: u8 = 0x11;
const CONTROL_MASK_ALL: u16 = 1 << 14;
const CONTROL_ENABLE: u16 = 1 << 15;
const ENTRY_LEN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Vector {
    address_low: u32,
    address_high: u32,
    data: u32,
    masked: bool,
    /// It was raised while masked, and is sent on unmasking.
    pending: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MsixState {
    vectors: Vec<Vector>,
}

pub struct Msix {
    chipset: Arc<dyn Chipset>,
    vectors: Vec<Vector>,
    /// Where in configuration space the control word is, and a copy of it.
    control_offset: usize,
    control: u16,
}

impl Msix {
    /// Announces up to 64 vectors in `config`, with their table and pending bits in the first BAR.
    pub fn new(
        chipset: Arc<dyn Chipset>,
        config: &mut ConfigSpace,
        count: u16,
        table_offset: u32,
        pending_offset: u32,
    ) -> Self {
        let mut body = [0; 10];
        body[..2].copy_from_slice(&(count - 1).to_le_bytes());
        body[2..6].copy_from_slice(&table_offset.to_le_bytes());
        body[6..].copy_from_slice(&pending_offset.to_le_bytes());
        let control_offset = config.add_capability(CAPABILITY_ID, body);
        config.allow(control_offset, &(CONTROL_ENABLE | CONTROL_MASK_ALL).to_le_bytes());
        let unset =
            Vector { address_low: 0, address_high: 0, data: 0, masked: true, pending: false };
        Self { chipset, vectors: vec![unset; count.into()], control_offset, control: 0 }
    }

    pub fn has(&self, vector: u16) -> bool {
        usize::from(vector) < self.vectors.len()
    }

    pub fn raise(&mut self, vector: u16) {
        if let Some(vector) = self.vectors.get_mut(usize::from(vector)) {
            vector.pending |= self.control & CONTROL_ENABLE != 0;
            self.send_pending();
        }
    }

    /// Call after every change to configuration space.
    pub fn follow(&mut self, config: &ConfigSpace) {
        self.control = config.word(self.control_offset);
        self.send_pending();
    }

    fn send_pending(&mut self) {
        if self.control & (CONTROL_ENABLE | CONTROL_MASK_ALL) == CONTROL_ENABLE {
            for vector in self.vectors.iter_mut().filter(|it| it.pending && !it.masked) {
                vector.pending = false;
                let address = u64::from(vector.address_high) << 32 | u64::from(vector.address_low);
                self.chipset.send_msi(address, vector.data);
            }
        }
    }

    pub fn read_table(&self, offset: usize, data: &mut [u8]) {
        let entry = self.vectors.get(offset / ENTRY_LEN).map_or([0; 4], |vector| {
            [vector.address_low, vector.address_high, vector.data, vector.masked.into()]
        });
        read_registers(entry.map(u32::to_le_bytes).as_flattened(), offset % ENTRY_LEN, data);
    }

    /// PCI allows only aligned writes of one or two 32-bit words here.
    pub fn write_table(&mut self, offset: usize, data: &[u8]) {
        for (offset, &word) in (offset..).step_by(4).zip(data.as_chunks().0) {
            let value = u32::from_le_bytes(word);
            match (self.vectors.get_mut(offset / ENTRY_LEN), offset % ENTRY_LEN) {
                (Some(vector), 0) => vector.address_low = value,
                (Some(vector), 4) => vector.address_high = value,
                (Some(vector), 8) => vector.data = value,
                (Some(vector), 12) => vector.masked = value & 1 != 0,
                _ => {}
            }
        }
        self.send_pending();
    }

    pub fn read_pending(&self, offset: usize, data: &mut [u8]) {
        let bits = self.vectors.iter().rfold(0, |bits, it| bits << 1 | u64::from(it.pending));
        read_registers(&bits.to_le_bytes(), offset, data);
    }

    pub fn save(&self) -> MsixState {
        MsixState { vectors: self.vectors.clone() }
    }

    pub fn restore(&mut self, state: &MsixState) -> Result<(), StateError> {
        if state.vectors.len() != self.vectors.len() {
            return Err(StateError::Invalid("MSI-X table"));
        }
        self.vectors.clone_from(&state.vectors);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::virtio::testing::{FakeChipset, reencode};

    #[test]
    fn a_masked_interrupt_waits_for_unmasking_even_across_a_restore() {
        let chipset = Arc::new(FakeChipset::default());
        let enabled = || {
            let mut config = ConfigSpace::host_bridge();
            let mut msix = Msix::new(chipset.clone(), &mut config, 2, 0, 0x1000);
            config.write(msix.control_offset, &CONTROL_ENABLE.to_le_bytes());
            msix.follow(&config);
            msix
        };
        let (mut before, mut after) = (enabled(), enabled());
        before.write_table(ENTRY_LEN + 8, &77u32.to_le_bytes());
        before.raise(1);
        after.restore(&reencode(&before.save())).unwrap();
        assert!(chipset.take_messages().is_empty());

        let mut pending = [0];
        after.read_pending(0, &mut pending);
        assert_eq!(pending, [0b10]);
        after.write_table(ENTRY_LEN + 12, &[0; 4]);
        assert_eq!(chipset.take_messages(), [77]);
    }
}
