//! Hashes and compresses a finished layer on several cores.

use std::num::NonZero;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

use super::Cancel;
use crate::erofs::Output;
use crate::error::Context;
use crate::{Blob, CHUNK_SIZE, Extent, Result, Transaction};

/// Enough to keep a disk busy, and few enough to leave the host to its sandboxes.
const MAX_THREADS: usize = 8;

pub fn add_chunks(transaction: &Transaction, layer: &Output, cancel: Cancel) -> Result<Blob> {
    let next = AtomicUsize::new(0);
    let work = || -> Result<Vec<Extent>> {
        let mut buffer = vec![0; CHUNK_SIZE];
        let mut extents = Vec::new();
        while let Some(range) = layer.chunks.get(next.fetch_add(1, Ordering::Relaxed)) {
            cancel.check()?;
            let len = usize::try_from(range.end - range.start).unwrap_or(CHUNK_SIZE);
            let chunk = &mut buffer[..len];
            layer.file.read_exact_at(chunk, range.start).context("read", &layer.path)?;
            extents.extend(transaction.add_chunk(range.start, chunk)?);
        }
        Ok(extents)
    };

    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
    thread::scope(|scope| {
        // A thread that cannot start only leaves more for this one.
        let others: Vec<_> = (1..threads)
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok())
            .collect();
        let mut extents = work()?;
        for other in others {
            extents.extend(other.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?);
        }
        extents.sort_unstable_by_key(|extent| extent.offset);
        Ok(Blob { size: layer.size, extents })
    })
}
