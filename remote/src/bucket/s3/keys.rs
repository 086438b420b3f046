//! The keys that sign requests. They never come from a metadata service.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{fs, io};

use rusty_s3::Credentials;

use crate::retry::{Failure, Outcome};
use crate::{Error, lock};

pub(super) enum Keys {
    Fixed(Option<Credentials>),
    Profile(Profile),
}

pub(super) struct Profile {
    file: PathBuf,
    /// Only a profile that the user named has to exist.
    name: Option<String>,
    /// What the file held when it was last read, if it has been.
    loaded: Mutex<Option<Option<Credentials>>>,
}

impl Keys {
    pub fn new(variable: &dyn Fn(&str) -> Option<String>) -> Result<Self, &'static str> {
        match (variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY")) {
            (Some(id), Some(secret)) => {
                return Ok(Self::Fixed(Some(credentials(
                    id,
                    secret,
                    variable("AWS_SESSION_TOKEN"),
                ))));
            }
            (None, None) => {}
            _ => return Err("only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set"),
        }
        let file = variable("AWS_SHARED_CREDENTIALS_FILE")
            .map(PathBuf::from)
            .or_else(|| Some(Path::new(&variable("HOME")?).join(".aws/credentials")));
        Ok(file.map_or(Self::Fixed(None), |file| {
            Self::Profile(Profile { file, name: variable("AWS_PROFILE"), loaded: Mutex::default() })
        }))
    }

    /// `None` is anonymous.
    pub fn current(&self) -> Outcome<Option<Credentials>> {
        match self {
            Self::Fixed(keys) => Ok(keys.clone()),
            Self::Profile(profile) => {
                let mut loaded = lock(&profile.loaded);
                if loaded.is_none() {
                    *loaded = Some(profile.read()?);
                }
                Ok(loaded.clone().flatten())
            }
        }
    }

    /// Whether the file now holds other keys than the `rejected` ones, as it does after a rotation.
    pub fn have_replaced(&self, rejected: Option<&Credentials>) -> bool {
        if let Self::Profile(profile) = self {
            *lock(&profile.loaded) = None;
        }
        self.current().is_ok_and(|keys| keys.as_ref() != rejected)
    }
}

impl Profile {
    fn read(&self) -> Outcome<Option<Credentials>> {
        let invalid =
            |flaw| Failure::lasting(Error::Invalid, format!("{} {flaw}", self.file.display()));
        let text = match fs::read_to_string(&self.file) {
            Ok(text) => text,
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            Err(error) => return Err(invalid(format!("is unreadable: {error}"))),
        };
        let profile = self.name.as_deref().unwrap_or("default");
        let setting = |name| setting(&text, profile, name);
        match (setting("aws_access_key_id"), setting("aws_secret_access_key")) {
            (Some(id), Some(secret)) => {
                Ok(Some(credentials(id, secret, setting("aws_session_token"))))
            }
            (None, None) if self.name.is_none() => Ok(None),
            _ => Err(invalid(format!(
                "lacks aws_access_key_id or aws_secret_access_key under [{profile}]"
            ))),
        }
    }
}

fn setting(ini: &str, section: &str, name: &str) -> Option<String> {
    let is_wanted = |line: &str| {
        let header = line.strip_prefix('[').and_then(|rest| rest.split_once(']'));
        header.is_some_and(|(title, _)| title.trim() == section)
    };
    ini.trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .skip_while(|line| !is_wanted(line))
        .skip(1)
        .take_while(|line| !line.starts_with('['))
        .filter_map(|line| line.split_once('='))
        .find(|(key, _)| key.trim().eq_ignore_ascii_case(name))
        .map(|(_, value)| value.trim().to_owned())
        .filter(|value| !value.is_empty())
}

fn credentials(id: String, secret: String, token: Option<String>) -> Credentials {
    match token {
        Some(token) => Credentials::new_with_token(id, secret, token),
        None => Credentials::new(id, secret),
    }
}
