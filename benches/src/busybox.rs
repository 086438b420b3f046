//! The root file system and the command that all contenders get.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use anyhow::{Context, Result};
use tempfile::TempDir;

/// The command that is timed, and what it prints.
pub const COMMAND: [&str; 2] = ["/bin/echo", "ready"];
pub const OUTPUT: &str = "ready\n";

/// A peer's container ends with its command, so this one stays until its stdin closes.
pub const COMMAND_THEN_IDLE: [&str; 3] = ["/bin/sh", "-c", "/bin/echo ready; read line"];

pub const MEMORY_MIB: u64 = 256;
pub const DIRECTORIES: [&str; 5] = ["bin", "dev", "proc", "sys", "tmp"];
pub const APPLETS: [&str; 3] = ["echo", "sh", "stty"];

pub fn executable() -> Result<Vec<u8>> {
    fs::read("/bin/busybox").context("cannot read /bin/busybox; install busybox-static")
}

/// A new root, which differs from every other by one file.
pub fn root() -> Result<TempDir> {
    let root = tempfile::tempdir()?;
    let at = |path: &str| root.path().join(path);
    for directory in DIRECTORIES {
        fs::create_dir(at(directory))?;
    }
    fs::write(at("bin/busybox"), executable()?)?;
    for path in ["", "bin", "bin/busybox"] {
        fs::set_permissions(at(path), Permissions::from_mode(0o755))?;
    }
    for applet in APPLETS {
        symlink("busybox", at("bin").join(applet))?;
    }
    fs::write(at("identity"), root.path().as_os_str().as_encoded_bytes())?;
    Ok(root)
}
