//! A split virtqueue as devices use it: checked requests in, a bounded number at a time.

use serde::{Deserialize, Serialize};
use virtio_queue::{DescriptorChain, Queue, QueueT};

use super::buffers::Buffers;
use crate::StateError;
use crate::memory::{GuestMemory, Ram, usize_from};

/// The most entries in a queue, and the most descriptors in a request.
pub const MAX_SIZE: u16 = 128;
pub const NO_VECTOR: u16 = 0xffff;

/// Names a request when it is handed back.
#[derive(Clone, Copy)]
pub struct Head(u16);

/// One request from the driver.
pub struct Chain {
    pub head: Head,
    pub readable: Buffers,
    pub writable: Buffers,
}

pub struct Virtqueue {
    /// The transport lets the driver set these two up.
    pub(super) ring: Queue,
    pub(super) vector: u16,
    ram: Ram,
    /// Requests left in this turn. A guest that refills a queue as fast as it empties would
    /// otherwise keep the device thread for ever.
    budget: u16,
    has_news: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueState {
    #[serde(with = "RingState")]
    ring: virtio_queue::QueueState,
    vector: u16,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "virtio_queue::QueueState")]
struct RingState {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

impl Virtqueue {
    pub fn new(ram: Ram) -> Self {
        let ring = Queue::new(MAX_SIZE).expect("the size is a small power of two");
        Self { ring, vector: NO_VECTOR, ram, budget: 0, has_news: false }
    }

    /// The next well-formed request. Others are handed straight back.
    ///
    /// Finding none is what asks the driver to ring the doorbell for the next. Until then it stays
    /// quiet, so a device that stops early must have another reason to come back.
    pub fn pop(&mut self) -> Option<Chain> {
        let memory = self.ram.clone();
        while self.ring.ready() && self.budget > 0 {
            let descriptors = self.ring.pop_descriptor_chain(memory.guest()).or_else(|| {
                let raced = self.ring.enable_notification(memory.guest()).ok()?;
                raced.then(|| self.ring.pop_descriptor_chain(memory.guest()))?
            })?;
            self.budget -= 1;
            let head = Head(descriptors.head_index());
            match self.check(head, descriptors) {
                Some(chain) => return Some(chain),
                None => self.complete(head, 0),
            }
        }
        None
    }

    fn check(&self, head: Head, descriptors: DescriptorChain<&GuestMemory>) -> Option<Chain> {
        let (mut readable, mut writable) =
            (Buffers::new(self.ram.clone()), Buffers::new(self.ram.clone()));
        // The iterator ends without a word at a loop or a broken link.
        let mut is_whole = false;
        for descriptor in descriptors.take(MAX_SIZE.into()) {
            let buffers = if descriptor.is_write_only() { &mut writable } else { &mut readable };
            buffers.push(descriptor.addr(), usize_from(descriptor.len().into()))?;
            is_whole = !descriptor.has_next();
        }
        is_whole.then_some(Chain { head, readable, writable })
    }

    /// Hands a request back, with the number of bytes that were written to it.
    pub fn complete(&mut self, head: Head, written: usize) {
        let written = u32::try_from(written).unwrap_or(u32::MAX);
        // A driver that gave a bad head or ring address only deprives itself of the answer.
        self.has_news |=
            self.ring.ready() && self.ring.add_used(self.ram.guest(), head.0, written).is_ok();
    }

    pub(super) fn begin_turn(&mut self) {
        self.budget = 2 * MAX_SIZE;
    }

    pub(super) fn was_cut_short(&self) -> bool {
        self.budget == 0
    }

    /// Whether the driver wants an interrupt for the completions since the last call.
    pub(super) fn needs_interrupt(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
            && self.ring.needs_notification(self.ram.guest()).unwrap_or(false)
    }

    pub(super) fn reset(&mut self) {
        *self = Self::new(self.ram.clone());
    }

    pub(super) fn save(&self) -> QueueState {
        QueueState { ring: self.ring.state(), vector: self.vector }
    }

    /// The ring's addresses need no check here, since every access checks them.
    pub(super) fn restore(&mut self, state: &QueueState) -> Result<(), StateError> {
        let ring = Queue::try_from(state.ring).ok().filter(|ring| ring.max_size() == MAX_SIZE);
        self.ring = ring.ok_or(StateError::Invalid("virtqueue"))?;
        self.vector = state.vector;
        Ok(())
    }
}
