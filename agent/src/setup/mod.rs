//! From a bare kernel or bare namespaces to the sandbox's root.
//!
//! All that does not depend on the image is done in `prepare`, before any client waits for it.

pub mod container;
pub mod machine;
mod stage;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use crate::api::Start;
use crate::context::Context;
use crate::process::Facilities;

/// A guest that waits for its image.
pub struct Prepared {
    /// Where the host connects.
    pub listener: OwnedFd,
    pub facilities: Facilities,
    pub blank: Blank,
}

/// How the root will arrive.
pub enum Blank {
    /// As a mount, on this socket.
    Container(UnixStream),
    /// As layers on the machine's devices.
    Machine(machine::Devices),
}

impl Blank {
    pub fn settle(&self) -> io::Result<()> {
        match self {
            Self::Container(_) => Ok(()),
            Self::Machine(_) => machine::settle(),
        }
    }

    pub fn start(self, start: &Start) -> io::Result<()> {
        match (self, &start.machine) {
            (Self::Container(socket), None) => container::receive_root(&socket)?,
            (Self::Machine(devices), Some(machine)) => devices.assemble_root(machine)?,
            _ => return Err(io::Error::other("the start request is for another kind of guest")),
        }
        stage::enter_root()?;
        name_host(&start.hostname).cannot("set the host name")?;
        match &start.workdir {
            Some(path) => {
                fs::create_dir_all(path).cannot(format_args!("make the working directory {path:?}"))
            }
            None => Ok(()),
        }
    }
}

fn name_host(name: &str) -> io::Result<()> {
    // The files are there and empty. Truncating them would make ext4 write them out on close.
    let fill =
        |path, text: String| File::options().write(true).open(path)?.write_all(text.as_bytes());
    rustix::system::sethostname(name.as_bytes())?;
    fill("/etc/hostname", format!("{name}\n"))?;
    fill(
        "/etc/hosts",
        format!(
            "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\t{name}\n"
        ),
    )
}
