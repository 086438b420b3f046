//! The entropy device: random bytes from the host's kernel.

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use super::{Device, Model, Virtqueue};
use crate::error::{HostError, Purpose};

/// A device may fill less than it is given. Linux asks for 64 bytes at a time.
const MAX_ANSWER: usize = 4096;

pub struct Rng;

impl Device for Rng {
    fn model(&self) -> Model {
        Model { id: 4, features: 0, queues: 1, busy: false }
    }

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn work(&mut self, queues: &mut [Virtqueue]) -> Result<(), HostError> {
        while let Some(mut chain) = queues[0].pop() {
            let mut bytes = vec![0; chain.writable.len().min(MAX_ANSWER)];
            let len = retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()))
                .to("draw random bytes")?;
            let written = chain.writable.write(&bytes[..len]).map_or(0, |()| len);
            queues[0].complete(chain.head, written);
        }
        Ok(())
    }

    fn reset(&mut self) {}
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::virtio::testing::Driver;

    #[test]
    fn answers_are_random_and_bounded() {
        let mut driver = Driver::new(|_| Ok(Rng));
        assert_ne!(driver.call(0, &[], 32), driver.call(0, &[], 32));
        assert_eq!(driver.call(0, &[], 100_000).len(), MAX_ANSWER);
    }
}
