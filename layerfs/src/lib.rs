//! DSec's chunk store, image import and EROFS layers.

#![forbid(unsafe_code)]

mod blob;
mod digest;
pub mod disk;
mod error;
mod image;
mod store;

pub use blob::{Blob, CHUNK_SIZE, Extent, MAX_CHUNK_SIZE};
pub use digest::Digest;
pub use disk::SparseDisk;
pub use error::{Error, ErrorKind, Result};
pub use image::{Image, ImageConfig, ImageName, Layer};
pub use store::{Store, Transaction};
