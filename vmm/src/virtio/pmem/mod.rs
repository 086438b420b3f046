//! The persistent memory device, which tells the guest where the layer window is. Reads of the
//! window go straight to the host's page cache and never come here.

use std::ops::Range;

use super::{Device, Model, Virtqueue};
use crate::HostError;

pub struct Pmem {
    window: Range<u64>,
}

impl Pmem {
    pub fn new(window: Range<u64>) -> Self {
        Self { window }
    }
}

impl Device for Pmem {
    fn model(&self) -> Model {
        Model { id: 27, features: 0, queues: 1, busy: false }
    }

    fn config(&self) -> Vec<u8> {
        [self.window.start, self.window.end - self.window.start].map(u64::to_le_bytes).concat()
    }

    /// The only request is a flush, and a read-only window has nothing to flush.
    fn work(&mut self, queues: &mut [Virtqueue]) -> Result<(), HostError> {
        const SUCCESS: [u8; 4] = [0; 4];
        while let Some(mut chain) = queues[0].pop() {
            let written = chain.writable.write(&SUCCESS).map_or(0, |()| SUCCESS.len());
            queues[0].complete(chain.head, written);
        }
        Ok(())
    }

    fn reset(&mut self) {}
}
