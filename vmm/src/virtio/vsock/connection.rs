//! One stream, between a Unix socket and a socket of the guest.
//!
//! Each direction has a bounded buffer, which is freed when it is empty, and ends by itself once
//! its bytes are delivered. When both have ended the connection is over.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown, send, shutdown};

use super::packet::{Credit, Header, NO_MORE_RECEIVING, NO_MORE_SENDING, Op, Ports};
use crate::memory::usize_from;
use crate::virtio::buffers::Buffers;

/// The most bytes that the guest may have sent and the host's socket not yet taken.
pub const CAPACITY: u32 = 256 << 10;
/// Credit is worth a packet of its own, and so an interrupt, once this much has built up.
const CREDIT_BATCH: u32 = CAPACITY / 4;
/// The guest's buffers hold a page each, and one read fills many.
const READ_SIZE: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    New,
    Requested,
    Established,
    /// The guest has forgotten the stream. Its last bytes may still be on their way to the host.
    ResetByGuest,
}

#[derive(Default)]
struct ToGuest {
    bytes: VecDeque<u8>,
    /// No more will be read from the socket.
    closed: bool,
    sent: u32,
    credit: Credit,
}

#[derive(Default)]
struct ToHost {
    bytes: VecDeque<u8>,
    /// No more will be taken from the guest.
    closed: bool,
    /// The host's reader has been given the end of the stream.
    told_host: bool,
    consumed: u32,
    /// The value of `consumed` that the guest last heard.
    announced: u32,
    credit_requested: bool,
}

pub struct Connection {
    socket: OwnedFd,
    ports: Ports,
    phase: Phase,
    /// Whether a call on the socket may get anywhere. Only changes are reported, so these remember.
    readable: bool,
    writable: bool,
    to_guest: ToGuest,
    to_host: ToHost,
    /// The directions that the guest knows to have ended, as the flags of our shutdown packets.
    known_ends: u32,
}

impl Connection {
    pub fn new(socket: OwnedFd, ports: Ports) -> Self {
        Self {
            socket,
            ports,
            phase: Phase::New,
            readable: true,
            writable: true,
            to_guest: ToGuest::default(),
            to_host: ToHost::default(),
            known_ends: 0,
        }
    }

    pub fn wake(&mut self, flags: EventFlags) {
        let hung_up = flags.intersects(EventFlags::HUP | EventFlags::ERR);
        self.readable |= hung_up || flags.contains(EventFlags::IN);
        self.writable |= flags.contains(EventFlags::OUT);
        if hung_up {
            self.give_up_on_host();
        }
    }

    /// Whether the guest has, or is about to get, a socket for this stream.
    pub fn is_known_to_guest(&self) -> bool {
        matches!(self.phase, Phase::Requested | Phase::Established)
    }

    pub fn is_over(&self) -> bool {
        self.ends() == NO_MORE_RECEIVING | NO_MORE_SENDING
    }

    /// The directions that have ended and are drained.
    fn ends(&self) -> u32 {
        let flag = |ended: bool, flag| if ended { flag } else { 0 };
        flag(self.to_host.closed && self.to_host.bytes.is_empty(), NO_MORE_RECEIVING)
            | flag(self.to_guest.closed && self.to_guest.bytes.is_empty(), NO_MORE_SENDING)
    }

    /// Takes a packet from the guest. One that breaks the protocol ends the connection.
    pub fn receive(&mut self, header: &Header, payload: &mut Buffers) {
        self.to_guest.credit = header.credit;
        match (self.phase, header.op) {
            (Phase::ResetByGuest, _) | (Phase::Established, Op::CreditUpdate) => {}
            (_, Op::Reset) => {
                self.phase = Phase::ResetByGuest;
                self.guest_shuts_down(NO_MORE_RECEIVING | NO_MORE_SENDING);
            }
            (Phase::Requested, Op::Response) => self.phase = Phase::Established,
            (Phase::Established, Op::Data) => {
                self.take_data(usize_from(header.len.into()), payload)
            }
            (Phase::Established, Op::Shutdown) => self.guest_shuts_down(header.flags),
            (Phase::Established, Op::CreditRequest) => self.to_host.credit_requested = true,
            _ => self.abort(),
        }
    }

    fn take_data(&mut self, len: usize, payload: &mut Buffers) {
        if self.to_host.closed {
            return;
        }
        if self.to_host.bytes.len() + len > usize_from(CAPACITY.into()) {
            return self.abort();
        }
        let mut bytes = vec![0; len];
        match payload.read(&mut bytes) {
            Ok(()) if self.to_host.bytes.is_empty() => self.to_host.bytes = bytes.into(),
            Ok(()) => self.to_host.bytes.extend(&bytes),
            Err(_) => self.abort(),
        }
    }

