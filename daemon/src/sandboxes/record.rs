//! One file for each sandbox, from which the next daemon adopts it.
//!
//! Records are not synced: they are for a crash of the daemon, and no sandbox outlives its host's.

use std::path::{Path, PathBuf};
use std::{fs, io};

use dsec_guest::{Handle, IntoCallError};
use dsec_protocol::{ByteSize, Error, ErrorCode, Result, SandboxId, api};
use serde::{Deserialize, Serialize};

use super::defaults::Defaults;

const VERSION: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub sandbox: api::Sandbox,
    pub guest: Handle,
    pub defaults: Defaults,
    pub image_size: ByteSize,
    /// Whether it ends with the connection that created it.
    pub ephemeral: bool,
}

#[derive(Serialize, Deserialize)]
struct Versioned<R> {
    version: u32,
    record: R,
}

pub struct Records(PathBuf);

impl Records {
    pub fn open(home: &Path) -> Result<Self> {
        let directory = home.join("sandboxes");
        fs::create_dir_all(&directory).map_err(failed("make", &directory)).or_fail()?;
        Ok(Self(directory))
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        let path = self.path(&record.sandbox.id);
        let partial = path.with_extension("partial");
        let json =
            serde_json::to_vec(&Versioned { version: VERSION, record }).map_err(Error::platform)?;
        let saved = fs::write(&partial, json).and_then(|()| fs::rename(&partial, &path));
        saved
            .inspect_err(|_| drop(fs::remove_file(&partial)))
            .map_err(failed("write", &path))
            .or_fail()
    }

    pub fn delete(&self, id: &SandboxId) {
        if let Err(error) = fs::remove_file(self.path(id)) {
            tracing::warn!(%id, %error, "cannot delete a record");
        }
    }

    /// All records. Those that a crash left unfinished are deleted.
    pub fn load(&self) -> Result<Vec<Record>> {
        let mut records = Vec::new();
        for entry in fs::read_dir(&self.0).map_err(failed("list", &self.0)).or_fail()? {
            let path = entry.or_fail()?.path();
            let json = fs::read(&path).map_err(failed("read", &path)).or_fail()?;
            let version = serde_json::from_slice::<Versioned<serde::de::IgnoredAny>>(&json)
                .map(|it| it.version);
            if version.is_ok_and(|version| version > VERSION) {
                let message = format!("{} is from a newer dsec; upgrade this one", path.display());
                return Err(Error::new(ErrorCode::Unsupported, message));
            }
            match serde_json::from_slice::<Versioned<Record>>(&json) {
                Ok(Versioned { record, .. }) if path == self.path(&record.sandbox.id) => {
                    records.push(record)
                }
                _ => {
                    tracing::warn!(?path, "deleting an unfinished record");
                    fs::remove_file(&path).map_err(failed("delete", &path)).or_fail()?;
                }
            }
        }
        Ok(records)
    }

    fn path(&self, id: &SandboxId) -> PathBuf {
        self.0.join(format!("{id}.json"))
    }
}

fn failed(action: &str, path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| {
        io::Error::new(error.kind(), format!("cannot {action} {}: {error}", path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As version 1 wrote it. Every later version must read it.
    const FIRST: &str = r#"{"version":1,"record":{"sandbox":{"id":"ab","kind":"microvm",
        "state":"running","failure":null,"image":"host","image_digest":"00","limits":{"memory":1,
        "cpus":1,"disk":2,"processes":3},"job":null,"created_ms":4,"pid":5,"memory_used":null},
        "guest":{"id":"ab","kind":"microvm","pid":5,"origin":"template-x"},
        "defaults":{"env":{"A":"b"},"user":null,"workdir":"/app"},"image_size":6,"ephemeral":false}}"#;

    #[test]
    fn the_first_format_is_read_and_debris_is_cleared() {
        let home = tempfile::tempdir().unwrap();
        let records = Records::open(home.path()).unwrap();
        for (name, text) in [("ab.json", FIRST), ("cd.json", ""), ("ab.partial", FIRST)] {
            fs::write(records.0.join(name), text).unwrap();
        }
        let [record] = records.load().unwrap().try_into().unwrap();
        assert_eq!((record.guest.pid, record.defaults.workdir.as_deref()), (5, Some("/app")));
        assert_eq!(fs::read_dir(&records.0).unwrap().count(), 1);
    }

    #[test]
    fn a_newer_record_is_refused_and_kept() {
        let home = tempfile::tempdir().unwrap();
        let records = Records::open(home.path()).unwrap();
        fs::write(records.0.join("ab.json"), r#"{"version":2,"record":[]}"#).unwrap();
        assert!(records.load().unwrap_err().message.contains("newer dsec"));
        assert!(records.0.join("ab.json").exists());
    }
}
