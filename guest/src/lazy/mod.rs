//! Layers that are not all on this host. Each is a FUSE file, which containers mount and VMMs map.
//!
//! One process for each state directory, the *layer server*, answers the reads of those files. It
//! outlives the daemon, as sandboxes do, and ends once it has neither a daemon nor an open file.
//!
//! - `client`: the daemon's side.
//! - `tether`: what a guest must know to trust its results.
//! - `server`, `files`: the process, and its file system.
//! - `readers`: which layers are being waited for, and whom a failed read has damaged.

mod client;
mod files;
mod readers;
mod server;
mod tether;

use std::time::Duration;

pub use client::{LayerServer, Session};
use dsec_layerfs::Digest;
use serde::{Deserialize, Serialize};
pub use server::layer_server_main;
pub use tether::{Tether, Waits};

/// Run under this name, the executable must call [`layer_server_main`].
pub const LAYER_SERVER_NAME: &str = "dsec-layers";

/// In the state directory. No longer than the daemon's, whose path is known to fit an address.
const SOCKET: &str = "layer.sock";

/// Starts each connection. A server outlives its daemon, so these messages may only grow.
#[derive(Serialize, Deserialize)]
enum Request {
    /// Answered by a [`Greeting`], and then by a [`Waited`] now and then.
    Attend,
    /// Answered by the name of a file, or by an error. The file stays while it is open, or while
    /// this connection is.
    Offer { wanted: Wanted, prefetch: bool },
}

#[derive(Serialize, Deserialize)]
pub enum Wanted {
    Layer(Digest),
    /// The files of a container, by the name of their snapshot.
    Snapshot(String),
}

/// Carries the root of the file system, which is mounted nowhere.
#[derive(Serialize, Deserialize)]
struct Greeting {
    pid: i32,
    /// Tells this server from any other that has had the socket.
    instance: u64,
    store: Option<String>,
    /// The waits for each layer while no daemon was there.
    unreported: Vec<(Digest, Duration)>,
}

/// Guests share cached pages, so any guest on these layers may have waited, also behind another's read.
#[derive(Serialize, Deserialize)]
struct Waited {
    layers: Vec<Digest>,
    time: Duration,
}
