//! An answer whose body has yet to be read.

use std::io::Read;
use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use ureq::BodyReader;
use ureq::http::{self, HeaderMap, StatusCode};
use url::Url;

use super::failure;
use crate::Error;
use crate::error::printable;
use crate::retry::{Failure, Outcome};

const MAX_ERROR_BODY: u64 = 64 << 10;
/// The most memory that is set aside on the word of a header.
const MAX_RESERVATION: u64 = 16 << 20;

pub(crate) struct Response {
    /// Where the answer came from.
    pub url: Url,
    status: StatusCode,
    headers: HeaderMap,
    body: BodyReader<'static>,
}

impl Response {
    pub(super) fn new(url: Url, answer: http::Response<ureq::Body>) -> Self {
        let (head, body) = answer.into_parts();
        Self { url, status: head.status, headers: head.headers, body: body.into_reader() }
    }

    pub fn status(&self) -> u16 {
        self.status.as_u16()
    }

    pub fn is_success(&self) -> bool {
        self.status.is_success()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers(name).next()
    }

    pub fn headers<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok())
    }

    /// The `Location` header, which may be relative.
    pub fn location(&self) -> Option<Url> {
        let url = self.url.join(self.header("location")?).ok()?;
        matches!(url.scheme(), "http" | "https").then_some(url)
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> Outcome<usize> {
        self.body.read(buffer).map_err(|error| failure(&self.url, error.into()).patiently())
    }

    /// The body, cut one byte after `max_len` so that the caller can tell that it is too long.
    pub fn bytes(&mut self, max_len: u64) -> Outcome<Vec<u8>> {
        let promised = self.header("content-length").and_then(|len| len.parse().ok()).unwrap_or(0);
        let reserved = max_len.min(promised).min(MAX_RESERVATION);
        let mut bytes = Vec::with_capacity(usize::try_from(reserved).unwrap_or(0));
        match self.body.by_ref().take(max_len.saturating_add(1)).read_to_end(&mut bytes) {
            Ok(_) => Ok(bytes),
            Err(error) => Err(failure(&self.url, error.into()).patiently()),
        }
    }

    /// The start of a body that explains a status.
    pub fn text(&mut self) -> Outcome<String> {
        Ok(String::from_utf8_lossy(&self.bytes(MAX_ERROR_BODY)?).into_owned())
    }

    /// Reads the body to its end, which is what frees the connection for the next request.
    pub fn finish(mut self) {
        let _ = self.bytes(MAX_ERROR_BODY);
    }

    /// What this status means as a failure, with the server's own `explanation`.
    pub fn refusal(&self, explanation: &str) -> Failure {
        let cause = match printable(explanation) {
            words if words.is_empty() => format!("HTTP {}", self.status),
            words => format!("{words} (HTTP {})", self.status()),
        };
        match self.status() {
            401 | 403 => Failure::lasting(Error::Denied, cause),
            404 => Failure::lasting(Error::NotFound, cause),
            408 | 429 | 500.. => Failure {
                retry_after: self.retry_after().unwrap_or_default(),
                ..Failure::passing(cause)
            },
            _ => Failure::lasting(Error::Invalid, cause),
        }
    }

    /// The header holds seconds or a date.
    fn retry_after(&self) -> Option<Duration> {
        let value = self.header("retry-after")?.trim();
        if let Ok(seconds) = value.parse() {
            return Some(Duration::from_secs(seconds));
        }
        let date = DateTimeParser::new().parse_timestamp(value).ok()?;
        date.duration_since(Timestamp::now()).try_into().ok()
    }
}
