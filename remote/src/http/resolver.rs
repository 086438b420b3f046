//! Name lookups. ureq makes one on a new thread for every request, even when a connection is idle.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::NextTimeout;

use crate::lock;

/// Short, since a server that fails over keeps its name and changes its address.
const LIFETIME: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(super) struct CachingResolver {
    system: DefaultResolver,
    recent: Mutex<HashMap<String, (Instant, ResolvedSocketAddrs)>>,
}

impl Resolver for CachingResolver {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let name = uri
            .scheme()
            .zip(uri.authority())
            .and_then(|(scheme, authority)| DefaultResolver::host_and_port(scheme, authority))
            .ok_or(ureq::Error::HostNotFound)?;
        {
            let mut recent = lock(&self.recent);
            recent.retain(|_, (when, _)| when.elapsed() < LIFETIME);
            if let Some((_, addresses)) = recent.get(&name) {
                return Ok(addresses.clone());
            }
        }
        let addresses = self.system.resolve(uri, config, timeout).map_err(|error| match error {
            // The standard library gives a failed lookup no kind of its own.
            ureq::Error::Io(_) => ureq::Error::HostNotFound,
            other => other,
        })?;
        lock(&self.recent).insert(name, (Instant::now(), addresses.clone()));
        Ok(addresses)
    }
}
