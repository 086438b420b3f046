//! Finding the data in a file with holes.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::PAGE;

/// The first offset at or after `offset` that is not in a hole.
pub fn next_data(file: &File, offset: u64) -> io::Result<Option<u64>> {
    match seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => Ok(None),
        found => Ok(Some(found?)),
    }
}

/// The runs of pages in the ascending `ranges` that are not wholly in a hole.
pub fn data_in(
    file: &File,
    ranges: impl IntoIterator<Item = Range<u64>>,
) -> io::Result<Vec<Range<u64>>> {
    // Finding the end of an extent takes as long as it is, so each is looked up once.
    let (mut found, mut extent) = (Vec::new(), 0..0);
    for mut range in ranges {
        while !range.is_empty() {
            if extent.end <= range.start {
                let Some(data) = next_data(file, range.start)? else { return Ok(found) };
                let hole = seek(file, SeekFrom::Hole(data))?.max(data + 1);
                extent = data / PAGE * PAGE..hole.next_multiple_of(PAGE);
            }
            found.extend(Some(crate::ranges::overlap(&range, &extent)).filter(|it| !it.is_empty()));
            range.start = extent.end;
        }
    }
    Ok(found)
}
