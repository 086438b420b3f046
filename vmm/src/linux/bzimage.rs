//! The header of a bzImage, as the Linux x86 boot protocol defines it.

use std::ffi::CStr;

use super::field;

const SECTOR: usize = 512;
const SETUP_SECTORS: usize = 0x1f1;
const MAGIC: usize = 0x202;
const KERNEL_VERSION: usize = 0x20e;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

/// The header and the version string lie within this many bytes of the start.
pub const SETUP_LIMIT: u64 = 64 << 10;

/// Where in a bzImage the compressed ELF kernel lies.
#[derive(Clone, Copy, Debug)]
pub struct Payload {
    pub offset: u64,
    pub length: u64,
}

/// The release and payload of the bzImage that starts with `setup`, or `None` if it isn't one.
pub fn parse(setup: &[u8]) -> Option<(String, Payload)> {
    if field(setup, MAGIC)? != *b"HdrS" {
        return None;
    }
    let version = SECTOR + usize::from(u16::from_le_bytes(field(setup, KERNEL_VERSION)?));
    let version = CStr::from_bytes_until_nul(setup.get(version..)?).ok()?.to_str().ok()?;
    let release = version.split_whitespace().next()?.to_owned();

    let word = |offset| field(setup, offset).map(u32::from_le_bytes).map(u64::from);
    let setup_length = (1 + u64::from(*setup.get(SETUP_SECTORS)?)) * SECTOR as u64;
    let offset = setup_length + word(PAYLOAD_OFFSET)?;
    Some((release, Payload { offset, length: word(PAYLOAD_LENGTH)? }))
}

/// A bzImage with no code in it.
#[cfg(test)]
pub fn wrap(release: &str, payload: &[u8]) -> Vec<u8> {
    let mut image = vec![0; 3 * SECTOR + 16];
    let mut put = |at: usize, bytes: &[u8]| image[at..][..bytes.len()].copy_from_slice(bytes);
    put(SETUP_SECTORS, &[2]);
    put(MAGIC, b"HdrS");
    put(KERNEL_VERSION, &0x200_u16.to_le_bytes());
    put(PAYLOAD_OFFSET, &16_u32.to_le_bytes());
    put(PAYLOAD_LENGTH, &u32::try_from(payload.len()).unwrap().to_le_bytes());
    put(2 * SECTOR, format!("{release} (builder) #1 SMP").as_bytes());
    [&image, payload, b"the decompressor"].concat()
}
