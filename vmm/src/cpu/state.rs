//! Saving and restoring one vCPU.

use kvm_bindings::{
    kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs,
    kvm_xsave,
};
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};

use super::msr::{self, Msr};
use crate::error::{HostError, Purpose};
use crate::{Error, StateError};

#[derive(Debug, Serialize, Deserialize)]
pub struct VcpuState {
    tsc_khz: u32,
    mp_state: kvm_mp_state,
    registers: kvm_regs,
    special_registers: kvm_sregs,
    xsave: kvm_xsave,
    xcrs: kvm_xcrs,
    debug_registers: kvm_debugregs,
    lapic: kvm_lapic_state,
    msrs: Vec<Msr>,
    events: kvm_vcpu_events,
}

impl VcpuState {
    pub(super) fn save(vcpu: &VcpuFd, msrs: &[u32]) -> Result<Self, HostError> {
        Ok(Self {
            tsc_khz: vcpu.get_tsc_khz().to("read a vCPU's clock rate")?,
            // Reading this makes KVM act on a pending INIT or start-up, which changes the rest.
            mp_state: vcpu.get_mp_state().to("save a vCPU's run state")?,
            registers: vcpu.get_regs().to("save a vCPU's registers")?,
            special_registers: vcpu.get_sregs().to("save a vCPU's special registers")?,
            xsave: vcpu.get_xsave().to("save a vCPU's vector registers")?,
            xcrs: vcpu.get_xcrs().to("save a vCPU's extended control registers")?,
            debug_registers: vcpu.get_debug_regs().to("save a vCPU's debug registers")?,
            // The registers before the APIC: a timer that expires in between then fires twice,
            // where the other order could lose it.
            msrs: msr::read(vcpu, msrs)?,
            lapic: vcpu.get_lapic().to("save a vCPU's APIC")?,
            events: vcpu.get_vcpu_events().to("save a vCPU's pending events")?,
        })
    }

    /// The order matters. Setting registers drops pending exceptions, so events come last. The
    /// special registers hold the APIC's base and mode, and the APIC holds the timer mode without
    /// which KVM ignores the deadline MSR.
    #[allow(unsafe_code)]
    pub(super) fn restore(&self, vcpu: &VcpuFd) -> Result<(), Error> {
        if vcpu.get_tsc_khz().to("read a vCPU's clock rate")? != self.tsc_khz {
            vcpu.set_tsc_khz(self.tsc_khz).map_err(|_| {
                StateError::Processor(format!("clock rate of {} kHz", self.tsc_khz))
            })?;
        }
        vcpu.set_mp_state(self.mp_state).to("restore a vCPU's run state")?;
        vcpu.set_regs(&self.registers).to("restore a vCPU's registers")?;
        vcpu.set_sregs(&self.special_registers).to("restore a vCPU's special registers")?;
        // SAFETY: KVM reads past the 4 KiB of `kvm_xsave` only in a process that has asked for
        // dynamic state such as AMX on behalf of its guests, which this one never does.
        unsafe { vcpu.set_xsave(&self.xsave) }.to("restore a vCPU's vector registers")?;
        vcpu.set_xcrs(&self.xcrs).to("restore a vCPU's extended control registers")?;
        vcpu.set_debug_regs(&self.debug_registers).to("restore a vCPU's debug registers")?;
        vcpu.set_lapic(&self.lapic).to("restore a vCPU's APIC")?;
        msr::write(vcpu, &self.msrs)?;
        Ok(vcpu.set_vcpu_events(&self.events).to("restore a vCPU's pending events")?)
    }
}
