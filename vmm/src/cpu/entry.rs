//! The registers with which the PVH boot protocol enters a kernel.

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;

use crate::error::{HostError, Purpose};

#[derive(Clone, Copy)]
pub struct KernelEntry {
    pub instruction: u64,
    pub start_info: u64,
}

const CR0_PROTECTED_MODE: u64 = 1;
const RFLAGS_ALWAYS_SET: u64 = 1 << 1;
const SEGMENT_CODE: u8 = 0xb;
const SEGMENT_DATA: u8 = 0x3;
const SEGMENT_BUSY_TSS: u8 = 0xb;

impl KernelEntry {
    /// 32-bit protected mode, flat segments, no paging. No descriptor table is needed, since the
    /// kernel loads its own before it touches a segment register.
    pub(super) fn apply(self, vcpu: &VcpuFd) -> Result<(), HostError> {
        let segment = |selector, type_, limit| kvm_segment {
            selector,
            type_,
            limit,
            present: 1,
            ..Default::default()
        };
        let flat =
            |selector, kind| kvm_segment { s: 1, db: 1, g: 1, ..segment(selector, kind, u32::MAX) };

        let mut special = vcpu.get_sregs().to("read the boot processor's registers")?;
        special.cs = flat(0x08, SEGMENT_CODE);
        [special.ds, special.es, special.ss] = [flat(0x10, SEGMENT_DATA); 3];
        special.tr = segment(0x18, SEGMENT_BUSY_TSS, 0x67);
        special.cr0 = CR0_PROTECTED_MODE;
        vcpu.set_sregs(&special).to("put the boot processor in protected mode")?;

        let general = kvm_regs {
            rip: self.instruction,
            rbx: self.start_info,
            rflags: RFLAGS_ALWAYS_SET,
            ..Default::default()
        };
        vcpu.set_regs(&general).to("point the boot processor at the kernel")
    }
}
