//! OCI digests, and streams that are checked against them.

use std::fmt;
use std::io::{self, Read};

use serde::Deserialize;
use sha2::digest::DynDigest;
use sha2::{Sha256, Sha512};

/// `sha256:HEX` or `sha512:HEX`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Checksum {
    algorithm: Algorithm,
    hex: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Algorithm {
    Sha256,
    Sha512,
}

impl Checksum {
    pub fn new(algorithm: &str, hex: &str) -> Option<Self> {
        let algorithm = match (algorithm, hex.len()) {
            ("sha256", 64) => Algorithm::Sha256,
            ("sha512", 128) => Algorithm::Sha512,
            _ => return None,
        };
        let is_hex = hex.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
        is_hex.then(|| Self { algorithm, hex: hex.to_owned() })
    }

    /// Where an OCI layout keeps the content.
    pub fn blob_path(&self) -> String {
        format!("blobs/{}", self.to_string().replace(':', "/"))
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.algorithm {
            Algorithm::Sha256 => write!(f, "sha256:{}", self.hex),
            Algorithm::Sha512 => write!(f, "sha512:{}", self.hex),
        }
    }
}

impl TryFrom<String> for Checksum {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let checksum = text.split_once(':').and_then(|(algorithm, hex)| Self::new(algorithm, hex));
        checksum.ok_or_else(|| format!("{text:?} is not a sha256 or sha512 digest"))
    }
}

/// Makes the end of `stream` an error, unless what came before it matches `checksum`.
pub fn verify<'a>(
    stream: Box<dyn Read + 'a>,
    checksum: Option<&Checksum>,
    path: &str,
) -> Box<dyn Read + 'a> {
    let Some(Checksum { algorithm, hex }) = checksum else { return stream };
    let hasher: Box<dyn DynDigest> = match algorithm {
        Algorithm::Sha256 => Box::<Sha256>::default(),
        Algorithm::Sha512 => Box::<Sha512>::default(),
    };
    Box::new(Verifier { stream, hasher, expected: hex.clone(), path: path.to_owned() })
}

struct Verifier<R> {
    stream: R,
    hasher: Box<dyn DynDigest>,
    expected: String,
    path: String,
}

impl<R: Read> Read for Verifier<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.stream.read(buffer)?;
        self.hasher.update(&buffer[..len]);
        if len == 0 && !buffer.is_empty() {
            let hash = self.hasher.box_clone().finalize();
            if hash.iter().map(|byte| format!("{byte:02x}")).collect::<String>() != self.expected {
                return Err(io::Error::other(format!("{} does not match its digest", self.path)));
            }
        }
        Ok(len)
    }
}
