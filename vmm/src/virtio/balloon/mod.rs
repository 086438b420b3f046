//! The memory balloon, with free page reporting.
//!
//! After a restore, a page that was given up comes back with the snapshot's bytes, not zeros. So
//! the page poisoning feature, which promises content, is not offered; and without it, a Linux that
//! relies on what free pages hold does not report them.

use serde::{Deserialize, Serialize};
use vm_memory::GuestAddress;

use super::buffers::Buffers;
use super::{Context, Device, Model, Virtqueue};
use crate::HostError;
use crate::layout::PAGE;
use crate::memory::{Ram, usize_from};

const DEFLATE_ON_OOM: u64 = 1 << 2;
const FREE_PAGE_REPORTING: u64 = 1 << 5;
const ACTUAL_PAGES_OFFSET: usize = 4;
/// Linux lists at most 256 pages in a request.
const MAX_PAGES_PER_REQUEST: usize = 1024;

pub struct Balloon {
    ram: Ram,
    state: BalloonState,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BalloonState {
    target_pages: u32,
    actual_pages: u32,
}

impl Balloon {
    pub fn new(context: &Context) -> Self {
        Self { ram: context.ram.clone(), state: BalloonState::default() }
    }

    pub fn set_target(&mut self, bytes: u64) {
        self.state.target_pages = u32::try_from(bytes / PAGE).unwrap_or(u32::MAX);
    }

    pub fn size(&self) -> u64 {
        u64::from(self.state.actual_pages) * PAGE
    }

    pub fn save(&self) -> BalloonState {
        self.state.clone()
    }

    pub fn restore(&mut self, state: &BalloonState) {
        self.state = state.clone();
    }

    /// Frees the pages of a list, with one system call for each run of neighbours.
    fn inflate(&self, list: &mut Buffers) {
        let numbers = std::iter::from_fn(|| list.read_array().ok()).take(MAX_PAGES_PER_REQUEST);
        let mut pages: Vec<u64> = numbers.map(|bytes| u32::from_le_bytes(bytes).into()).collect();
        pages.sort_unstable();
        for run in pages.chunk_by(|page, next| page + 1 == *next) {
            self.ram.discard(GuestAddress(run[0] * PAGE), run.len() * usize_from(PAGE));
        }
    }
}

impl Device for Balloon {
    fn model(&self) -> Model {
        Model { id: 5, features: DEFLATE_ON_OOM | FREE_PAGE_REPORTING, queues: 3, busy: false }
    }

    fn config(&self) -> Vec<u8> {
        [self.state.target_pages, self.state.actual_pages].map(u32::to_le_bytes).concat()
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        if let (ACTUAL_PAGES_OFFSET, Ok(pages)) = (offset, data.try_into()) {
            self.state.actual_pages = u32::from_le_bytes(pages);
        }
    }

    fn work(&mut self, queues: &mut [Virtqueue]) -> Result<(), HostError> {
        let [inflate, deflate, reports] = queues else { return Ok(()) };
        while let Some(mut chain) = inflate.pop() {
            self.inflate(&mut chain.readable);
            inflate.complete(chain.head, 0);
        }
        // A page comes back by being touched.
        while let Some(chain) = deflate.pop() {
            deflate.complete(chain.head, 0);
        }
        // Here the buffers are themselves the free memory.
        while let Some(chain) = reports.pop() {
            chain.writable.pieces().for_each(|(start, len)| self.ram.discard(start, len));
            reports.complete(chain.head, 0);
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.state.actual_pages = 0;
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::Bytes;

    use super::*;
    use crate::virtio::testing::Driver;

    #[test]
    fn only_the_listed_pages_are_freed() {
        let mut driver = Driver::new(|context| Ok(Balloon::new(context)));
        let ram = driver.context.ram.clone();
        let page = |number| GuestAddress(number * PAGE);
        (100..104).for_each(|number| ram.guest().write_obj(1u8, page(number)).unwrap());
        driver.call(0, &[103, u32::MAX, 100, 101].map(u32::to_le_bytes).concat(), 0);
        let first_bytes =
            [100, 101, 102, 103].map(|it| ram.guest().read_obj::<u8>(page(it)).unwrap());
        assert_eq!(first_bytes, [0, 0, 1, 0]);
        assert!(ram.take_discarded().runs().flatten().eq([100, 101, 103]));
    }
}
