//! The sockets that clients connect to.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use dsec_protocol::Address;
use socket2::{Domain, SockAddr, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::net::UnixStream;

/// The kernel lowers this to its own limit.
const BACKLOG: i32 = 4096;

/// Dropping it removes its file.
pub struct Listener {
    /// Only for its readiness. Tokio's own listener would take each peer's address for a path.
    socket: UnixStream,
    path: Option<PathBuf>,
}

impl Listener {
    pub fn bind(address: &Address) -> io::Result<Self> {
        let bind = || {
            let (domain, place, path) = match address {
                Address::Unix(path) => (Domain::UNIX, SockAddr::unix(path)?, Some(path.clone())),
                Address::Vsock { cid, port } => (Domain::VSOCK, SockAddr::vsock(*cid, *port), None),
                _ => return Err(io::ErrorKind::Unsupported.into()),
            };
            path.as_deref().into_iter().for_each(remove_if_dead);
            let socket = Socket::new(domain, Type::STREAM.nonblocking(), None)?;
            socket.bind(&place).and_then(|()| socket.listen(BACKLOG))?;
            Ok(Self { socket: UnixStream::from_std(socket.into())?, path })
        };
        bind().map_err(|error: io::Error| {
            io::Error::new(error.kind(), format!("cannot listen on {address}: {error}"))
        })
    }

    /// A vsock stream reads and writes as a Unix one does.
    pub async fn accept(&self) -> io::Result<UnixStream> {
        let (connection, _) = self
            .socket
            .async_io(Interest::READABLE, || SockRef::from(&self.socket).accept())
            .await?;
        connection.set_nonblocking(true)?;
        UnixStream::from_std(connection.into())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.path.as_ref().map(fs::remove_file);
    }
}

/// A daemon that was killed has left its socket.
fn remove_if_dead(path: &Path) {
    let is_refused = || {
        std::os::unix::net::UnixStream::connect(path)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    };
    if path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket()) && is_refused() {
        let _ = fs::remove_file(path);
    }
}
