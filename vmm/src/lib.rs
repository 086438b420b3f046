//! DSec's KVM machine.
