//! The process's pools of connections, and the choice of a proxy.

use std::sync::{Arc, LazyLock};

use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::transport::DefaultConnector;
use ureq::{Agent, Proxy, ProxyProtocol};
use url::Url;

use super::is_loopback;
use super::resolver::CachingResolver;
use crate::variable;

const IDLE_CONNECTIONS_PER_HOST: usize = 32;

/// There are two, so that a host that never speaks TLS never reads the certificates.
pub(super) fn get(may_need_tls: bool) -> &'static Agent {
    static PLAIN: LazyLock<Agent> = LazyLock::new(|| trusting(&[]));
    static SECURE: LazyLock<Agent> = LazyLock::new(|| {
        // An unreadable file shows later, as a certificate that is not trusted.
        let found = rustls_native_certs::load_native_certs().certs;
        let roots: Vec<_> = found.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
        trusting(&roots)
    });
    if may_need_tls { &SECURE } else { &PLAIN }
}

fn trusting(roots: &[Certificate<'static>]) -> Agent {
    // Deprecated for its lack of post-quantum key exchange. The alternative is a large C library.
    #[allow(deprecated)]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .root_certs(RootCerts::new_with_certs(roots))
        .build();
    let config = Agent::config_builder()
        .tls_config(tls)
        .proxy(None)
        .user_agent(concat!("dsec/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .max_idle_connections(4 * IDLE_CONNECTIONS_PER_HOST)
        .max_idle_connections_per_host(IDLE_CONNECTIONS_PER_HOST)
        .build();
    Agent::with_parts(config, DefaultConnector::new(), CachingResolver::default())
}

/// Left to itself, ureq would use the first proxy that it finds for both schemes, and for loopback.
pub(super) fn proxy(url: &Url, uri: &Uri) -> Option<Proxy> {
    if is_loopback(url) || Proxy::try_from_env()?.is_no_proxy(uri) {
        return None;
    }
    let names = match url.scheme() {
        "https" => ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"],
        _ => ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"],
    };
    let proxy = Proxy::new(&names.into_iter().find_map(variable)?).ok()?;
    matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https).then_some(proxy)
}
