//! A page that cannot be had is an error, and never zeros.

use dsec_snapshot::{Error, Mapping, Userfault};

use crate::fixture::{CHUNK, Host, PAGE, SIZE, file_of};

#[test]
fn a_corrupt_chunk_fails_each_clone_that_needs_it() {
    let host = Host::new();
    host.damage(&host.ram[CHUNK..2 * CHUNK]);
    let (pager, backing) = host.start_pager();

    for _ in 0..2 {
        let vmm = host.restore(&backing);
        let served = vmm.served_by(&pager, &backing);
        assert!(vmm.read_in_kernel(CHUNK).is_err());
        assert!(matches!(served.failures.try_recv(), Ok(Error::Store(_))));
        assert_eq!(vmm.read_in_kernel(0).unwrap(), host.ram[..PAGE]);
    }
    assert_eq!(pager.resident_bytes(), CHUNK as u64);
}

#[test]
fn a_fault_outside_the_stated_memory_fails_the_clone() {
    let host = Host::new();
    let (pager, backing) = host.start_pager();
    let vmm = host.restore(&backing);

    for (base, offset) in [(vmm.base() + SIZE as u64, 0), (vmm.base() - SIZE as u64, PAGE)] {
        let served = vmm.served_at(base, &pager, &backing);
        assert!(vmm.read_in_kernel(offset).is_err());
        assert!(matches!(served.failures.try_recv(), Ok(Error::StrayFault(_))));
    }
    assert_eq!(pager.resident_bytes(), 0);
}

#[test]
fn an_impossible_base_or_another_kind_of_descriptor_is_refused() {
    let host = Host::new();
    let (pager, backing) = host.start_pager();
    let vmm = host.restore(&backing);

    for (descriptor, base) in [
        (vmm.descriptor(), vmm.base() + 1),
        (vmm.descriptor(), u64::MAX - 4095),
        (file_of(&[]).into(), vmm.base()),
    ] {
        assert!(pager.serve(backing.clone(), descriptor, base, drop).is_err());
    }
}

#[test]
fn a_descriptor_that_would_block_the_pager_fails_the_clone() {
    let host = Host::new();
    let (pager, backing) = host.start_pager();
    let vmm = host.restore(&backing);
    rustix::io::ioctl_fionbio(&vmm.userfault, false).unwrap();
    assert!(vmm.served_by(&pager, &backing).failures.recv().is_ok());
}

#[test]
fn a_pool_of_another_size_is_refused() {
    let host = Host::new();
    let userfault = Userfault::new().unwrap();
    let restored = Mapping::restore(host.snapshot.layout(), vec![file_of(&[0; PAGE])], &userfault);
    assert!(matches!(restored, Err(Error::BadLayout)));
}
