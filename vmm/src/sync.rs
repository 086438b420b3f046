//! Locking that outlives a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poison: a thread that panics stops the machine, and the others must still wind down.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
