//! The register through which port I/O selects a word of configuration space.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConfigAddress(pub u32);

impl ConfigAddress {
    /// The slot and register offset, if access is enabled and is to function 0 on bus 0.
    pub fn target(self) -> Option<(usize, usize)> {
        const ENABLED: u8 = 0x80;
        match self.0.to_be_bytes() {
            [ENABLED, 0, function, register] if function & 7 == 0 => {
                Some((usize::from(function >> 3), usize::from(register & !3)))
            }
            _ => None,
        }
    }
}
