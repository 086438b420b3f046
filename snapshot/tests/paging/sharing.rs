//! Clones load only what they touch, and share it.

use std::{fs, thread};

use crate::fixture::{CHUNK, Host, LONG_ZEROS, PAGE, SHORT_ZEROS, SIZE};

#[test]
fn only_the_chunk_that_is_touched_is_loaded() {
    let host = Host::new();
    let (pager, backing) = host.start_pager();
    let vmm = host.restore(&backing);
    let served = vmm.served_by(&pager, &backing);
    assert_eq!(pager.resident_bytes(), 0);

    assert_eq!(vmm.read_in_kernel(CHUNK + PAGE).unwrap(), host.ram[CHUNK + PAGE..][..PAGE]);
    assert!(vmm.bytes()[CHUNK..2 * CHUNK] == host.ram[CHUNK..2 * CHUNK]);
    assert_eq!((pager.resident_bytes(), served.registration.faults()), (CHUNK as u64, 1));
}

#[test]
fn a_second_clone_costs_no_fault_and_no_memory() {
    let host = Host::new();
    let (pager, backing) = host.start_pager();
    let (first, second) = (host.restore(&backing), host.restore(&backing));
    let served = [&first, &second].map(|vmm| vmm.served_by(&pager, &backing));

    assert!(first.bytes() == host.ram && second.bytes() == host.ram);
    assert_eq!(served[1].registration.faults(), 0);
    assert_eq!(pager.resident_bytes(), (SIZE - LONG_ZEROS.len()) as u64);
}

#[test]
fn writes_are_private() {
    let host = Host::new();
    let (pager, backing) = host.start_pager();
    let (mut writer, sibling) = (host.restore(&backing), host.restore(&backing));
    let _served = [&writer, &sibling].map(|vmm| vmm.served_by(&pager, &backing));

    let mut expected = host.ram.clone();
    for offset in [0, SHORT_ZEROS.start, LONG_ZEROS.start, SIZE - 1] {
        expected[offset] ^= 0xff;
        writer.write(offset, &expected[offset..=offset]);
    }
    assert!(writer.bytes() == expected);
    assert!(sibling.bytes() == host.ram);
}

#[test]
fn long_runs_of_zeros_need_no_pager() {
    let host = Host::new();
    let (pager, backing) = host.start_pager();
    assert!(host.restore(&backing).bytes()[LONG_ZEROS] == host.ram[LONG_ZEROS]);
    assert_eq!(pager.resident_bytes(), 0);
}

#[test]
fn clones_that_race_for_the_same_chunks_all_read_the_right_bytes() {
    let host = Host::new();
    let (pager, backing) = host.start_pager();
    let vmms: Vec<_> = (0..8).map(|_| host.restore(&backing)).collect();
    let _served: Vec<_> = vmms.iter().map(|vmm| vmm.served_by(&pager, &backing)).collect();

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
    let (pager, backing) = host.start_pager();
    // The second round shows that an emptied pool fills again.
    for _ in 0..2 {
        let vmm = host.restore(&backing);
        let served = vmm.served_by(&pager, &backing);
        assert!(vmm.bytes() == host.ram);
        assert_eq!(pager.trim().unwrap(), 0);

        drop((vmm, served));
        assert_eq!(pager.trim().unwrap(), (SIZE - LONG_ZEROS.len()) as u64);
        assert_eq!(pager.resident_bytes(), 0);
    }
    assert_eq!(fs::read_dir(host.pool_dir()).unwrap().count(), 1);
}
