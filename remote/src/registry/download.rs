//! A blob as one stream, over as many requests as it takes.

use std::io::{self, Read};
use std::sync::Arc;

use ureq::http::Method;

use super::refusal;
use super::session::Session;
use crate::http::Response;
use crate::retry::{Failure, Outcome, Patience};
use crate::{Error, Result};

pub(super) struct Download {
    session: Arc<Session>,
    digest: String,
    /// How many bytes the caller has had.
    delivered: u64,
    /// The length of the whole blob, once an answer has given it.
    len: Option<u64>,
    /// An error is final, and is the answer to every later read.
    source: Result<Option<Response>>,
}

impl Download {
    pub fn start(session: Arc<Session>, digest: &str) -> Result<Self> {
        let mut download =
            Self { session, digest: digest.to_owned(), delivered: 0, len: None, source: Ok(None) };
        let patience = download.session.patience();
        let response = patience.run(|patience| download.connect(patience));
        download.source = Ok(response.map_err(|failure| download.error(failure))?);
        Ok(download)
    }

    /// An answer whose next byte is the first that the caller lacks, or `None` if it lacks none.
    fn connect(&mut self, patience: &Patience) -> Outcome<Option<Response>> {
        // Always from the registry, since the URL that it redirected to may have expired.
        let path = format!("blobs/{}", self.digest);
        let mut request = self.session.request(Method::GET, &path, patience)?.transfer();
        if self.delivered > 0 {
            request = request.header("range", format!("bytes={}-", self.delivered));
        }
        let mut response = self.session.send(&request, patience)?;
        let (start, len) = match response.status() {
            200 => (0, response.header("content-length").and_then(|len| len.parse().ok())),
            206 => {
                content_range(&response).filter(|&(start, _)| start <= self.delivered).ok_or_else(
                    || Failure::lasting(Error::Corrupt, "the registry sent the wrong part of it"),
                )?
            }
            // A body of unknown length was cut just before its end.
            416 if self.delivered > 0 && self.len.is_none() => return Ok(None),
            _ => return Err(refusal(response)),
        };
        self.len = self.len.or(len);
        skip(&mut response, self.delivered - start)?;
        Ok(Some(response))
    }

    fn read_once(&mut self, buffer: &mut [u8]) -> Outcome<usize> {
        let Ok(Some(response)) = &mut self.source else { return Ok(0) };
        let count = response.read(buffer)?;
        if count == 0 && self.len.is_some_and(|len| self.delivered < len) {
            return Err(ended_early());
        }
        self.delivered += count as u64;
        Ok(count)
    }

    /// Every break gets the whole patience, so a download fails only when it makes no progress.
    fn resume(&mut self, failure: Failure, buffer: &mut [u8]) -> Outcome<usize> {
        let mut patience = self.session.patience();
        patience.wait_out(failure)?;
        patience.run(|patience| {
            self.source = Ok(self.connect(patience)?);
            self.read_once(buffer)
        })
    }

    fn error(&self, failure: Failure) -> Error {
        failure.into_error(format_args!("download {} from {}", self.digest, self.session.name()))
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Err(error) = &self.source {
            return Err(io::Error::other(error.clone()));
        }
        if buffer.is_empty() {
            return Ok(0);
        }
        self.read_once(buffer).or_else(|failure| self.resume(failure, buffer)).map_err(|failure| {
            let error = self.error(failure);
            self.source = Err(error.clone());
            io::Error::other(error)
        })
    }
}

/// The start and the whole length in `bytes START-END/LENGTH`, where the length may be `*`.
fn content_range(response: &Response) -> Option<(u64, Option<u64>)> {
    let (range, len) = response.header("content-range")?.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, len.parse().ok()))
}

/// A server that ignores `Range` starts over.
fn skip(response: &mut Response, mut count: u64) -> Outcome<()> {
    let mut scratch = [0; 16 << 10];
    while count > 0 {
        let wanted = scratch.len().min(usize::try_from(count).unwrap_or(usize::MAX));
        match response.read(&mut scratch[..wanted])? {
            0 => return Err(ended_early()),
            read => count -= read as u64,
        }
    }
    Ok(())
}

fn ended_early() -> Failure {
    Failure::passing("the registry sent only a part of it")
}
