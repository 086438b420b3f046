//! A directory of versioned JSON files, one for each thing that the next daemon must know of.

use std::fs::{self, File};
use std::io;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use dsec_guest::IntoCallError;
use dsec_protocol::{Error, ErrorCode, Result};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<R> {
    version: u32,
    record: R,
}

pub struct Records<R>(PathBuf, PhantomData<fn() -> R>);

impl<R: Serialize + DeserializeOwned> Records<R> {
    pub fn open(directory: PathBuf) -> Result<Self> {
        fs::create_dir_all(&directory).map_err(failed("make", &directory)).or_fail()?;
        Ok(Self(directory, PhantomData))
    }

    /// Adds or replaces the record `id`, all at once. It then survives the daemon, but not its host.
    pub fn save(&self, id: &str, record: &R) -> Result<()> {
        let (path, partial) = (self.path(id), self.path(id).with_extension("partial"));
        let json =
            serde_json::to_vec(&Versioned { version: VERSION, record }).map_err(Error::platform)?;
        let saved = fs::write(&partial, json).and_then(|()| fs::rename(&partial, &path));
        saved
            .inspect_err(|_| drop(fs::remove_file(&partial)))
            .map_err(failed("write", &path))
            .or_fail()
    }

    /// Makes the record `id` survive a power cut.
    pub fn flush(&self, id: &str) -> Result<()> {
        let sync = |path: &Path| {
            File::open(path).and_then(|it| it.sync_all()).map_err(failed("flush", path))
        };
        [&self.path(id), &self.0].into_iter().try_for_each(|path| sync(path)).or_fail()
    }

    pub fn delete(&self, id: &str) {
        if let Err(error) = fs::remove_file(self.path(id)) {
            tracing::warn!(%id, %error, "cannot delete a record");
        }
    }

    /// All records. Those that a crash left unfinished are deleted.
    pub fn load(&self) -> Result<Vec<R>> {
        let mut records = Vec::new();
        for entry in fs::read_dir(&self.0).map_err(failed("list", &self.0)).or_fail()? {
            let path = entry.or_fail()?.path();
            let json = fs::read(&path).map_err(failed("read", &path)).or_fail()?;
            // A record that was never flushed comes back from a power cut empty, or as zeros.
            if path.extension().is_some_and(|it| it == "partial")
                || json.iter().all(|byte| *byte == 0)
            {
                tracing::warn!(?path, "deleting an unfinished record");
                fs::remove_file(&path).map_err(failed("delete", &path)).or_fail()?;
                continue;
            }
            let damaged = |error| {
                Error::platform(format!(
                    "{} is damaged ({error}); mend or delete it",
                    path.display()
                ))
            };
            if serde_json::from_slice::<Versioned<IgnoredAny>>(&json).map_err(damaged)?.version
                > VERSION
            {
                let message = format!("{} is from a newer dsec; upgrade this one", path.display());
                return Err(Error::new(ErrorCode::Unsupported, message));
            }
            records.push(serde_json::from_slice::<Versioned<R>>(&json).map_err(damaged)?.record);
        }
        Ok(records)
    }

    fn path(&self, id: &str) -> PathBuf {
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

    #[test]
    fn what_a_crash_left_unfinished_is_cleared() {
        let home = tempfile::tempdir().unwrap();
        let records = Records::open(home.path().to_owned()).unwrap();
        records.save("a", &7).unwrap();
        fs::copy(records.path("a"), home.path().join("b.partial")).unwrap();
        fs::write(records.path("c"), "").unwrap();
        assert_eq!(records.load().unwrap(), [7]);
        assert_eq!(fs::read_dir(home.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_newer_or_a_damaged_record_is_refused_and_kept() {
        let home = tempfile::tempdir().unwrap();
        let records = Records::<u8>::open(home.path().to_owned()).unwrap();
        for (json, reason) in [
            (r#"{"version":2,"record":[]}"#, "newer dsec"),
            (r#"{"version":1,"record":[]}"#, "is damaged"),
            (r#"{"version":1,"rec"#, "is damaged"),
        ] {
            fs::write(records.path("a"), json).unwrap();
            assert!(records.load().unwrap_err().message.contains(reason));
            assert!(records.path("a").exists());
        }
    }
}
