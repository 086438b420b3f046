//! The registry client, against a real registry and against scripted ones.

#![allow(clippy::unwrap_used)]

mod environment;
mod logins;
mod names;
mod real;
mod scripted;
#[path = "../support/mod.rs"]
mod support;

use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use dsec_remote::{Access, Error, Reference, Registries, Repository, Result};
use sha2::{Digest, Sha256};
use support::servers::{Request, Scripted, reply};

const NO_LOGINS: &str = "/nonexistent/config.json";

fn repository(
    host: &str,
    access: Access,
    config: impl AsRef<Path>,
    patience: Duration,
) -> Repository {
    let reference = Reference::parse(&format!("{host}/team/image"), "").unwrap();
    Registries::new(Vec::new(), patience).repository(&reference, access, Some(config.as_ref()))
}

fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(bytes))
}

fn upload(repository: &Repository, bytes: &[u8], sent: &(dyn Fn(u64) + Sync)) -> Result<String> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    let digest = digest_of(bytes);
    repository.put_blob(&digest, &file, sent).map(|()| digest)
}

fn download(repository: &Repository, digest: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    repository
        .blob(digest)?
        .read_to_end(&mut bytes)
        .map_err(|error| error.downcast::<Error>().unwrap())?;
    Ok(bytes)
}

/// A registry whose script does not see the request that finds out its scheme.
fn scripted(mut script: impl FnMut(&Request) -> Vec<u8> + Send + 'static) -> Scripted {
    Scripted::start(
        move |request| {
            if request.target == "/v2/" { reply(200, &[], b"") } else { script(request) }
        },
    )
}
