//! The table of connections: accepts them, routes packets to them, and gives each its turn.

use std::collections::{BTreeMap, VecDeque};
use std::os::unix::net::UnixListener;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::packet::{Header, Op, Ports};
use crate::StateError;
use crate::device_thread::{Poller, Wake};
use crate::error::{HostError, Purpose};
use crate::virtio::buffers::Buffers;

/// Further connections wait in the listener's backlog.
pub const MAX_CONNECTIONS: usize = 1024;
const LISTENER_KEY: u32 = 1;
/// A connection's host port is also its key in the poller. The last port means "any" to Linux.
const HOST_PORTS: std::ops::Range<u32> = 1024..u32::MAX;

pub struct Switch {
    poller: Poller,
    listener: UnixListener,
    listener_ready: bool,
    guest_port: u32,
    next_port: u32,
    /// By host port.
    connections: BTreeMap<u32, Connection>,
    /// The host ports of connections that may have something to do, in the order of their turns.
    active: VecDeque<u32>,
    /// Streams that the guest must be told do not exist.
    resets: VecDeque<Ports>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct VsockState {
    next_port: u32,
    /// Every stream that the guest believes in.
    streams: Vec<Ports>,
}

impl Switch {
    pub fn new(poller: Poller, listener: UnixListener, guest_port: u32) -> Result<Self, HostError> {
        listener.set_nonblocking(true).to("set up the vsock listener")?;
        poller.watch(&listener, LISTENER_KEY, EventFlags::IN)?;
        Ok(Self {
            poller,
            listener,
            listener_ready: false,
            guest_port,
            next_port: HOST_PORTS.start,
            connections: BTreeMap::new(),
            active: VecDeque::new(),
            resets: VecDeque::new(),
        })
    }

    pub fn wake(&mut self, wake: &Wake) {
        if wake.key == LISTENER_KEY {
            self.listener_ready = true;
        } else if let Some(connection) = self.connections.get_mut(&wake.key) {
            connection.wake(wake.flags);
            self.activate(wake.key);
        }
    }

    fn activate(&mut self, port: u32) {
        if !self.active.contains(&port) {
            self.active.push_back(port);
        }
    }

    fn ports(&self, host: u32) -> Ports {
        Ports { host, guest: self.guest_port }
    }

    /// Takes one waiting connection, and says whether it did.
    pub fn accept(&mut self) -> bool {
        // Unsent resets count, or a guest that takes no packets could make them pile up.
        if !self.listener_ready || self.connections.len() + self.resets.len() >= MAX_CONNECTIONS {
            return false;
        }
        let socket = match accept_with(&self.listener, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC)
        {
            Ok(socket) => socket,
            Err(error) => {
                // When out of descriptors, try again on the next turn, which a close will bring.
                self.listener_ready = error != Errno::AGAIN;
                return false;
            }
        };
        let port = self.unused_port();
        if self.poller.watch(&socket, port, EventFlags::IN | EventFlags::OUT).is_ok() {
            self.connections.insert(port, Connection::new(socket, self.ports(port)));
            self.activate(port);
        }
        true
    }

    /// Ports go round, so that a late packet of one stream is not taken for the next one's.
    fn unused_port(&mut self) -> u32 {
        loop {
            let port = self.next_port;
            self.next_port = if port + 1 == HOST_PORTS.end { HOST_PORTS.start } else { port + 1 };
            if !self.connections.contains_key(&port) {
                return port;
            }
        }
    }

    /// Routes a packet from the guest.
    pub fn receive(&mut self, header: &Header, payload: &mut Buffers) {
        let Ports { host, guest } = header.ports;
        if let Some(connection) =
            self.connections.get_mut(&host).filter(|_| guest == self.guest_port)
        {
            connection.receive(header, payload);
            self.activate(host);
        } else if header.op != Op::Reset && self.resets.len() < MAX_CONNECTIONS {
            self.resets.push_back(header.ports);
        }
    }

    /// Moves the guest's bytes on to the host, which must not depend on the guest's taking packets.
    pub fn flush(&mut self) {
        for port in self.active.clone() {
            self.connections.entry(port).and_modify(Connection::flush);
            self.remove_if_over(port);
        }
    }

    fn remove_if_over(&mut self, port: u32) {
        if self.connections.get(&port).is_some_and(Connection::is_over) {
            self.active.retain(|&other| other != port);
            // Linux still lets its socket's owner read what arrived before a reset.
            if self.connections.remove(&port).is_some_and(|ended| ended.is_known_to_guest()) {
                self.resets.push_back(self.ports(port));
            }
        }
    }

    /// Finds something for `send`, setting aside the connections that have nothing.
    pub fn has_packet(&mut self) -> bool {
        while self.resets.is_empty()
            && let Some(&port) = self.active.front()
        {
            self.connections.entry(port).and_modify(Connection::fill);
            match self.connections.get(&port) {
                Some(connection) if connection.is_over() => self.remove_if_over(port),
                Some(connection) if connection.next_op().is_some() => return true,
                _ => drop(self.active.pop_front()),
            }
        }
        !self.resets.is_empty()
    }

    /// Writes the packet that `has_packet` found to a buffer that is longer than a header.
    pub fn send(&mut self, buffer: &mut Buffers) {
        if let Some(ports) = self.resets.pop_front() {
            // The buffer is long enough.
            let _ = buffer.write(&Header::new(ports, Op::Reset).to_bytes());
        } else if let Some(port) = self.active.pop_front() {
            self.connections.entry(port).and_modify(|connection| connection.send(buffer));
            self.active.push_back(port);
        }
    }

    pub fn close_all(&mut self) {
        self.connections.clear();
        self.active.clear();
        self.resets.clear();
    }

    pub fn save(&self) -> VsockState {
        let open = self.connections.iter().filter(|(_, connection)| connection.is_known_to_guest());
        let open = open.map(|(&port, _)| self.ports(port));
        let streams = self.resets.iter().copied().chain(open).collect();
        VsockState { next_port: self.next_port, streams }
    }

    pub fn restore(&mut self, state: &VsockState) -> Result<(), StateError> {
        if !HOST_PORTS.contains(&state.next_port) || state.streams.len() > 2 * MAX_CONNECTIONS {
            return Err(StateError::Invalid("table of vsock streams"));
        }
        self.next_port = state.next_port;
        self.resets = state.streams.iter().copied().collect();
        Ok(())
    }
}
