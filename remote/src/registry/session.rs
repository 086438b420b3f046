//! Requests to one repository, with the logging in and the redirects that they take.

use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};

use ureq::http::Method;
use url::Url;

use super::challenge::Challenge;
use super::login::{DockerConfig, Login};
use super::{Access, Reference, Registries, refusal, token};
use crate::http::{Body, Request, Response, host_and_port};
use crate::retry::{Failure, Outcome, Patience};
use crate::{Error, lock};

const MAX_REDIRECTS: usize = 10;

pub(super) struct Session {
    registries: Registries,
    reference: Reference,
    access: Access,
    config_path: Option<PathBuf>,
    config: OnceLock<DockerConfig>,
    /// Locked while it is renewed, so that threads which find it expired fetch one token in all.
    grant: Mutex<Grant>,
}

/// The answer to the registry's last challenge.
#[derive(Clone, Default)]
struct Grant {
    authorization: Option<String>,
    has_login: bool,
    /// Tells one grant from the next, even if their headers are the same.
    serial: u64,
}

impl Session {
    pub fn new(
        registries: Registries,
        reference: Reference,
        access: Access,
        config_path: Option<PathBuf>,
    ) -> Self {
        Self {
            registries,
            reference,
            access,
            config_path,
            config: OnceLock::new(),
            grant: Mutex::default(),
        }
    }

    /// `HOST/REPOSITORY`.
    pub fn name(&self) -> String {
        format!("{}/{}", self.reference.registry, self.reference.repository)
    }

    pub fn patience(&self) -> Patience {
        Patience::starting_now(self.registries.patience)
    }

    /// A request for `path` in the repository, such as `manifests/latest`.
    pub fn request<'a>(
        &self,
        method: Method,
        path: &str,
        patience: &Patience,
    ) -> Outcome<Request<'a>> {
        let mut url = self.origin(patience)?;
        url.set_path(&format!("/v2/{}/{path}", self.reference.repository));
        Ok(Request::new(method, url))
    }

    /// Sends the request, and once more if the registry wants a login or a fresh token first.
    /// A denial is a failure. Any other status is the caller's to judge.
    pub fn send(&self, request: &Request<'_>, patience: &Patience) -> Outcome<Response> {
        let config = self.config()?;
        let origin = self.origin(patience)?;
        let mut grant = lock(&self.grant).clone();
        let mut response = follow(request, &origin, grant.authorization.as_deref(), patience)?;
        // Only the registry itself gets to say where a login goes.
        let is_from_registry = |response: &Response| response.url.origin() == origin.origin();
        if response.status() == 401 && is_from_registry(&response) {
            let challenges: Vec<_> =
                response.headers("www-authenticate").flat_map(Challenge::parse_all).collect();
            response.finish();
            grant = self.renew(&grant, config, &origin, &challenges, patience)?;
            response = follow(request, &origin, grant.authorization.as_deref(), patience)?;
        }
        match response.status() {
            401 | 403 if is_from_registry(&response) => {
                Err(self.advise(refusal(response), grant.has_login))
            }
            _ => Ok(response),
        }
    }

    fn origin(&self, patience: &Patience) -> Outcome<Url> {
        self.registries.origin(self.reference.api_host(), patience)
    }

    fn config(&self) -> Outcome<&DockerConfig> {
        if let Some(config) = self.config.get() {
            return Ok(config);
        }
        let config = DockerConfig::read(self.config_path.as_deref())?;
        Ok(self.config.get_or_init(|| config))
    }

    fn renew(
        &self,
        rejected: &Grant,
        config: &DockerConfig,
        origin: &Url,
        challenges: &[Challenge],
        patience: &Patience,
    ) -> Outcome<Grant> {
        let mut grant = lock(&self.grant);
        if grant.serial != rejected.serial {
            return Ok(grant.clone());
        }
        let login = config.login(&self.reference.registry, patience.left())?;
        let has_login = login.is_some();
        let offered = |scheme| challenges.iter().find(|challenge| challenge.is(scheme));
        let authorization = match (offered("bearer"), login) {
            (Some(challenge), login) => {
                let token =
                    token::fetch(origin, challenge, &self.scope(), login.as_ref(), patience);
                Some(format!(
                    "Bearer {}",
                    token.map_err(|failure| self.advise(failure, has_login))?
                ))
            }
            (None, Some(Login::Basic(header))) if offered("basic").is_some() => Some(header),
            // The request is made again all the same, for the registry's own words.
            (None, _) => None,
        };
        *grant = Grant { authorization, has_login, serial: grant.serial + 1 };
        Ok(grant.clone())
    }

    fn scope(&self) -> String {
        let actions = match self.access {
            Access::Pull => "pull",
            Access::Push => "pull,push",
        };
        format!("repository:{}:{actions}", self.reference.repository)
    }

    /// Adds the cure to a denial. Many registries also deny what they do not have.
    fn advise(&self, failure: Failure, has_login: bool) -> Failure {
        if !matches!((failure.class)(String::new()), Error::Denied(_)) {
            return failure;
        }
        let registry = &self.reference.registry;
        let file = self.config_path.as_deref().unwrap_or("Docker's config.json".as_ref()).display();
        failure.advise(&if has_login {
            format!("check the name, and the login for {registry} in {file}")
        } else {
            format!(
                "check the name, or run `docker login {registry}`, as {file} has no login for it"
            )
        })
    }
}

/// Sends a request along its redirects. Only the origin of `trusted` gets to see `authorization`.
pub(super) fn follow(
    request: &Request<'_>,
    trusted: &Url,
    authorization: Option<&str>,
    patience: &Patience,
) -> Outcome<Response> {
    let mut url = request.url.clone();
    for _ in 0..=MAX_REDIRECTS {
        let mut hop = Request { url, ..request.clone() };
        if let Some(value) = authorization.filter(|_| hop.url.origin() == trusted.origin()) {
            hop = hop.header("authorization", value);
        }
        let response = hop.send(patience)?;
        let is_redirect = match response.status() {
            301..=303 => matches!(request.body, Body::None),
            307 | 308 => true,
            _ => false,
        };
        let Some(next) = response.location().filter(|_| is_redirect) else { return Ok(response) };
        // A blob is checked against its digest. Nothing but TLS vouches for the rest.
        if hop.url.scheme() == "https" && next.scheme() != "https" && !request.is_transfer {
            let cause =
                format!("it redirects from HTTPS to plain HTTP at {}", host_and_port(&next));
            return Err(Failure::lasting(Error::Denied, cause));
        }
        response.finish();
        url = next;
    }
    Err(Failure::lasting(
        Error::Unavailable,
        format!("it redirects more than {MAX_REDIRECTS} times"),
    ))
}
