//! One HTTP request, with its failures sorted by whether they may pass. Redirects are the caller's.

mod agent;
mod resolver;
mod response;

use std::io::{self, Read};
use std::time::Duration;

use ureq::http::{self, Method};
use ureq::{AsSendBody, SendBody, Timeout};
use url::{Host, Position, Url};

pub(crate) use self::response::Response;
use crate::Error;
use crate::error::printable;
use crate::retry::{Failure, Outcome, Patience, Retry};

/// A slow server may take this long per byte of an upload to check and store it, before it answers.
const SETTLING_NANOS_PER_BYTE: u64 = 100;

/// What a request carries. It can be sent any number of times.
#[derive(Clone, Copy)]
pub(crate) enum Body<'a> {
    None,
    Bytes(&'a [u8]),
    Stream { len: u64, open: &'a dyn Fn() -> Box<dyn Read + 'a> },
}

#[derive(Clone)]
pub(crate) struct Request<'a> {
    pub method: Method,
    pub url: Url,
    pub headers: Vec<(&'static str, String)>,
    pub body: Body<'a>,
    /// Moves a blob of any size, so it may outlast the patience as long as it makes progress.
    pub is_transfer: bool,
}

impl<'a> Request<'a> {
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: Vec::new(), body: Body::None, is_transfer: false }
    }

    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub fn body(self, body: Body<'a>) -> Self {
        Self { body, ..self }
    }

    pub fn transfer(self) -> Self {
        Self { is_transfer: true, ..self }
    }

    /// Any status is a success here.
    pub fn send(&self, patience: &Patience) -> Outcome<Response> {
        let uri = &self.url[..Position::AfterQuery];
        let mut head = http::Request::builder().method(&self.method).uri(uri);
        for (name, value) in &self.headers {
            head = head.header(*name, value);
        }
        let answer = match self.body {
            Body::None => self.run(head.body(()), patience),
            Body::Bytes(bytes) => self.run(head.body(bytes), patience),
            Body::Stream { len, open } => {
                let head = head.header("content-length", len);
                self.run(head.body(SendBody::from_reader(&mut open())), patience)
            }
        };
        match answer {
            Ok(answer) => Ok(Response::new(self.url.clone(), answer)),
            Err(error) => Err(failure(&self.url, error)),
        }
    }

    fn run(
        &self,
        request: http::Result<http::Request<impl AsSendBody>>,
        patience: &Patience,
    ) -> Result<http::Response<ureq::Body>, ureq::Error> {
        let request = request?;
        let proxy = agent::proxy(&self.url, request.uri());
        let agent = agent::get(self.url.scheme() == "https" || proxy.is_some());
        let stall = patience.stall();
        let settling = match self.body {
            Body::Stream { len, .. } => {
                Duration::from_nanos(len.saturating_mul(SETTLING_NANOS_PER_BYTE))
            }
            Body::None | Body::Bytes(_) => Duration::ZERO,
        };
        let request = agent
            .configure_request(request)
            .proxy(proxy)
            .timeout_global((!self.is_transfer).then(|| patience.left()))
            .timeout_resolve(Some(stall))
            .timeout_connect(Some(stall))
            .timeout_per_write(Some(stall))
            .timeout_per_read(Some(stall + settling))
            .build();
        agent.run(request)
    }
}

/// All that a message may show of a URL, whose query may be a signature.
pub(crate) fn host_and_port(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback(),
        None => false,
    }
}

fn failure(url: &Url, error: ureq::Error) -> Failure {
    let host = host_and_port(url);
    let unreachable = |cause| Failure::passing(cause).retried(Retry::Briefly);
    match error {
        ureq::Error::HostNotFound | ureq::Error::Timeout(Timeout::Resolve) => {
            unreachable(format!("the name lookup for {host} failed"))
        }
        ureq::Error::Timeout(_) => Failure::passing(format!("{host} did not answer in time")),
        ureq::Error::Rustls(error) => tls_failure(host, &error),
        ureq::Error::Io(error) => {
            if let Some(error) = error.get_ref().and_then(|inner| inner.downcast_ref()) {
                return tls_failure(host, error);
            }
            match error.kind() {
                io::ErrorKind::ConnectionRefused
                | io::ErrorKind::HostUnreachable
                | io::ErrorKind::NetworkUnreachable
                | io::ErrorKind::AddrNotAvailable => {
                    unreachable(format!("no connection to {host}: {error}"))
                }
                _ => Failure::passing(format!("the connection to {host} broke: {error}")),
            }
        }
        ureq::Error::ConnectProxyFailed(reason) => {
            unreachable(format!("the proxy gives no connection to {host}: {}", printable(&reason)))
        }
        // Their text quotes the URL.
        ureq::Error::BadUri(_) | ureq::Error::Http(_) => {
            Failure::lasting(Error::Invalid, format!("a URL or a header for {host} is malformed"))
        }
        other => Failure::passing(format!(
            "the exchange with {host} failed: {}",
            printable(&other.to_string())
        )),
    }
}

fn tls_failure(host: &str, error: &rustls::Error) -> Failure {
    let reason = printable(&error.to_string());
    match error {
        rustls::Error::InvalidCertificate(_) => Failure::lasting(
            Error::Unavailable,
            format!(
                "the certificate of {host} is not trusted ({reason}); \
                 add its authority to the system's, or name it in SSL_CERT_FILE"
            ),
        ),
        rustls::Error::InvalidMessage(_) => {
            Failure::passing(format!("{host} does not speak HTTPS ({reason})"))
                .advise(
                    "for plain HTTP, list the registry as insecure, or give S3 an http:// endpoint",
                )
                .retried(Retry::Briefly)
        }
        _ => Failure::passing(format!("TLS with {host} failed: {reason}")).retried(Retry::Briefly),
    }
}
