//! The logins that `docker login` leaves in `config.json`, or with a credential helper.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use serde::Deserialize;
use serde_json::Value;

use super::reference::{DOCKER_HUB, canonical_host};
use super::words;
use crate::error::printable;
use crate::retry::{Failure, Outcome};
use crate::{Error, variable};

/// The name under which Docker has always kept the login for Docker Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";
const MAX_HELPER_OUTPUT: u64 = 1 << 20;
const HELPER_POLL: Duration = Duration::from_millis(5);

pub(super) enum Login {
    /// The value of an `Authorization` header.
    Basic(String),
    /// An OAuth 2 refresh token.
    IdentityToken(String),
}

impl Login {
    fn basic(user_and_password: impl AsRef<[u8]>) -> Self {
        Self::Basic(format!("Basic {}", BASE64_STANDARD.encode(user_and_password)))
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct DockerConfig {
    auths: Option<BTreeMap<String, Value>>,
    cred_helpers: Option<BTreeMap<String, String>>,
    creds_store: Option<String>,
    #[serde(skip)]
    path: PathBuf,
}

pub(super) fn default_config() -> Option<PathBuf> {
    let in_home = || Some(std::env::home_dir()?.join(".docker"));
    Some(variable("DOCKER_CONFIG").map(PathBuf::from).or_else(in_home)?.join("config.json"))
}

impl DockerConfig {
    pub fn read(path: Option<&Path>) -> Outcome<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let text = match fs::read_to_string(path) {
            Ok(text) => text,
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            Err(error) => return Err(unusable(path, &error.to_string())),
        };
        let config = match text.trim_start_matches('\u{feff}').trim_end() {
            "" => Self::default(),
            // The parser's own message may quote a password.
            json => serde_json::from_str(json).map_err(|error| {
                unusable(
                    path,
                    &format!("it is malformed at line {}, column {}", error.line(), error.column()),
                )
            })?,
        };
        Ok(Self { path: path.to_owned(), ..config })
    }

    /// The login for `registry`. A helper that is asked for it gets `limit` to answer.
    pub fn login(&self, registry: &str, limit: Duration) -> Outcome<Option<Login>> {
        let server = if registry == DOCKER_HUB { DOCKER_HUB_KEY } else { registry };
        let helper = entry_for(self.cred_helpers.as_ref(), registry).map(|(_, helper)| helper);
        if let Some(helper) = helper.filter(|helper| !helper.is_empty()) {
            return ask_helper(helper, server, limit);
        }
        let entry = entry_for(self.auths.as_ref(), registry);
        if let Some((key, entry)) = entry
            && let Some(login) = self.decode(key, entry)?
        {
            return Ok(Some(login));
        }
        // An empty entry for a helper means that this registry does not use the store.
        match self.creds_store.as_deref().filter(|store| !store.is_empty() && helper.is_none()) {
            Some(store) => ask_helper(store, entry.map_or(server, |(key, _)| key), limit),
            None => Ok(None),
        }
    }

    fn decode(&self, key: &str, entry: &Value) -> Outcome<Option<Login>> {
        if let Some(token) = words(entry, &["identitytoken"]) {
            return Ok(Some(Login::IdentityToken(token.to_owned())));
        }
        if let Some(auth) = words(entry, &["auth"]) {
            return match BASE64_STANDARD_NO_PAD.decode(auth.trim().trim_end_matches('=')) {
                Ok(pair) if pair.contains(&b':') => Ok(Some(Login::basic(pair.trim_ascii_end()))),
                _ => Err(unusable(
                    &self.path,
                    &format!("the auth of {key:?} is not USER:PASSWORD in base64"),
                )),
            };
        }
        let pair = words(entry, &["username"]).zip(entry["password"].as_str());
        Ok(pair.map(|(user, password)| Login::basic(format!("{user}:{password}"))))
    }
}

/// A key is a host, or a URL on it.
fn entry_for<'a, T>(
    entries: Option<&'a BTreeMap<String, T>>,
    registry: &str,
) -> Option<(&'a String, &'a T)> {
    let names_registry = |key: &str| {
        let host = key
            .split_once("://")
            .map_or(key.trim_end_matches('/'), |(_, rest)| rest.split('/').next().unwrap_or(rest));
        canonical_host(host) == registry
    };
    let entries = entries?;
    entries.get_key_value(registry).or_else(|| entries.iter().find(|(key, _)| names_registry(key)))
}

fn unusable(path: &Path, flaw: &str) -> Failure {
    Failure::lasting(
        Error::Invalid,
        format!("the logins in {} cannot be used: {flaw}", path.display()),
    )
    .advise("mend the file, or remove it and run `docker login`")
}

fn ask_helper(helper: &str, server: &str, limit: Duration) -> Outcome<Option<Login>> {
    let program = format!("docker-credential-{helper}");
    let failed = |how: &str| {
        Failure::lasting(Error::Denied, format!("the credential helper {program:?} {how}"))
            .advise("mend it, or take it out of Docker's config.json")
    };
    if helper.contains('/') {
        return Err(failed("is a path and not a name"));
    }
    let (status, output) =
        run_helper(&program, server, limit).map_err(|error| failed(&format!("failed: {error}")))?;
    if !status.success() {
        // The protocol has a helper print its error in the place of the answer.
        return match printable(&output) {
            complaint if complaint.contains("credentials not found") => Ok(None),
            complaint if complaint.is_empty() || complaint.contains('{') => {
                Err(failed(&format!("failed ({status})")))
            }
            complaint => Err(failed(&format!("failed: {complaint}"))),
        };
    }
    let answer: Value =
        serde_json::from_str(&output).map_err(|_| failed("did not answer in JSON"))?;
    Ok(words(&answer, &["Secret"]).map(|secret| {
        match answer["Username"].as_str().unwrap_or_default() {
            "<token>" => Login::IdentityToken(secret.to_owned()),
            user => Login::basic(format!("{user}:{secret}")),
        }
    }))
}

/// Kills the helper after `limit`: it may be waiting for a passphrase that nobody is there to type.
fn run_helper(program: &str, server: &str, limit: Duration) -> io::Result<(ExitStatus, String)> {
    let (output, writer) = io::pipe()?;
    let read = move || io::read_to_string(output.take(MAX_HELPER_OUTPUT));
    let reader = thread::Builder::new().spawn(read)?;
    let mut child = Command::new(program)
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(writer)
        .stderr(Stdio::null())
        .spawn()?;
    // Some helpers answer without reading.
    let _ = child.stdin.take().map(|mut input| input.write_all(server.as_bytes()));
    let start = Instant::now();
    while start.elapsed() < limit {
        if let Some(status) = child.try_wait()?.filter(|_| reader.is_finished()) {
            return Ok((status, reader.join().unwrap_or_else(|_| Ok(String::new()))?));
        }
        thread::sleep(HELPER_POLL);
    }
    child.kill()?;
    child.wait()?;
    Err(io::ErrorKind::TimedOut.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn docker_hub_is_found_under_its_legacy_key() {
        let entries = BTreeMap::from([(DOCKER_HUB_KEY.to_owned(), ())]);
        assert!(entry_for(Some(&entries), DOCKER_HUB).is_some());
        assert!(entry_for(Some(&entries), "example.com").is_none());
    }
}
