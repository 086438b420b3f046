//! Where a daemon listens.

use std::path::PathBuf;
use std::str::FromStr;
use std::{fmt, io};

use serde::Deserialize;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::UnixStream;

use crate::Error;

/// `unix:PATH` or `vsock:CID:PORT`.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum Address {
    /// A Unix stream socket.
    Unix(PathBuf),
    /// A vsock stream socket, between a virtual machine and its host.
    Vsock {
        /// The machine. A listener may give `any`.
        cid: u32,
        /// The port.
        port: u32,
    },
}

const ANY_CID: u32 = u32::MAX;

impl Address {
    /// Connects. A vsock stream reads and writes as a Unix one does, and so has the same type.
    pub async fn connect(&self) -> io::Result<UnixStream> {
        let (cid, port) = match self {
            Self::Unix(path) => return UnixStream::connect(path).await,
            Self::Vsock { cid, port } => (*cid, *port),
        };
        let connect = move || {
            let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
            socket.connect(&SockAddr::vsock(cid, port))?;
            socket.set_nonblocking(true).map(|()| socket)
        };
        UnixStream::from_std(tokio::task::spawn_blocking(connect).await??.into())
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || match text.split_once(':')? {
            ("unix", path) if !path.is_empty() => Some(Self::Unix(path.into())),
            ("vsock", rest) => {
                let (cid, port) = rest.split_once(':')?;
                let cid = if cid == "any" { ANY_CID } else { cid.parse().ok()? };
                Some(Self::Vsock { cid, port: port.parse().ok()? })
            }
            _ => None,
        };
        parse().ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is not an address; write it as unix:PATH or vsock:CID:PORT"
            ))
        })
    }
}

impl TryFrom<String> for Address {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Vsock { cid: ANY_CID, port } => write!(f, "vsock:any:{port}"),
            Self::Vsock { cid, port } => write!(f, "vsock:{cid}:{port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_prints_as_it_was_written_and_a_bad_one_is_refused() {
        for text in ["unix:/run/a:b", "vsock:2:700", "vsock:any:1"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        for text in ["", "/run/a", "unix:", "vsock:2", "vsock:x:1", "vsock:2:-1", "tcp:a:1"] {
            assert!(text.parse::<Address>().unwrap_err().message.contains("unix:PATH"), "{text}");
        }
    }
}
