//! The group that holds all guests of one state directory, beneath the daemon's own.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io};

use dsec_agent::context::Context;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use serde::{Deserialize, Serialize};

use super::hierarchy::Own;
use super::{Cgroup, write};

/// Says where the root is, since the next daemon may be started in another cgroup.
const RECORD: &str = "cgroup.json";
const RECORD_VERSION: u32 = 1;

/// Where v2 is mounted on a host that has only v1 mounted.
const OWN_MOUNT: &str = "cgroup2";

/// On v2 a group cannot both hold processes and pass controllers down. Those in the daemon's group
/// move to a child of this name, where all their limits still apply.
const LEAF: &str = "dsec-host";

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    root: Cgroup,
}

/// The root that an earlier daemon left, else a new one.
pub fn open_root(home: &Path) -> io::Result<Cgroup> {
    // A record can only be damaged by a crash of the host, which no cgroup survives.
    let record = fs::read(home.join(RECORD)).ok();
    if let Some(Record { root, .. }) = record.and_then(|json| serde_json::from_slice(&json).ok())
        && root.directories().iter().all(|path| path.exists())
    {
        return Ok(root);
    }

    let own = find_or_mount(home)?;
    own.check()?;
    let controllers: Vec<_> = own.wanted_on_v2().iter().map(|name| format!("+{name}")).collect();
    let unified = own.unified.ok_or_else(|| io::Error::other("this kernel has no cgroup v2"))?;
    let unified = unified.parent().filter(|_| unified.ends_with(LEAF)).unwrap_or(&unified);
    let name = format!("dsec-{:.12}", blake3::hash(home.as_os_str().as_bytes()).to_hex());
    let root = Cgroup { unified: unified.to_owned(), v1: own.v1 }.child(&name);

    let create = || {
        root.create()?;
        if !controllers.is_empty() {
            pass_down(unified, &controllers.join(" "))?;
            pass_down(&root.unified, &controllers.join(" "))?;
        }
        let json = serde_json::to_vec(&Record { version: RECORD_VERSION, root: root.clone() })?;
        fs::write(home.join(RECORD), json).cannot("record the daemon's cgroup")
    };
    create().inspect_err(|_| drop(close_root(&root, home)))?;
    Ok(root)
}

/// Undoes [`open_root`].
pub fn close_root(root: &Cgroup, home: &Path) -> io::Result<()> {
    root.destroy()?;
    if unmount(home.join(OWN_MOUNT), UnmountFlags::DETACH).is_ok() {
        fs::remove_dir(home.join(OWN_MOUNT))?;
    }
    fs::remove_file(home.join(RECORD))
}

fn find_or_mount(home: &Path) -> io::Result<Own> {
    let own = Own::find()?;
    if own.unified.is_some() {
        return Ok(own);
    }
    let point = home.join(OWN_MOUNT);
    fs::create_dir_all(&point)?;
    mount("cgroup2", &point, "cgroup2", MountFlags::empty(), None).cannot("mount cgroup v2")?;
    Own::find()
}

fn pass_down(group: &Path, controllers: &str) -> io::Result<()> {
    // Processes may fork while they are being moved.
    const TRIES: usize = 10;
    let enable = || write(&group.join("cgroup.subtree_control"), controllers);
    for _ in 0..TRIES {
        match enable() {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            result => return result,
        }
        fs::create_dir_all(group.join(LEAF))?;
        for pid in fs::read_to_string(group.join("cgroup.procs"))?.lines() {
            // One that has ended meanwhile needs no moving.
            let _ = write(&group.join(LEAF).join("cgroup.procs"), pid);
        }
    }
    enable()
}
