//! The same work on many items, on several threads.

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

use crate::Result;

/// For work that waits on a shared store.
pub const REQUESTS: usize = 16;

/// For work that computes: enough to keep a disk busy, and few enough to leave the host to its
/// sandboxes.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get).min(8)
}

/// The results are in the order of `items`. After a failure no further item is begun.
pub fn map<T: Sync, R: Send>(
    items: &[T],
    threads: usize,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let take_turns = || -> Result<Vec<(usize, R)>> {
        let indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        (indexes.map_while(|index| Some((index, items.get(index)?))))
            .map(|(index, item)| Ok((index, work(item)?)))
            .collect::<Result<_>>()
            .inspect_err(|_| next.store(items.len(), Ordering::Relaxed))
    };
    thread::scope(|scope| {
        // A thread that cannot start only leaves more for this one.
        let others: Vec<_> = (1..threads.min(items.len()))
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, take_turns).ok())
            .collect();
        let mut results = take_turns()?;
        for other in others {
            results.extend(other.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?);
        }
        results.sort_unstable_by_key(|(index, _)| *index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    })
}
