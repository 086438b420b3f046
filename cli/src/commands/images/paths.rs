//! Paths for the daemon, which has another directory, other descriptors and another environment.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use dsec_protocol::{Error, Result};

use crate::connect::daemon_is_local;

/// A file, a directory or a pipe, at a path where the daemon can read it while this value lives.
pub struct Source {
    given: PathBuf,
    path: PathBuf,
    copy: Option<File>,
}

impl Source {
    /// `-` is standard input. A failure says that it cannot `verb` the path, and gives the `cure`.
    pub fn open(given: &Path, verb: &str, cure: &'static str) -> Result<Self> {
        let given = or_stdin(given).to_owned();
        if let Some(path) = fs::canonicalize(&given).ok().filter(|it| it.is_file() || it.is_dir()) {
            return Ok(Self { given, path, copy: None });
        }
        let cannot = |cause: io::Error, cure: &str| {
            Error::invalid(format!("cannot {verb} {given:?}: {cause}; {cure}"))
        };
        let mut stream = File::open(&given).map_err(|error| cannot(error, cure))?;
        if stream.is_terminal() {
            return Err(cannot(io::Error::other("it is a terminal"), cure));
        }
        if !daemon_is_local() {
            let cause = io::Error::other("the daemon of DSEC_HOST cannot read a pipe here");
            return Err(cannot(cause, "name a file that both hosts have"));
        }
        // Only this process can read its pipe. The copy has no name, so nothing can leave it behind.
        let copy = tempfile::tempfile()
            .and_then(|mut copy| io::copy(&mut stream, &mut copy).map(|_| copy))
            .map_err(|it| {
                cannot(it, "a pipe is first copied to TMPDIR, which needs room for it")
            })?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), copy.as_raw_fd()).into();
        Ok(Self { given, path, copy: Some(copy) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Has the daemon's `error` name a pipe as the user did.
    pub fn as_given_in(&self, mut error: Error) -> Error {
        if self.copy.is_some() {
            let (path, given) = (self.path.to_string_lossy(), self.given.to_string_lossy());
            error.message = error.message.replace(&*path, &given);
        }
        error
    }
}

pub fn or_stdin(path: &Path) -> &Path {
    if path == Path::new("-") { Path::new("/dev/stdin") } else { path }
}

/// For a path that cannot be a stream. The `cure` says what it can be.
pub fn absolute(path: &Path, cure: &str) -> Result<PathBuf> {
    if path == Path::new("-") {
        return Err(Error::invalid(format!("`-` cannot stand for a stream here; {cure}")));
    }
    let cannot = |error| Error::invalid(format!("cannot resolve {path:?}: {error}; {cure}"));
    std::path::absolute(path).map_err(cannot)
}

pub fn bytes_of(path: &Path) -> Vec<u8> {
    path.as_os_str().as_bytes().to_vec()
}

/// This user's Docker credentials, if there are any and the daemon can read them.
pub fn docker_config() -> Option<Vec<u8>> {
    let named = std::env::var_os("DOCKER_CONFIG").filter(|it| !it.is_empty()).map(PathBuf::from);
    let directory = named.or_else(|| Some(std::env::home_dir()?.join(".docker")))?;
    let file = std::path::absolute(directory.join("config.json")).ok()?;
    (daemon_is_local() && file.is_file()).then(|| bytes_of(&file))
}
