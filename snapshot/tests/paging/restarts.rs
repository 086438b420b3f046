//! A new pager takes over from one that died.

use std::os::unix::fs::FileExt;
use std::{fs, thread};

use dsec_snapshot::Pager;
use rustix::event::{PollFd, PollFlags, poll};

use crate::fixture::{CHUNK, Host, PAGE};

#[test]
fn a_fault_that_the_dead_pager_had_read_is_answered() {
    let host = Host::new();
    let vmm = host.restore(&host.start_pager().1);

    thread::scope(|scope| {
        let guest = scope.spawn(|| vmm.bytes() == host.ram);
        poll(&mut [PollFd::new(&vmm.userfault, PollFlags::IN)], None).unwrap();
        rustix::io::read(&vmm.userfault, &mut [0; 32]).unwrap();

        let (pager, backing) = host.start_pager();
        let _served = vmm.served_by(&pager, &backing);
        assert!(guest.join().unwrap());
    });
}

#[test]
fn the_pool_survives_even_a_trim_before_its_clone_is_adopted() {
    let host = Host::new();
    let (pager, backing) = host.start_pager();
    let vmm = host.restore(&backing);
    let served = vmm.served_by(&pager, &backing);
    vmm.read_in_kernel(0).unwrap();
    drop((served, backing, pager));

    let pager = Pager::open(host.store.clone(), &host.pool_dir()).unwrap();
    assert_eq!(pager.trim().unwrap(), 0);
    let backing = pager.attach(&host.snapshot).unwrap();
    assert_eq!(pager.resident_bytes(), CHUNK as u64);
    let _served = vmm.served_by(&pager, &backing);
    assert!(vmm.bytes() == host.ram);
}

#[test]
fn a_pool_that_nobody_came_back_for_is_removed() {
    let host = Host::new();
    drop(host.start_pager());
    Pager::open(host.store.clone(), &host.pool_dir()).unwrap().trim().unwrap();
    assert_eq!(fs::read_dir(host.pool_dir()).unwrap().count(), 0);
}

#[test]
fn a_half_filled_chunk_is_completed() {
    let host = Host::new();
    let (pager, backing) = host.start_pager();
    for page in [0, PAGE, 5 * PAGE] {
        host.pool_file().write_all_at(&host.ram[page..][..PAGE], page as u64).unwrap();
    }
    let vmm = host.restore(&backing);
    let _served = vmm.served_by(&pager, &backing);
    assert!(vmm.bytes() == host.ram);
}

#[test]
fn zeros_that_got_into_an_unattended_pool_are_discarded() {
    let host = Host::new();
    drop(host.start_pager());
    host.pool_file().write_all_at(&[0; PAGE], CHUNK as u64).unwrap();

    let (pager, backing) = host.start_pager();
    let vmm = host.restore(&backing);
    let _served = vmm.served_by(&pager, &backing);
    assert!(vmm.bytes() == host.ram);
}

#[test]
fn one_unmount_undoes_any_number_of_pagers() {
    let host = Host::new();
    drop((host.start_pager(), host.start_pager()));
    Pager::unmount(&host.pool_dir()).unwrap();
    fs::remove_dir(host.pool_dir()).unwrap();
}
