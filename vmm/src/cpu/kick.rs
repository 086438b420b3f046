//! Making a vCPU thread return from `KVM_RUN`.
//!
//! A signal interrupts a thread that is in the call, and `immediate_exit` catches one that is just
//! about to make it.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU8, Ordering};

use kvm_ioctls::VcpuFd;
use libc::{c_int, c_void, siginfo_t};
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler, unblock_signal};

use crate::error::{HostError, Purpose};

pub fn install_handler() -> Result<(), HostError> {
    extern "C" fn interrupt_only(_: c_int, _: *mut siginfo_t, _: *mut c_void) {}
    register_signal_handler(SIGRTMIN(), interrupt_only).to("install the vCPUs' signal handler")?;
    // New threads inherit the mask, which the parent process may have left in any state.
    unblock_signal(SIGRTMIN())
        .map_err(|error| std::io::Error::other(error.to_string()))
        .to("unblock the vCPUs' signal")
}

#[derive(Clone, Copy)]
pub struct Kicker {
    thread: libc::pthread_t,
    immediate_exit: *mut u8,
}

// SAFETY: the pointer is only used atomically, and `for_this_thread` vouches for its lifetime.
unsafe impl Send for Kicker {}

impl Kicker {
    /// # Safety
    ///
    /// The kicker may be used only while both `vcpu` and the calling thread live.
    pub unsafe fn for_this_thread(vcpu: &mut VcpuFd) -> Self {
        // SAFETY: `pthread_self` has no preconditions.
        let thread = unsafe { libc::pthread_self() };
        Self { thread, immediate_exit: &raw mut vcpu.get_kvm_run().immediate_exit }
    }

    pub fn kick(&self) {
        self.immediate_exit().store(1, Ordering::SeqCst);
        // SAFETY: the thread lives, as `for_this_thread` requires.
        unsafe { libc::pthread_kill(self.thread, SIGRTMIN()) };
    }

    pub fn rearm(&self) {
        self.immediate_exit().store(0, Ordering::SeqCst);
    }

    fn immediate_exit(&self) -> &AtomicU8 {
        // SAFETY: the byte is in the vCPU's mapping, which lives, and only KVM reads it otherwise.
        unsafe { AtomicU8::from_ptr(self.immediate_exit) }
    }
}
