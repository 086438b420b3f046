//! The usual way to a container: skopeo copies the image, umoci unpacks it and runc runs it.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use super::layout::Layout;
use super::servers::{Auth, Registry};
use super::{COMMAND, IMAGE, SETTLING};
use crate::contenders::Runc;
use crate::{host, process};

pub struct Peers {
    registry: Registry,
}

pub struct Steps {
    pub copy: Duration,
    pub unpack: Duration,
    pub run: Duration,
}

impl Peers {
    /// Starts a registry that has the image.
    pub fn serving(layout: &Layout) -> Result<Self> {
        let peers = Self { registry: Registry::start(Auth::None) };
        let source = format!("oci:{}:latest", layout.path.display());
        let push = ["--dest-tls-verify=false", "--dest-no-creds", &source, &peers.reference()];
        process::run(&mut skopeo_copy(&push))?;
        Ok(peers)
    }

    /// Runs the command on a cold host, and returns runc with the unpacked image too.
    pub fn start_cold(&self) -> Result<(Steps, Runc)> {
        let (layout, bundle) = (host::directory_on_disk()?, host::directory_on_disk()?);
        let image = format!("{}:latest", layout.path().display());
        let (source, destination) = (self.reference(), format!("oci:{image}"));
        let pull = ["--src-tls-verify=false", "--src-no-creds", &source, &destination];
        let mut umoci = Command::new("umoci");
        umoci.args(["unpack", "--image", &image]).arg(bundle.path());

        host::drop_page_cache()?;
        let copy = time_alone(&mut skopeo_copy(&pull))?;
        let unpack = time_alone(&mut umoci)?;
        let mut runc = Runc::of_bundle(bundle)?;
        let run = time_alone(&mut runc.run(&COMMAND)?)?;
        Ok((Steps { copy, unpack, run }, runc))
    }

    fn reference(&self) -> String {
        format!("docker://{}/{IMAGE}", self.registry.host())
    }
}

/// So that no step pays for writing out the last one's files.
fn time_alone(command: &mut Command) -> Result<Duration> {
    rustix::fs::sync();
    SETTLING.wait()?;
    process::time_to_exit(command)
}

fn skopeo_copy(arguments: &[&str]) -> Command {
    let mut skopeo = Command::new("skopeo");
    skopeo.args(["copy", "--quiet"]).args(arguments);
    skopeo
}
