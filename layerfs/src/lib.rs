//! Immutable content for sandboxes: a store of content-addressed chunks, and the images in it.
//!
//! Everything is a [`Blob`], a list of compressed chunks named by their hashes. An [`Image`] is a
//! stack of blobs that are EROFS file systems, ready for overlayfs. Other crates keep blobs of their
//! own under pins. Every call blocks, and all of them start at [`Store`].
//!
//! | Module | Its job |
//! |---|---|
//! | `digest`, `blob`, `image`, `error` | The values that callers see |
//! | `store` | The directory: transactions, verified reads, names, the layer cache, garbage collection |
//! | `import` | Reads directories, tars, OCI layouts and `docker save` archives, and feeds `build` |
//! | `host` | Picks the files of the built-in image, and feeds `build` |
//! | `build` | Sends each entry's content to `erofs` and its name to `tree`, then commits the layers |
//! | `tree` | Applies a layer to those below it, and says what overlayfs needs to show the result |
//! | [`overlay`] | What a container has changed, as one layer |
//! | `inode`, `erofs` | A file in memory, and on disk |
//! | [`limits`] | The bounds on an import |
//! | [`disk`] | Blank writable disks |

#![forbid(unsafe_code)]

mod blob;
mod build;
mod digest;
pub mod disk;
mod erofs;
mod error;
mod host;
mod image;
mod import;
mod inode;
pub mod limits;
pub mod overlay;
mod store;
mod tree;

pub use blob::{Blob, CHUNK_SIZE, Extent, MAX_CHUNK_SIZE};
pub use digest::Digest;
pub use disk::SparseDisk;
pub use error::{Error, ErrorKind, Result};
pub use image::{Image, ImageConfig, ImageName, Layer};
pub use store::{Store, Transaction};
