//! Clones load only what they touch, and share it.

use std::sync::Arc;
use std::{fs, thread};

use crate::fixture::{CHUNK, Host, LONG_ZEROS, PAGE, SHORT_ZEROS, SIZE};

#[test]
fn only_the_chunk_that_is_touched_is_loaded() {
    let host = Host::new();
    let (pager, pool) = host.start_pager();
    let vmm = host.restore(&pool);
    let served = vmm.served_by(&pager, &pool);
    assert_eq!(pool.resident_bytes(), 0);

    assert_eq!(vmm.read_in_kernel(CHUNK + PAGE).unwrap(), host.ram[CHUNK + PAGE..][..PAGE]);
    assert!(vmm.bytes()[CHUNK..2 * CHUNK] == host.ram[CHUNK..2 * CHUNK]);
    assert_eq!((pool.resident_bytes(), served.registration.faults()), (CHUNK as u64, 1));
}

#[test]
fn a_second_clone_costs_no_fault_and_no_memory() {
    let host = Host::new();
    let (pager, pool) = host.start_pager();
    let (first, second) = (host.restore(&pool), host.restore(&pool));
    let served = [&first, &second].map(|vmm| vmm.served_by(&pager, &pool));

    assert!(first.bytes() == host.ram && second.bytes() == host.ram);
    assert_eq!(served[1].registration.faults(), 0);
    assert_eq!(pool.resident_bytes(), (SIZE - LONG_ZEROS.len()) as u64);
    assert!(Arc::ptr_eq(&pool, &pager.pool(&host.snapshot).unwrap()));
}

#[test]
fn writes_are_private() {
    let host = Host::new();
    let (pager, pool) = host.start_pager();
    let (mut writer, sibling) = (host.restore(&pool), host.restore(&pool));
    let _served = [&writer, &sibling].map(|vmm| vmm.served_by(&pager, &pool));

    let mut expected = host.ram.clone();
    for offset in [0, SHORT_ZEROS.start, LONG_ZEROS.start, SIZE - 1] {
        expected[offset] ^= 0xff;
        writer.write(offset, expected[offset]);
    }
    assert!(writer.bytes() == expected);
    assert!(sibling.bytes() == host.ram);
}

#[test]
fn long_runs_of_zeros_need_no_pager() {
    let host = Host::new();
    let (_pager, pool) = host.start_pager();
    assert!(host.restore(&pool).bytes()[LONG_ZEROS] == host.ram[LONG_ZEROS]);
    assert_eq!(pool.resident_bytes(), 0);
}

#[test]
fn clones_that_race_for_the_same_chunks_all_read_the_right_bytes() {
    let host = Host::new();
    let (pager, pool) = host.start_pager();
    let vmms: Vec<_> = (0..8).map(|_| host.restore(&pool)).collect();
    let _served: Vec<_> = vmms.iter().map(|vmm| vmm.served_by(&pager, &pool)).collect();

    thread::scope(|scope| {
        for vmm in &vmms {
            let pages = || vmm.bytes().chunks(PAGE).zip(host.ram.chunks(PAGE));
            scope.spawn(move || assert!(pages().all(|(got, saved)| got == saved)));
            scope.spawn(move || assert!(pages().rev().all(|(got, saved)| got == saved)));
        }
    });
}

#[test]
fn trimming_frees_a_pool_once_no_clone_maps_it() {
    let host = Host::new();
    let (pager, pool) = host.start_pager();
    // The second round shows that an emptied pool fills again.
    for _ in 0..2 {
        let vmm = host.restore(&pool);
        let served = vmm.served_by(&pager, &pool);
        assert!(vmm.bytes() == host.ram);
        assert_eq!(pager.trim().unwrap(), 0);

        drop((vmm, served));
        assert_eq!(pager.trim().unwrap(), (SIZE - LONG_ZEROS.len()) as u64);
        assert_eq!(pool.resident_bytes(), 0);
    }
    assert_eq!(fs::read_dir(host.pool_dir()).unwrap().count(), 1);
}
