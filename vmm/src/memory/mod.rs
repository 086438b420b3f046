//! The host mappings that a guest sees as physical memory.

mod ram;
mod window;

pub use ram::{GuestMemory, Ram};
pub use window::LayerWindow;

/// Lossless, since this crate is for x86-64 alone.
#[allow(clippy::cast_possible_truncation)]
pub const fn usize_from(value: u64) -> usize {
    const { assert!(usize::BITS == u64::BITS) };
    value as usize
}
