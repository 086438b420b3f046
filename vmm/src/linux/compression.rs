//! The formats that distributions pack kernels and modules in.

use std::io::{self, ErrorKind, Write};

use super::ELF_MAGIC;

const XZ_MAGIC: &[u8] = b"\xfd7zXZ\0";
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const LZ4_LEGACY_MAGIC: &[u8] = b"\x02\x21\x4c\x18";
const LZ4_LEGACY_BLOCK: usize = 8 << 20;

/// Writes the ELF file that `packed` is or holds.
///
/// Only one stream is read, because the kernel's build puts the unpacked length after it.
pub fn unpack(packed: &[u8], to: &mut impl Write) -> io::Result<()> {
    if packed.starts_with(ELF_MAGIC) {
        to.write_all(packed)?;
    } else if packed.starts_with(XZ_MAGIC) {
        io::copy(&mut liblzma::bufread::XzDecoder::new(packed), to)?;
    } else if packed.starts_with(ZSTD_MAGIC) {
        io::copy(&mut zstd::Decoder::with_buffer(packed)?.single_frame(), to)?;
    } else if packed.starts_with(GZIP_MAGIC) {
        io::copy(&mut flate2::bufread::GzDecoder::new(packed), to)?;
    } else if let Some(blocks) = packed.strip_prefix(LZ4_LEGACY_MAGIC) {
        unpack_lz4_blocks(blocks, to)?;
    } else {
        return Err(io::Error::new(
            ErrorKind::InvalidData,
            "not packed with xz, zstd, gzip or lz4",
        ));
    }
    to.flush()
}

fn unpack_lz4_blocks(mut blocks: &[u8], to: &mut impl Write) -> io::Result<()> {
    let mut unpacked = vec![0; LZ4_LEGACY_BLOCK];
    // The format has no end mark. A length with nothing after it is the kernel's trailer.
    while let Some((length, rest @ [_, ..])) = blocks.split_first_chunk() {
        let length = u32::from_le_bytes(*length) as usize;
        let (block, rest) = rest.split_at_checked(length).ok_or(ErrorKind::UnexpectedEof)?;
        let length = lz4_flex::block::decompress_into(block, &mut unpacked)
            .map_err(|error| io::Error::new(ErrorKind::InvalidData, error.to_string()))?;
        to.write_all(&unpacked[..length])?;
        blocks = rest;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn elf() -> Vec<u8> {
        [ELF_MAGIC, &b"kernel text ".repeat(1000)].concat()
    }

    fn packed_in_each_format() -> [Vec<u8>; 4] {
        let elf = elf();
        let (mut xz, mut gzip) = (Vec::new(), Vec::new());
        liblzma::bufread::XzEncoder::new(&elf[..], 1).read_to_end(&mut xz).unwrap();
        flate2::bufread::GzEncoder::new(&elf[..], <_>::default()).read_to_end(&mut gzip).unwrap();
        let mut lz4 = LZ4_LEGACY_MAGIC.to_vec();
        for block in elf.chunks(5000).map(lz4_flex::block::compress) {
            lz4.extend(u32::try_from(block.len()).unwrap().to_le_bytes());
            lz4.extend(block);
        }
        [xz, gzip, lz4, zstd::encode_all(&elf[..], 1).unwrap()]
    }

    #[test]
    fn each_format_unpacks_with_and_without_the_kernels_trailer() {
        for packed in packed_in_each_format() {
            for trailer in [&[][..], &12004_u32.to_le_bytes()] {
                let mut unpacked = Vec::new();
                unpack(&[&packed, trailer].concat(), &mut unpacked).unwrap();
                assert_eq!(unpacked, elf());
            }
        }
    }

    #[test]
    fn a_cut_stream_is_an_error() {
        for packed in packed_in_each_format() {
            assert!(unpack(&packed[..packed.len() - 10], &mut Vec::new()).is_err());
        }
    }

    #[test]
    fn an_unknown_format_names_the_known_ones() {
        let error = unpack(b"BZh91AY&SY", &mut Vec::new()).unwrap_err();
        assert!(error.to_string().contains("xz, zstd, gzip or lz4"));
    }
}
