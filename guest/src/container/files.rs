//! A container's checkpoints, which hold its files: one layer of all that it has changed.

use std::sync::Arc;

use dsec_agent::context::Context;
use dsec_agent::rootfs;
use dsec_layerfs::overlay::{Index, Known, Upper};
use dsec_layerfs::{Digest, Store};
use dsec_protocol::{ByteSize, Error, Result};
use dsec_snapshot::{DiskReader, Revision, Snapshot};
use rustix::fs::{Mode, OFlags, fstatvfs, openat};
use rustix::mount::MountAttrFlags;

use super::loop_device::LoopNumber;
use crate::cell::Cell;
use crate::checkpoint::{Checkpoint, Checkpoints};
use crate::origin::Origin;
use crate::{IntoCallError, sys};

/// What a container's next checkpoint builds on.
pub struct Lineage {
    /// What it was restored from. A container that has outlived that can run, but not be saved.
    pub base: Result<Arc<Origin>>,
    /// Its last checkpoint, and what that has of its files.
    latest: Option<(Arc<Origin>, Known)>,
}

impl Lineage {
    pub fn new(base: Result<Arc<Origin>>) -> Self {
        Self { base, latest: None }
    }

    /// That of a container which started on its image alone.
    pub fn afresh() -> Self {
        Self::new(Snapshot::blank(0).or_fail().map(|blank| Arc::new(Origin::new("", blank, None))))
    }

    /// Saves the files on the disk `device` of the frozen container in `cell`.
    pub fn checkpoint(
        &mut self,
        (cell, device): (&Cell, LoopNumber),
        layers: &[Digest],
        checkpoints: &Checkpoints,
        captured: Box<dyn FnOnce()>,
    ) -> Result<Checkpoint> {
        let (base, store) = (self.base.clone()?, checkpoints.store());
        // Taken, so that after a failure the next checkpoint starts from the base and loses nothing.
        let (parent, known) =
            self.latest.take().unwrap_or_else(|| (base.clone(), Known::default()));
        cell.cgroup.workload().await_frozen().or_fail()?;
        let (upper, disk_size) = open_upper(cell, device).or_fail()?;
        let scan = upper.scan(&known, &cell.directory).or_fail()?;
        captured();

        let draft = scan
            .lay_out(index(&base.snapshot, store)?, &index(&parent.snapshot, store)?)
            .or_fail()?;
        let mut revision = Revision::new(&parent.snapshot, store, &cell.directory);
        draft.write_to(|offset, bytes| revision.write(offset, bytes)).or_fail()?;
        let snapshot = revision.finish(draft.size(), draft.kept(), layers).or_fail()?;
        // A restored container has a blank disk, so each generation could add a full one.
        if snapshot.data_bytes() > disk_size.0 {
            return Err(Error::invalid(format!(
                "with those that it was restored with, the sandbox's files take {}, and its disk \
                 holds {disk_size}; remove some",
                ByteSize(snapshot.data_bytes())
            )));
        }
        let checkpoint = checkpoints.add(snapshot, parent)?;
        self.latest = Some((checkpoint.0.clone(), draft.into_known()));
        Ok(checkpoint)
    }
}

/// Mounts the disk a second time, which gives the same file system. Also returns its size.
pub fn open_upper(cell: &Cell, device: LoopNumber) -> std::io::Result<(Upper<'static>, ByteSize)> {
    let attributes = MountAttrFlags::MOUNT_ATTR_RDONLY | MountAttrFlags::MOUNT_ATTR_NOATIME;
    let disk = rootfs::detached("ext4", &[&format!("source={}", device.path())], attributes)?;
    // Once a container has ended, its device may be another's.
    if cell.process()?.has_exited() {
        return Err(std::io::Error::other("it has ended"));
    }
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = openat(&disk, "upper", flags, Mode::empty()).cannot("open its files")?;
    let space = fstatvfs(&disk)?;
    let first_id = super::first_id(device)?;
    let upper = Upper { directory, first_id, is_being_written: &sys::is_open_for_writing };
    Ok((upper, ByteSize(space.f_blocks * space.f_frsize)))
}

fn index(snapshot: &Snapshot, store: &Store) -> Result<Index> {
    if snapshot.layout().disk_size() == 0 {
        return Ok(Index::default());
    }
    let mut layer = DiskReader::new(snapshot, store);
    Index::read(|offset, into| layer.read_at(offset, into)).or_fail()
}
