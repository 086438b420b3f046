//! A real distribution kernel yields all that a guest boots from.

use std::io::Read;

use dsec_vmm::linux::Kernel;

fn kernel() -> Kernel {
    let path = std::env::var_os("DSEC_KERNEL").expect("DSEC_KERNEL is unset; use ./dev test");
    Kernel::at(path).expect("DSEC_KERNEL names a kernel")
}

#[test]
fn the_image_unpacks_to_the_release_that_its_header_names() {
    let kernel = kernel();
    let mut elf = Vec::new();
    kernel.elf().unwrap().read_to_end(&mut elf).unwrap();

    let banner = format!("Linux version {} ", kernel.release());
    assert!(elf.starts_with(b"\x7fELF"));
    assert!(elf.windows(banner.len()).any(|window| window == banner.as_bytes()));
}

#[test]
fn a_guests_drivers_come_after_what_they_need() {
    let wanted = ["ext4", "erofs", "virtio_pmem", "nd_pmem", "vmw_vsock_virtio_transport"];
    let modules = kernel().modules(&wanted).unwrap();
    let names: Vec<_> = modules.iter().map(|module| module.name.as_str()).collect();

    let position = |name| names.iter().position(|found| *found == name);
    assert!(position("vsock") < position("vmw_vsock_virtio_transport"), "{names:?}");
    assert!(position("libnvdimm") < position("nd_pmem"), "{names:?}");
    assert!(modules.iter().all(|module| module.bytes.starts_with(b"\x7fELF")));
}
