//! The file system that holds the pools.

use std::ffi::CStr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use rustix::fs::{FsWord, statfs};
use rustix::mount::{MountFlags, UnmountFlags};

use crate::error::Context;
use crate::{Error, Result};

const TMPFS_MAGIC: FsWord = 0x0102_1994;

/// A huge page would turn the holes around a chunk into zeros. That is why no other tmpfs will do.
const OPTIONS: &CStr = c"huge=never,mode=0700,size=100%";

pub fn mount(directory: &Path) -> Result<()> {
    let mount = || {
        fs::create_dir_all(directory)?;
        if !is_mounted(directory)? {
            let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
            rustix::mount::mount("dsec-pools", directory, "tmpfs", flags, OPTIONS)?;
        }
        Ok(())
    };
    mount().map_err(|cause| Error::Mount { path: directory.to_owned(), cause })
}

pub fn unmount(directory: &Path) -> Result<()> {
    const ACTION: &str = "unmount the memory pools";
    if directory.exists() && is_mounted(directory).context(ACTION)? {
        rustix::mount::unmount(directory, UnmountFlags::DETACH).context(ACTION)?;
    }
    Ok(())
}

fn is_mounted(directory: &Path) -> io::Result<bool> {
    let is_mount_point =
        fs::metadata(directory)?.dev() != fs::metadata(directory.join(".."))?.dev();
    Ok(is_mount_point && statfs(directory)?.f_type == TMPFS_MAGIC)
}
