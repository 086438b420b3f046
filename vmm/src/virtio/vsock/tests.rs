use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use tempfile::TempDir;

use super::connection::CAPACITY;
use super::packet::{Credit, NO_MORE_SENDING, Op, Ports};
use super::*;
use crate::virtio::testing::{Driver, reencode};

const PORT: u32 = 52;
const TO_GUEST: u16 = 0;
const FROM_GUEST: u16 = 1;

struct Guest {
    driver: Driver<Vsock>,
    directory: TempDir,
    credit: Credit,
}

impl Guest {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let listener = UnixListener::bind(directory.path().join("vsock")).unwrap();
        let mut driver = Driver::new(|context| Vsock::new(context, listener, PORT));
        (0..8).for_each(|_| driver.offer(TO_GUEST, &[], 4096));
        Self { driver, directory, credit: Credit { capacity: 1 << 20, consumed: 0 } }
    }

    fn dial(&self) -> UnixStream {
        UnixStream::connect(self.directory.path().join("vsock")).unwrap()
    }

    fn connect(&mut self) -> (UnixStream, Ports) {
        let host = self.dial();
        let ports = self.expect(Op::Request).ports;
        self.send(Header::new(ports, Op::Response), &[]);
        (host, ports)
    }

    fn send(&mut self, header: Header, payload: &[u8]) {
        let bytes = turn_round(Header { credit: self.credit, ..header }.to_bytes());
        self.driver.call(FROM_GUEST, &[&bytes, payload].concat(), 0);
    }

    fn send_data(&mut self, ports: Ports, payload: &[u8]) {
        let len = payload.len().try_into().unwrap();
        self.send(Header { len, ..Header::new(ports, Op::Data) }, payload);
    }

    fn receive(&mut self) -> Option<(Header, Vec<u8>)> {
        self.driver.run();
        let packet = turn_round(self.driver.take(TO_GUEST)?);
        self.driver.offer(TO_GUEST, &[], 4096);
        let mut scratch = crate::virtio::buffers::Buffers::new(self.driver.context.ram.clone());
        let at = vm_memory::GuestAddress(0);
        (0..2).for_each(|_| scratch.push(at, Header::LEN).unwrap());
        scratch.write(&packet[..Header::LEN]).unwrap();
        Some((Header::read(&mut scratch).unwrap(), packet[Header::LEN..].to_vec()))
    }

    fn expect(&mut self, op: Op) -> Header {
        let (header, _) = self.receive().expect("a packet");
        assert_eq!(header.op, op);
        header
    }
}

/// Swaps source and destination, so that the device's own codec serves the guest too.
fn turn_round(mut packet: Vec<u8>) -> Vec<u8> {
    packet[..16].rotate_left(8);
    packet[16..24].rotate_left(4);
    packet
}

fn read_to_end(mut stream: &UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn each_direction_closes_by_itself_after_its_data() {
    let mut guest = Guest::new();
    let (mut host, ports) = guest.connect();
    host.write_all(b"question").unwrap();
    host.shutdown(Shutdown::Write).unwrap();
    assert_eq!(guest.receive().unwrap().1, b"question");
    assert_eq!(guest.expect(Op::Shutdown).flags, NO_MORE_SENDING);

    guest.send_data(ports, b"answer");
    guest.send(Header { flags: NO_MORE_SENDING, ..Header::new(ports, Op::Shutdown) }, &[]);
    assert_eq!(read_to_end(&host), b"answer");
    guest.expect(Op::Reset);
}

#[test]
fn a_refused_connection_is_closed() {
    let mut guest = Guest::new();
    let host = guest.dial();
    let ports = guest.expect(Op::Request).ports;
    guest.send(Header::new(ports, Op::Reset), &[]);
    assert_eq!(read_to_end(&host), b"");
    assert!(guest.receive().is_none());
}

#[test]
fn the_guest_cannot_connect_to_the_host() {
    let mut guest = Guest::new();
    let ports = Ports { host: 80, guest: 4000 };
    guest.send(Header::new(ports, Op::Request), &[]);
    assert_eq!(guest.expect(Op::Reset).ports, ports);
}

#[test]
fn the_guest_gets_no_more_than_it_has_room_for() {
    let mut guest = Guest::new();
    guest.credit.capacity = 4;
    let (mut host, ports) = guest.connect();
    host.write_all(b"abcdef").unwrap();
    drop(host);
    assert_eq!(guest.receive().unwrap().1, b"abcd");
    while let Some((header, _)) = guest.receive() {
        assert_eq!(header.op, Op::Shutdown, "nothing but the news that nobody listens");
    }
    guest.credit.consumed = 4;
    guest.send(Header::new(ports, Op::CreditUpdate), &[]);
    assert_eq!(guest.receive().unwrap().1, b"ef");
    guest.expect(Op::Reset);
}

#[test]
fn a_guest_that_ignores_its_credit_loses_the_connection() {
    let mut guest = Guest::new();
    let (host, ports) = guest.connect();
    (0..64).for_each(|_| guest.send_data(ports, &[0; 64 << 10]));
    assert!(std::iter::from_fn(|| guest.receive()).any(|(header, _)| header.op == Op::Reset));
    assert!(read_to_end(&host).len() < 64 << 16);
}

#[test]
fn bytes_sent_before_a_reset_still_reach_a_slow_host() {
    let mut guest = Guest::new();
    let (mut host, ports) = guest.connect();
    let mut sent = 0;
    // Past the socket's own buffer, which shows in that no more credit comes.
    while sent == 0 || guest.receive().is_some_and(|(header, _)| header.credit.consumed == sent) {
        guest.send_data(ports, &[5; CAPACITY as usize / 2]);
        sent += CAPACITY / 2;
    }
    guest.send(Header::new(ports, Op::Reset), &[]);
    while sent > 0 {
        let len = host.read(&mut [0; 8192]).unwrap();
        assert_ne!(len, 0);
        sent -= u32::try_from(len).unwrap();
        guest.driver.run();
    }
    assert_eq!(read_to_end(&host), b"");
}

#[test]
fn a_restore_resets_old_streams_before_it_opens_new_ones() {
    let mut guest = Guest::new();
    let (_host, old) = guest.connect();
    let state = reencode(&guest.driver.transport.device.save());

    guest.directory = TempDir::new().unwrap();
    let listener = UnixListener::bind(guest.directory.path().join("vsock")).unwrap();
    let _early = guest.dial();
    guest.driver.restore(|context| Vsock::new(context, listener, PORT));
    guest.driver.transport.device.restore(&state).unwrap();
    assert_eq!(guest.expect(Op::Reset).ports, old);
    assert_ne!(guest.expect(Op::Request).ports, old);
}

#[test]
fn random_packets_harm_only_their_own_stream() {
    use Op::*;
    let mut random = fastrand::Rng::with_seed(1);
    let mut guest = Guest::new();
    let (mut bystander, quiet) = guest.connect();
    for _ in 0..200 {
        let (_host, ports) = guest.connect();
        for _ in 0..5 {
            let ops =
                [Invalid, Request, Response, Reset, Shutdown, Data, CreditUpdate, CreditRequest];
            let (op, flags) = (random.choice(ops).unwrap(), random.u32(..));
            let len = random.u32(..) >> random.u32(..32);
            guest.credit = Credit { capacity: random.u32(..), consumed: random.u32(..) };
            guest.send(Header { len, flags, ..Header::new(ports, op) }, &[0; 100]);
        }
        guest.send(Header::new(ports, Reset), &[]);
        while guest.receive().is_some() {}
    }
    guest.send_data(quiet, b"!");
    bystander.read_exact(&mut [0]).unwrap();
}
