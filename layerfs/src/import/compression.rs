//! Undoes whatever compression a stream has.

use std::io::{BufReader, Cursor, Read};

use bzip2::bufread::MultiBzDecoder;
use flate2::bufread::MultiGzDecoder;
use liblzma::bufread::XzDecoder;
use liblzma::stream::{CONCATENATED, Stream};

use crate::Result;
use crate::error::{damaged, unreadable};

const BUFFER_SIZE: usize = 128 << 10;

/// A decoder may use 2 GiB, which is what `zstd --long=31` needs.
const WINDOW_BITS: u32 = 31;

/// Goes by magic numbers, because names and media types are often wrong. Every decoder reads all
/// members of its stream, and checks their trailers, if it is read to the end.
pub fn decode<'a>(mut source: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    source.by_ref().take(6).read_to_end(&mut magic).map_err(unreadable)?;
    let source = BufReader::with_capacity(BUFFER_SIZE, Cursor::new(magic.clone()).chain(source));
    let decoder: Box<dyn Read> = match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(source)),
        // The second is a skippable frame, with which `pzstd` starts.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(source).map_err(unreadable)?;
            decoder.window_log_max(WINDOW_BITS).map_err(unreadable)?;
            Box::new(decoder)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0] => {
            let stream = Stream::new_stream_decoder(1 << WINDOW_BITS, CONCATENATED);
            Box::new(XzDecoder::new_stream(source, stream.map_err(damaged)?))
        }
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A'] => Box::new(MultiBzDecoder::new(source)),
        _ => return Ok(Box::new(source)),
    };
    Ok(Box::new(BufReader::with_capacity(BUFFER_SIZE, decoder)))
}
