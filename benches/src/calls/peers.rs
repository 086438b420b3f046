//! Python without DSec, on the files of the same image.

use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::{OUTPUT, PROGRAM};
use crate::contenders::Bubblewrap;
use crate::{host, process};

/// Calls get one thread for linear algebra too.
const VARIABLES: [(&str, &str); 3] = [
    ("OPENBLAS_NUM_THREADS", "1"),
    ("OMP_NUM_THREADS", "1"),
    ("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"),
];

pub struct Peers {
    root: TempDir,
}

impl Peers {
    pub fn unpack() -> Result<Self> {
        let root = host::directory_on_disk()?;
        let mut tar = Command::new("tar");
        tar.args(["--extract", "--exclude=./dev/*", "--file"]);
        tar.arg(host::fixture("DSEC_TEST_DEBIAN")?).arg("--directory").arg(root.path());
        process::run(&mut tar).map(|_| Self { root })
    }

    /// The script that times bare forks, still without its arguments.
    pub fn warm_fork(&self) -> Command {
        let mut chroot = Command::new("chroot");
        chroot.env_clear().envs(VARIABLES).arg(self.root.path());
        chroot.args(["python3", "-c", include_str!("../../python/warm_fork.py")]);
        chroot
    }

    /// Runs the program in a new Python under bubblewrap, and checks what it printed.
    pub fn run_in_bubblewrap(&self) -> Result<()> {
        let mut bwrap = Bubblewrap::command(self.root.path(), &["python3", "-c", PROGRAM]);
        let output = process::run(bwrap.env_clear().envs(VARIABLES))?;
        ensure!(output == OUTPUT, "Python under bubblewrap printed {output:?}");
        Ok(())
    }
}
