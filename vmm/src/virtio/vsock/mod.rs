//! The socket device. Each connection to a Unix listener on the host becomes a stream to one port
//! of the guest. The guest cannot connect to anything.
//!
//! Streams do not survive a restore. The specification's transport reset event would say so, but it
//! travels on its own queue, and Linux may act on it after it has accepted a new stream, and close
//! that too. So each old stream gets a reset packet instead, which is ordered before anything new,
//! and a guest that had none has nothing to do.

mod connection;
mod packet;
mod switch;

use std::os::unix::net::UnixListener;

pub use switch::VsockState;

use super::{Context, Device, Model, Virtqueue};
use crate::device_thread::Wake;
use crate::{HostError, StateError};
use packet::{GUEST_CID, Header};
use switch::Switch;

pub struct Vsock {
    switch: Switch,
}

impl Vsock {
    pub fn new(context: &Context, listener: UnixListener, port: u32) -> Result<Self, HostError> {
        Ok(Self { switch: Switch::new(context.poller.clone(), listener, port)? })
    }

    pub fn save(&self) -> VsockState {
        self.switch.save()
    }

    pub fn restore(&mut self, state: &VsockState) -> Result<(), StateError> {
        self.switch.restore(state)
    }

    fn take_from_guest(&mut self, queue: &mut Virtqueue) {
        while let Some(mut chain) = queue.pop() {
            if let Some(header) = Header::read(&mut chain.readable) {
                self.switch.receive(&header, &mut chain.readable);
            }
            queue.complete(chain.head, 0);
        }
    }

    fn give_to_guest(&mut self, queue: &mut Virtqueue) {
        while self.switch.has_packet()
            && let Some(mut chain) = queue.pop()
        {
            let room = chain.writable.len();
            // A buffer with no room for a payload could never make progress.
            if room > Header::LEN {
                self.switch.send(&mut chain.writable);
            }
            queue.complete(chain.head, room - chain.writable.len());
        }
    }
}

impl Device for Vsock {
    fn model(&self) -> Model {
        Model { id: 19, features: 0, queues: 3, busy: true }
    }

    fn config(&self) -> Vec<u8> {
        GUEST_CID.to_le_bytes().to_vec()
    }

    fn wake(&mut self, wake: &Wake) {
        self.switch.wake(wake);
    }

    fn work(&mut self, queues: &mut [Virtqueue]) -> Result<(), HostError> {
        let [to_guest, from_guest, _events] = queues else { return Ok(()) };
        self.take_from_guest(from_guest);
        self.switch.flush();
        // Streams that end make room for new ones, which have a packet to send in their turn.
        loop {
            self.give_to_guest(to_guest);
            if !self.switch.accept() {
                return Ok(());
            }
        }
    }

    fn reset(&mut self) {
        self.switch.close_all();
    }
}

#[cfg(test)]
mod tests;
