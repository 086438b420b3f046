use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use super::request::{DISCARD, FLUSH, READ, WRITE};
use super::*;
use crate::memory::usize_from;
use crate::virtio::testing::{Driver, restored};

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

#[test]
fn a_restored_disk_is_the_snapshots_until_the_guest_changes_it() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut model = vec![0; 64 * 4096];
    random.fill(&mut model);
    let disk = file(&[]);
    let mut driver = Driver::on(restored(&model), |context| Block::writable(context, &disk));
    assert_eq!(disk.metadata().unwrap().blocks(), 0);

    for _ in 0..60 {
        let (sector, sectors) = (random.u64(..490), random.u64(1..20));
        let part = &mut model[usize_from(sector * SECTOR)..][..usize_from(sectors * SECTOR)];
        let change = if random.bool() {
            random.fill(part);
            request(WRITE, sector, part)
        } else {
            part.fill(0);
            discard(sector, sectors)
        };
        assert_eq!(driver.call(0, &change, 1), [OK]);
        let changed = driver.transport.device.take_changes();
        assert!(changed.runs().flatten().eq(sector / 8..(sector + sectors).div_ceil(8)));
        let read = driver.call(0, &request(READ, 1, &[]), 511 * 512 + 1);
        assert!(read == [&model[512..], &[OK]].concat());
    }
}

#[test]
fn what_a_disk_gains_at_a_restore_comes_from_its_file() {
    let disk = file(&[2; 8192]);
    let mut driver = Driver::on(restored(&[1; 4096]), |context| Block::writable(context, &disk));
    let expected = [&[1; 4096][..], &[2; 4096], &[OK]].concat();
    assert_eq!(driver.call(0, &request(READ, 0, &[]), 8193), expected);
    assert!(driver.transport.device.take_changes().runs().flatten().eq([1]));
}

#[test]
fn memory_that_the_kernel_fills_counts_as_written() {
    let disk = file(&[1; 5 * 4096]);
    let mut driver = Driver::new(|context| Block::writable(context, &disk));
    driver.offer(0, &request(READ, 0, &[]), 5 * 4096 + 1);
    driver.context.ram.take_written(&mut PageSet::default());
    driver.run();
    let mut written = PageSet::default();
    driver.context.ram.take_written(&mut written);
    assert_eq!(written.runs().collect::<Vec<_>>(), [1..2, 256..262], "the ring and the buffer");
}
