//! Model-specific registers.

use std::io;
use std::ops::RangeInclusive;

use kvm_bindings::{KVM_MAX_MSR_ENTRIES, Msrs, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd};
use serde::{Deserialize, Serialize};

use crate::error::{HostError, Purpose};
use crate::{Error, StateError};

const MISC_ENABLE: u32 = 0x1a0;
const DEBUG_CONTROL: u32 = 0x1d9;
const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
const TSC_DEADLINE: u32 = 0x6e0;

/// KVM emulates the memory type range registers, but leaves them off its list.
const MTRRS: [RangeInclusive<u32>; 5] = [
    0x200..=0x20f,
    0x250..=0x250,
    0x258..=0x259,
    0x268..=0x26f,
    MTRR_DEFAULT_TYPE..=MTRR_DEFAULT_TYPE,
];

const NOT_STATE: [RangeInclusive<u32>; 4] = [
    // kvmclock's first interface, which aliases the second.
    0x11..=0x12,
    // A write to its wall clock register is a command, which overwrites guest memory.
    0x4b56_4d00..=0x4b56_4d00,
    // VMX and Hyper-V, which the guest is not offered.
    0x480..=0x493,
    0x4000_0000..=0x4000_01ff,
];

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Msr {
    index: u32,
    value: u64,
}

/// The registers to save, in the order to restore them.
pub fn worth_saving(kvm: &Kvm) -> Result<Vec<u32>, HostError> {
    let listed = kvm.get_msr_index_list().to("list KVM's model-specific registers")?;
    let mut indices = listed.as_slice().to_vec();
    indices.retain(|index| !NOT_STATE.iter().any(|range| range.contains(index)));
    indices.extend(MTRRS.into_iter().flatten());
    // KVM turns the deadline into a timer as it is set, by the time stamp counter of that moment.
    indices.sort_by_key(|&index| index == TSC_DEADLINE);
    Ok(indices)
}

pub fn set_as_firmware_would(vcpu: &VcpuFd) -> Result<(), Error> {
    const FAST_STRINGS: u64 = 1;
    const ENABLED_WRITE_BACK: u64 = 1 << 11 | 6;
    let misc = read(vcpu, &[MISC_ENABLE])?.first().map_or(0, |msr| msr.value);
    let misc = Msr { index: MISC_ENABLE, value: misc | FAST_STRINGS };
    write(vcpu, &[misc, Msr { index: MTRR_DEFAULT_TYPE, value: ENABLED_WRITE_BACK }])
}

/// Leaves out the registers that this vCPU's model does not have.
pub fn read(vcpu: &VcpuFd, mut indices: &[u32]) -> Result<Vec<Msr>, HostError> {
    let mut found = Vec::new();
    while !indices.is_empty() {
        let mut batch = batch(indices.iter().map(|&index| Msr { index, value: 0 }))?;
        let done = vcpu.get_msrs(&mut batch).to("read model-specific registers")?;
        let entries = batch.as_slice();
        found.extend(entries[..done].iter().map(|it| Msr { index: it.index, value: it.data }));
        indices = &indices[entries.len().min(done + 1)..];
    }
    // It starts as zero, and some KVMs complain in the host's log of every write to it.
    found.retain(|msr| (msr.index, msr.value) != (DEBUG_CONTROL, 0));
    Ok(found)
}

/// KVM stops at the first register that it refuses and reports success, with a shorter count.
pub fn write(vcpu: &VcpuFd, mut msrs: &[Msr]) -> Result<(), Error> {
    while !msrs.is_empty() {
        let batch = batch(msrs.iter().copied())?;
        let mut done = vcpu.set_msrs(&batch).to("write model-specific registers")?;
        if let Some(refused) = batch.as_slice().get(done) {
            // Some can be read but never written. That is harmless if there was nothing to change.
            let current = read(vcpu, &[refused.index])?.first().map_or(0, |msr| msr.value);
            if current != refused.data {
                let what = format!("value {:#x} in MSR {:#x}", refused.data, refused.index);
                return Err(StateError::Processor(what).into());
            }
            done += 1;
        }
        msrs = &msrs[done..];
    }
    Ok(())
}

/// As many of `msrs` as one call takes.
fn batch(msrs: impl Iterator<Item = Msr>) -> Result<Msrs, HostError> {
    let entries: Vec<_> = msrs
        .take(KVM_MAX_MSR_ENTRIES - 1)
        .map(|msr| kvm_msr_entry { index: msr.index, data: msr.value, ..Default::default() })
        .collect();
    Msrs::from_entries(&entries).map_err(io::Error::other).to("batch model-specific registers")
}
