//! The header of every vsock packet (virtio 1.2, section 5.10.6).

use serde::{Deserialize, Serialize};

use crate::virtio::buffers::Buffers;

const HOST_CID: u64 = 2;
/// Every guest has this address, since none can reach another.
pub const GUEST_CID: u64 = 3;
const STREAM: u16 = 1;

/// The flags of a shutdown: the sender will receive no more, or will send no more.
pub const NO_MORE_RECEIVING: u32 = 1;
pub const NO_MORE_SENDING: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Invalid = 0,
    Request = 1,
    Response = 2,
    Reset = 3,
    Shutdown = 4,
    Data = 5,
    CreditUpdate = 6,
    CreditRequest = 7,
}

/// The two ends of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ports {
    pub host: u32,
    pub guest: u32,
}

/// How much the sender of a packet can take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Credit {
    /// The size of its receive buffer.
    pub capacity: u32,
    /// The bytes that it has ever taken out of that buffer, modulo 2^32.
    pub consumed: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub ports: Ports,
    pub op: Op,
    pub len: u32,
    pub flags: u32,
    pub credit: Credit,
}

impl Header {
    pub const LEN: usize = 44;

    pub fn new(ports: Ports, op: Op) -> Self {
        Self { ports, op, len: 0, flags: 0, credit: Credit::default() }
    }

    /// Reads a packet from the guest, unless it is cut short or is not for the host.
    pub fn read(buffers: &mut Buffers) -> Option<Self> {
        use Op::*;
        let bytes: [u8; Self::LEN] = buffers.read_array().ok()?;
        let short = |at: usize| u16::from_le_bytes([bytes[at], bytes[at + 1]]);
        let word = |at| u32::from(short(at)) | u32::from(short(at + 2)) << 16;
        let long = |at| u64::from(word(at)) | u64::from(word(at + 4)) << 32;

        let ops = [Request, Response, Reset, Shutdown, Data, CreditUpdate, CreditRequest];
        let op = ops.into_iter().find(|&op| op as u16 == short(30) && short(28) == STREAM);
        ((long(0), long(8)) == (GUEST_CID, HOST_CID)).then(|| Self {
            ports: Ports { guest: word(16), host: word(20) },
            len: word(24),
            op: op.unwrap_or(Invalid),
            flags: word(32),
            credit: Credit { capacity: word(36), consumed: word(40) },
        })
    }

    /// Encodes a packet to the guest.
    pub fn to_bytes(self) -> Vec<u8> {
        [
            [HOST_CID, GUEST_CID].map(u64::to_le_bytes).as_flattened(),
            [self.ports.host, self.ports.guest, self.len].map(u32::to_le_bytes).as_flattened(),
            [STREAM, self.op as u16].map(u16::to_le_bytes).as_flattened(),
            [self.flags, self.credit.capacity, self.credit.consumed]
                .map(u32::to_le_bytes)
                .as_flattened(),
        ]
        .concat()
    }
}
