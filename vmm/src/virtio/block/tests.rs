use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use super::request::{DISCARD, FLUSH, READ, WRITE};
use super::*;
use crate::virtio::testing::Driver;

const OK: u8 = Status::Ok as u8;
const IO_ERROR: u8 = Status::IoError as u8;

fn file(content: &[u8]) -> File {
    let file = File::from(memfd_create("disk", MemfdFlags::ALLOW_SEALING).unwrap());
    file.write_all_at(content, 0).unwrap();
    file
}

fn request(kind: u32, sector: u64, data: &[u8]) -> Vec<u8> {
    [&u64::from(kind).to_le_bytes(), &sector.to_le_bytes(), data].concat()
}

fn discard(sector: u64, sectors: u64) -> Vec<u8> {
    request(DISCARD, 0, &[sector, sectors].map(u64::to_le_bytes).concat())
}

#[test]
fn writes_reach_the_file_and_discards_free_it() {
    let disk = file(&[0; 8192]);
    let mut driver = Driver::new(|context| Block::writable(context, &disk));
    assert_eq!(driver.call(0, &request(WRITE, 1, &[7; 512]), 1), [OK]);
    assert_eq!(driver.call(0, &request(FLUSH, 0, &[]), 1), [OK]);

    driver.restore(|context| Block::writable(context, &disk));
    assert_eq!(
        driver.call(0, &request(READ, 0, &[]), 1025),
        [&[0; 512][..], &[7; 512], &[OK]].concat()
    );
    assert_eq!(driver.call(0, &discard(0, 16), 1), [OK]);
    assert_eq!(disk.metadata().unwrap().blocks(), 0);
}

#[test]
fn more_requests_than_the_ring_holds_all_complete() {
    let disk = file(&[1; 512]);
    let mut driver = Driver::new(|context| Block::writable(context, &disk));
    (0..64).for_each(|_| driver.offer(0, &request(FLUSH, 0, &[]), 1));
    driver.run();
    assert_eq!(std::iter::from_fn(|| driver.take(0)).count(), 64);
}

#[test]
fn the_guests_mistakes_are_not_reported_as_the_hosts() {
    let disk = file(&[0; 4096]);
    let mut driver = Driver::new(|context| Block::writable(context, &disk));
    for mistake in [
        request(WRITE, 8, &[1; 512]),
        request(WRITE, u64::MAX, &[1; 512]),
        request(WRITE, 0, &[1; 100]),
        request(DISCARD, 0, &[]),
        discard(0, 0),
        discard(1, 8),
        vec![0; 15],
    ] {
        assert_eq!(driver.call(0, &mistake, 1), [IO_ERROR]);
    }
    assert_eq!(driver.call(0, &request(99, 0, &[]), 1), [Status::Unsupported as u8]);
    assert_eq!(driver.call(0, &request(READ, 0, &[]), 0), b"");
    assert_eq!(disk.metadata().unwrap().len(), 4096);
    assert!(driver.context.events.take().is_none());
}

#[test]
fn a_host_error_reaches_both_guest_and_embedder() {
    let disk = file(&[0; 512]);
    fcntl_add_seals(&disk, SealFlags::WRITE).unwrap();
    let mut driver = Driver::new(|context| Block::writable(context, &disk));
    assert_eq!(driver.call(0, &request(WRITE, 0, &[1; 512]), 1), [IO_ERROR]);
    let event = driver.context.events.take();
    assert!(matches!(event, Some(Event::DiskError { disk: Disk::Writable, .. })), "{event:?}");
}

#[test]
fn one_read_can_span_layers_and_the_zeros_around_them() {
    let mut driver = Driver::new(Block::for_layers);
    driver.transport.device.add_extent(&file(&[1; 100]), 512, 100).unwrap();
    driver.transport.device.add_extent(&file(&[2; 512]), 1024, 512).unwrap();
    let expected = [&[0; 512][..], &[1; 100], &[0; 412], &[2; 512], &[0; 512], &[OK]].concat();
    assert_eq!(driver.call(0, &request(READ, 0, &[]), 2049), expected);
    assert_eq!(driver.call(0, &request(WRITE, 2, &[9; 512]), 1), [IO_ERROR]);
}

#[test]
fn a_disk_may_grow_across_a_restore_but_not_shrink() {
    let context = crate::virtio::testing::context();
    let disk = Block::writable(&context, &file(&[0; 1024])).unwrap();
    assert_eq!(disk.has_grown_since(&disk.save()), Ok(false));
    assert_eq!(disk.has_grown_since(&BlockState { capacity: 512 }), Ok(true));
    assert!(disk.has_grown_since(&BlockState { capacity: 2048 }).is_err());
}
