//! Memory as a file with holes for its zeros.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::error::Context;
use crate::{CHUNK, PAGE_SIZE, Result};

/// Writes `ram` to the empty file `to`, leaving holes for pages of zeros.
///
/// It calls only `ftruncate` and `pwrite`, so a jailed VMM can use it. Memory that was never written
/// reads as the kernel's one page of zeros, and so is not allocated here.
pub fn write_sparse(ram: &[u8], to: &File) -> Result<()> {
    write_runs(ram, to).context("write the guest's memory")
}

fn write_runs(ram: &[u8], to: &File) -> io::Result<()> {
    static ZEROS: [u8; PAGE_SIZE] = [0; PAGE_SIZE];
    to.set_len(ram.len() as u64)?;
    let mut unwritten = 0;
    for (start, page) in (0..).step_by(PAGE_SIZE).zip(ram.chunks(PAGE_SIZE)) {
        if page == &ZEROS[..page.len()] {
            to.write_all_at(&ram[unwritten..start], unwritten as u64)?;
            unwritten = start + page.len();
        }
    }
    to.write_all_at(&ram[unwritten..], unwritten as u64)
}

/// The first offset at or after `offset` that is not in a hole.
pub(crate) fn next_data(file: &File, offset: u64) -> io::Result<Option<u64>> {
    match seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => Ok(None),
        found => Ok(Some(found?)),
    }
}

/// Where each chunk starts that is not wholly a hole, in the first `size` bytes of `file`.
pub(crate) fn chunks_with_data(file: &File, size: u64) -> io::Result<Vec<u64>> {
    let (mut starts, mut from) = (Vec::new(), 0);
    while let Some(data) = next_data(file, from)?.filter(|data| *data < size) {
        let start = data / CHUNK * CHUNK;
        starts.push(start);
        from = start + CHUNK;
    }
    Ok(starts)
}

/// The chunk at `start` of a file of `size` bytes. Only the last may be short.
pub(crate) fn read_chunk(file: &File, size: u64, start: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; crate::to_usize(CHUNK.min(size - start))];
    file.read_exact_at(&mut bytes, start)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;
    use crate::{PAGE, to_usize};

    #[test]
    fn only_pages_with_data_take_space() {
        let size = 4 * CHUNK + PAGE;
        let mut ram = vec![0; to_usize(size)];
        for offset in [0, PAGE, 3 * CHUNK - 1, size - 1] {
            ram[to_usize(offset)] = 1;
        }
        let file = File::from(memfd_create("ram", MemfdFlags::CLOEXEC).unwrap());
        write_sparse(&ram, &file).unwrap();

        assert_eq!(io::read_to_string(&file).unwrap().as_bytes(), ram);
        assert_eq!(file.metadata().unwrap().blocks() * 512, 4 * PAGE);
        assert_eq!(chunks_with_data(&file, size).unwrap(), [0, 2 * CHUNK, 4 * CHUNK]);
    }
}