    fn guest_shuts_down(&mut self, flags: u32) {
        if flags & NO_MORE_RECEIVING != 0 {
            self.stop_reading();
            self.known_ends |= NO_MORE_SENDING;
        }
        if flags & NO_MORE_SENDING != 0 {
            self.to_host.closed = true;
            self.known_ends |= NO_MORE_RECEIVING;
        }
    }

    fn stop_reading(&mut self) {
        self.to_guest = ToGuest { closed: true, ..ToGuest::default() };
        // Shutting down a connected Unix socket cannot fail.
        let _ = shutdown(&self.socket, Shutdown::Read);
    }

    fn give_up_on_host(&mut self) {
        self.to_host.bytes = VecDeque::new();
        self.to_host.closed = true;
    }

    fn abort(&mut self) {
        self.stop_reading();
        self.give_up_on_host();
    }

    /// Writes to the host's socket as much as it takes.
    pub fn flush(&mut self) {
        while self.writable && !self.to_host.bytes.is_empty() {
            match send(&self.socket, self.to_host.bytes.as_slices().0, SendFlags::NOSIGNAL) {
                Ok(len) => {
                    discard_front(&mut self.to_host.bytes, len);
                    self.to_host.consumed = add_wrapping(self.to_host.consumed, len);
                }
                Err(Errno::AGAIN) => self.writable = false,
                Err(Errno::INTR) => {}
                Err(_) => self.give_up_on_host(),
            }
        }
        // Only once, since each shutdown wakes this side of the socket too.
        if self.ends() & NO_MORE_RECEIVING != 0 && !self.to_host.told_host {
            self.to_host.told_host = true;
            let _ = shutdown(&self.socket, Shutdown::Write);
        }
    }

    /// Reads from the host's socket, if all that was read before has gone to the guest.
    pub fn fill(&mut self) {
        while self.readable && !self.to_guest.closed && self.to_guest.bytes.is_empty() {
            let mut bytes = Vec::with_capacity(READ_SIZE);
            match rustix::io::read(&self.socket, spare_capacity(&mut bytes)) {
                Ok(1..) => self.to_guest.bytes = bytes.into(),
                Err(Errno::AGAIN) => self.readable = false,
                Err(Errno::INTR) => {}
                Ok(0) | Err(_) => self.to_guest.closed = true,
            }
        }
    }

    /// The bytes that the guest has room for. Whatever it claims, it gets no more than exist.
    fn sendable(&self) -> usize {
        let ToGuest { bytes, sent, credit, .. } = &self.to_guest;
        let room = credit.capacity.saturating_sub(sent.wrapping_sub(credit.consumed));
        bytes.len().min(usize_from(room.into()))
    }

    /// What should go to the guest next.
    pub fn next_op(&self) -> Option<Op> {
        let unannounced = self.to_host.consumed.wrapping_sub(self.to_host.announced);
        match self.phase {
            Phase::New => Some(Op::Request),
            Phase::Requested | Phase::ResetByGuest => None,
            Phase::Established if self.sendable() > 0 => Some(Op::Data),
            Phase::Established if self.ends() & !self.known_ends != 0 => Some(Op::Shutdown),
            Phase::Established => (self.to_host.credit_requested || unannounced >= CREDIT_BATCH)
                .then_some(Op::CreditUpdate),
        }
    }

    /// Writes the packet of `next_op` to a buffer that is longer than a header.
    pub fn send(&mut self, buffer: &mut Buffers) {
        let Some(op) = self.next_op() else { return };
        let mut header = Header::new(self.ports, op);
        header.credit = Credit { capacity: CAPACITY, consumed: self.to_host.consumed };
        self.to_host.announced = self.to_host.consumed;
        self.to_host.credit_requested = false;
        let mut len = 0;
        match op {
            Op::Request => self.phase = Phase::Requested,
            Op::Data => len = self.sendable().min(buffer.len() - Header::LEN),
            Op::Shutdown => {
                header.flags = self.ends() & !self.known_ends;
                self.known_ends |= header.flags;
            }
            _ => {}
        }
        header.len = add_wrapping(0, len);
        let payload = &self.to_guest.bytes.make_contiguous()[..len];
        if buffer.write(&header.to_bytes()).and_then(|()| buffer.write(payload)).is_err() {
            return self.abort();
        }
        discard_front(&mut self.to_guest.bytes, len);
        self.to_guest.sent = add_wrapping(self.to_guest.sent, len);
    }
}

fn discard_front(bytes: &mut VecDeque<u8>, len: usize) {
    bytes.drain(..len);
    if bytes.is_empty() {
        *bytes = VecDeque::new();
    }
}

/// The protocol counts bytes modulo 2^32.
#[allow(clippy::cast_possible_truncation)]
fn add_wrapping(count: u32, len: usize) -> u32 {
    count.wrapping_add(len as u32)
}
