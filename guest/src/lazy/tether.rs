//! A guest's dependence on the layer server. It is kept as files in the guest's directory, so that
//! it holds while no daemon runs, and so that a failure is on record before the workload meets it.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use dsec_agent::context::Context;
use dsec_layerfs::Digest;
use dsec_protocol::{Error, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{LayerServer, Session};
use crate::cell::Cell;
use crate::{IntoCallError, OpenLayer};

/// Holds [`Terms`].
const TERMS: &str = "lazy-layers";

/// Holds the cause. If the disk is too full for that, [`TERMS`] is renamed to it.
const FAILED_READ: &str = "failed-read";

/// For how long a guest has waited for the shared store, in all.
#[derive(Default)]
pub struct Waits(watch::Sender<Duration>);

impl Waits {
    pub fn add(&self, time: Duration) {
        self.0.send_modify(|total| *total += time);
    }

    pub fn subscribe(&self) -> watch::Receiver<Duration> {
        self.0.subscribe()
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Terms {
    server: u64,
    pub layers: Vec<Digest>,
    /// A VMM learns of every failed read that its guest has needed. A container's reads through a
    /// loop device are made by the kernel, and any of those that fails may be its own.
    pub sees_failures: bool,
}

impl Terms {
    pub fn read(guest: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(guest.join(TERMS)).ok()?).ok()
    }
}

/// Marks the guest in this directory as damaged, unless it is already.
pub(super) fn record_failure(guest: &Path, cause: &str) {
    let path = guest.join(FAILED_READ);
    if !path.exists() && fs::write(&path, cause).is_err() {
        let _ = fs::rename(guest.join(TERMS), path);
    }
}

#[derive(Clone)]
pub struct Tether {
    server: Option<Arc<Session>>,
    failed_read: PathBuf,
}

impl Tether {
    /// That of a guest that is about to start on `layers`, if any of them is served.
    pub fn tie(cell: &Cell, layers: &[&OpenLayer], sees_failures: bool) -> Result<Option<Self>> {
        let served = || layers.iter().filter(|layer| layer.server.is_some());
        // If they come from two servers, one of those has ended.
        let Some(server) =
            served().min_by_key(|it| it.is_served()).and_then(|it| it.server.clone())
        else {
            return Ok(None);
        };
        let layers = served().map(|layer| layer.digest).collect();
        let terms = Terms { server: server.instance(), layers, sees_failures };
        let json = serde_json::to_vec(&terms).map_err(io::Error::other);
        json.and_then(|json| fs::write(cell.directory.join(TERMS), json))
            .cannot("record the sandbox's layers")
            .or_fail()?;
        Ok(Some(Self::new(cell, &terms, Some(server))))
    }

    /// That of a guest that an earlier daemon started.
    pub fn adopt(cell: &Cell, server: &LayerServer) -> Option<Self> {
        let failed_read = cell.directory.join(FAILED_READ);
        let Some(terms) = Terms::read(&cell.directory) else {
            return failed_read.exists().then_some(Self { server: None, failed_read });
        };
        let server = server.running().filter(|server| server.instance() == terms.server);
        let waits = terms.layers.iter().filter_map(|it| server.as_ref()?.earlier_waits.get(it));
        cell.waits.add(waits.max().copied().unwrap_or_default());
        Some(Self::new(cell, &terms, server))
    }

    fn new(cell: &Cell, terms: &Terms, server: Option<Arc<Session>>) -> Self {
        server.as_ref().inspect(|server| server.follow(&terms.layers, &cell.waits));
        Self { server, failed_read: cell.directory.join(FAILED_READ) }
    }

    /// Fails if the guest may have met a read that failed.
    pub fn check(&self) -> Result<()> {
        let cause = match fs::read_to_string(&self.failed_read) {
            Ok(cause) if cause.is_empty() || cause.starts_with('{') => {
                "a read has failed".to_owned()
            }
            Ok(cause) => cause,
            Err(error) if error.kind() != io::ErrorKind::NotFound => error.to_string(),
            Err(_) if self.server.as_ref().is_some_and(|server| server.is_alive()) => return Ok(()),
            Err(_) => "the layer server has ended".to_owned(),
        };
        Err(Error::platform(format!("cannot read its image: {cause}")))
    }
}
