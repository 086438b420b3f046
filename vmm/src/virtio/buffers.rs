//! Pieces of guest memory, used from front to back as one run of bytes.

use std::collections::VecDeque;

use vm_memory::bitmap::{AtomicBitmap, BS, Bitmap};
use vm_memory::{GuestAddress, GuestMemoryBackend, VolatileSlice};

use crate::memory::Ram;

type Slice<'a> = VolatileSlice<'a, BS<'a, AtomicBitmap>>;

/// The buffers were shorter than what was to be read or written. None of them was used.
#[derive(Debug)]
pub struct TooShort;

pub struct Buffers {
    ram: Ram,
    /// Each lies in RAM and is not empty.
    pieces: VecDeque<(GuestAddress, usize)>,
    len: usize,
}

impl Buffers {
    pub fn new(ram: Ram) -> Self {
        Self { ram, pieces: VecDeque::new(), len: 0 }
    }

    /// Refuses a piece that is not all RAM.
    pub fn push(&mut self, start: GuestAddress, len: usize) -> Option<()> {
        if len > 0 {
            self.ram.guest().get_slice(start, len).ok()?;
            self.pieces.push_back((start, len));
            self.len += len;
        }
        Some(())
    }

    /// The bytes not yet used.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn ram(&self) -> &Ram {
        &self.ram
    }

    pub fn pieces(&self) -> impl Iterator<Item = (GuestAddress, usize)> {
        self.pieces.iter().copied()
    }

    /// The next `len` bytes, or as many as there are, without using them up.
    pub fn peek(&self, mut len: usize) -> impl Iterator<Item = Slice<'_>> {
        self.pieces().map_while(move |(start, available)| {
            let taken = available.min(len);
            len -= taken;
            self.ram.guest().get_slice(start, taken).ok().filter(|_| taken > 0)
        })
    }

    pub fn skip(&mut self, mut len: usize) {
        while let Some((start, available)) = self.pieces.front_mut().filter(|_| len > 0) {
            let taken = len.min(*available);
            start.0 += taken as u64;
            *available -= taken;
            if *available == 0 {
                self.pieces.pop_front();
            }
            len -= taken;
            self.len -= taken;
        }
    }

    /// Records the next `len` bytes as written, for the host's kernel to fill unseen by vm-memory.
    pub fn mark_written(&self, len: usize) {
        self.peek(len).for_each(|slice| slice.bitmap().mark_dirty(0, slice.len()));
    }

    pub fn read(&mut self, into: &mut [u8]) -> Result<(), TooShort> {
        self.consume(into.len(), |slice, done| {
            slice.copy_to(&mut into[done..]);
        })
    }

    pub fn read_array<const LEN: usize>(&mut self) -> Result<[u8; LEN], TooShort> {
        let mut bytes = [0; LEN];
        self.read(&mut bytes).map(|()| bytes)
    }

    pub fn write(&mut self, from: &[u8]) -> Result<(), TooShort> {
        self.consume(from.len(), |slice, done| slice.copy_from(&from[done..]))
    }

    pub fn write_zeros(&mut self, len: usize) -> Result<(), TooShort> {
        const ZEROS: &[u8] = &[0; 4096];
        (0..len)
            .step_by(ZEROS.len())
            .try_for_each(|done| self.write(&ZEROS[..ZEROS.len().min(len - done)]))
    }

    /// Takes the last byte away, as buffers of its own.
    pub fn split_off_last_byte(&mut self) -> Option<Self> {
        let (start, len) = self.pieces.pop_back()?;
        self.len -= len;
        self.push(start, len - 1)?;
        let mut last = Self::new(self.ram.clone());
        last.push(GuestAddress(start.0 + len as u64 - 1), 1)?;
        Some(last)
    }

    /// Calls `copy` with each slice of the next `len` bytes, and the count of those before it.
    fn consume(
        &mut self,
        len: usize,
        mut copy: impl FnMut(&Slice<'_>, usize),
    ) -> Result<(), TooShort> {
        if len > self.len {
            return Err(TooShort);
        }
        let mut done = 0;
        for slice in self.peek(len) {
            copy(&slice, done);
            done += slice.len();
        }
        self.skip(len);
        Ok(())
    }
}
