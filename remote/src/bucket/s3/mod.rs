//! A bucket in S3, or in a server that speaks its protocol.

mod address;
mod keys;

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use md5::{Digest, Md5};
use rusty_s3::actions::{ListObjectsV2, ListObjectsV2Response};
use rusty_s3::{Credentials, S3Action};
use ureq::http::Method;
use url::Url;

use self::keys::Keys;
use super::{Backend, Object};
use crate::Error;
use crate::http::{Body, Request, Response, host_and_port};
use crate::retry::{Failure, Outcome, Patience, Retry};

const DEFAULT_REGION: &str = "us-east-1";
/// Each attempt is signed anew, so this only has to cover a clock that is off.
const SIGNATURE_LIFETIME: Duration = Duration::from_secs(15 * 60);
const MAX_PAGE_LEN: u64 = 16 << 20;

pub(super) struct S3 {
    bucket: rusty_s3::Bucket,
    prefix: String,
    keys: Keys,
}

/// What a server said to a request that reached it.
enum Answer {
    Done(Box<Response>),
    /// `code` is S3's name for the reason, such as `NoSuchKey`.
    Refused {
        code: String,
        failure: Failure,
    },
}

impl Answer {
    fn done(self) -> Outcome<Response> {
        match self {
            Self::Done(response) => Ok(*response),
            Self::Refused { failure, .. } => Err(failure),
        }
    }

    fn is(&self, wanted: &str) -> bool {
        matches!(self, Self::Refused { code, .. } if code == wanted)
    }

    /// A bare 404 will not do for "no such key": it may come from a gateway, or be about the bucket.
    fn unless_missing(self) -> Outcome<Option<Response>> {
        if self.is("NoSuchKey") { Ok(None) } else { self.done().map(Some) }
    }
}

impl S3 {
    pub fn new(url: &Url, variable: &dyn Fn(&str) -> Option<String>) -> Result<Self, &'static str> {
        let (bucket, prefix) = address::parse(url, variable)?;
        Ok(Self { bucket, prefix, keys: Keys::new(variable)? })
    }

    fn object(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    fn send<'a>(
        &self,
        patience: &Patience,
        sign: impl FnOnce(Option<&Credentials>) -> Request<'a>,
    ) -> Outcome<Answer> {
        let keys = self.keys.current()?;
        let mut response = sign(keys.as_ref()).send(patience).map_err(Failure::patiently)?;
        if response.is_success() {
            return Ok(Answer::Done(Box::new(response)));
        }
        let text = response.text()?;
        let code = element(&text, "Code").to_owned();
        let mut failure = refusal(&response, &code, element(&text, "Message"));
        if response.status() == 403 || matches!(&*code, "ExpiredToken" | "InvalidToken") {
            failure.class = Error::Denied;
            failure = match &keys {
                _ if self.keys.have_replaced(keys.as_ref()) => failure.retried(Retry::Patiently),
                Some(_) => {
                    failure.advise("check the keys, and that they may get, put, delete and list")
                }
                None => failure.advise("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
            };
        }
        Ok(Answer::Refused { code, failure })
    }

    fn send_get(&self, key: &str, range: Option<&str>, patience: &Patience) -> Outcome<Answer> {
        self.send(patience, |keys| {
            let url = self.bucket.get_object(keys, &self.object(key)).sign(SIGNATURE_LIFETIME);
            range.into_iter().fold(Request::new(Method::GET, url), |request, range| {
                request.header("range", range)
            })
        })
    }

    fn send_list(&self, options: &[(&str, &str)], patience: &Patience) -> Outcome<Answer> {
        self.send(patience, |keys| {
            let mut action = self.bucket.list_objects_v2(keys);
            for &(name, value) in options {
                action.query_mut().insert(name, value);
            }
            Request::new(Method::GET, action.sign(SIGNATURE_LIFETIME))
        })
    }

    fn page(
        &self,
        directory: &str,
        token: Option<&str>,
        patience: &Patience,
    ) -> Outcome<ListObjectsV2Response> {
        let prefix = self.object(&format!("{directory}/"));
        let mut options = vec![("prefix", &*prefix), ("delimiter", "/")];
        options.extend(token.map(|token| ("continuation-token", token)));
        let xml = self.send_list(&options, patience)?.done()?.bytes(MAX_PAGE_LEN)?;
        let page =
            str::from_utf8(&xml).ok().and_then(|xml| ListObjectsV2::parse_response(xml).ok());
        // A server that repeats its token would keep the listing going for ever.
        page.filter(|page| token.is_none() || page.next_continuation_token.as_deref() != token)
            .ok_or_else(malformed_listing)
    }
}

impl Backend for S3 {
    fn create(&self, patience: &Patience) -> Outcome<()> {
        // Ask first: most keys may not create buckets, and in one region doing it twice resets the ACL.
        let probe = self.send_list(&[("prefix", &self.prefix), ("max-keys", "1")], patience)?;
        if !probe.is("NoSuchBucket") {
            return probe.done().map(Response::finish);
        }
        let configuration = match self.bucket.region() {
            DEFAULT_REGION => String::new(),
            region => format!(
                "<CreateBucketConfiguration xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">\
                 <LocationConstraint>{region}</LocationConstraint></CreateBucketConfiguration>"
            ),
        };
        let answer = self.send(patience, |keys| {
            let url = keys.map_or_else(
                || self.bucket.base_url().clone(),
                |keys| self.bucket.create_bucket(keys).sign(SIGNATURE_LIFETIME),
            );
            Request::new(Method::PUT, url).body(Body::Bytes(configuration.as_bytes()))
        })?;
        if answer.is("BucketAlreadyOwnedByYou") || answer.is("BucketAlreadyExists") {
            // Another host was quicker. The next attempt finds out whether the bucket is ours.
            return answer.done().map(drop).map_err(|failure| failure.retried(Retry::Briefly));
        }
        answer.done().map(Response::finish)
    }

    fn get(&self, key: &str, max_len: u64, patience: &Patience) -> Outcome<Option<Vec<u8>>> {
        let response = self.send_get(key, None, patience)?.unless_missing()?;
        response.map(|mut response| response.bytes(max_len)).transpose()
    }

    fn has(&self, key: &str, patience: &Patience) -> Outcome<bool> {
        // The answer to a HEAD has no body to say whether it is the key or the bucket that is missing.
        let answer = self.send_get(key, Some("bytes=0-0"), patience)?;
        let is_empty = answer.is("InvalidRange");
        Ok(is_empty || answer.unless_missing()?.map(Response::finish).is_some())
    }

    fn put(&self, key: &str, bytes: &[u8], patience: &Patience) -> Outcome<()> {
        // A signed URL does not cover the body, and a damaged chunk would stay in the store for good.
        let checksum = BASE64_STANDARD.encode(Md5::digest(bytes));
        let object = self.object(key);
        let answer = self.send(patience, |keys| {
            let mut action = self.bucket.put_object(keys, &object);
            action.headers_mut().insert("content-md5", &*checksum);
            let request = Request::new(Method::PUT, action.sign(SIGNATURE_LIFETIME));
            request.header("content-md5", &*checksum).body(Body::Bytes(bytes))
        })?;
        answer.done().map(Response::finish)
    }

    fn delete(&self, key: &str, patience: &Patience) -> Outcome<()> {
        let answer = self.send(patience, |keys| {
            let url = self.bucket.delete_object(keys, &self.object(key)).sign(SIGNATURE_LIFETIME);
            Request::new(Method::DELETE, url)
        })?;
        answer.unless_missing().map(|response| response.map_or((), Response::finish))
    }

    fn list(&self, directory: &str, patience: &Patience) -> Outcome<Vec<Object>> {
        let mut objects = Vec::new();
        let mut page = self.page(directory, None, patience)?;
        loop {
            for entry in page.contents {
                // Some tools mark a directory with an empty object.
                let Some(key) =
                    entry.key.strip_prefix(&self.prefix).filter(|key| !key.ends_with('/'))
                else {
                    continue;
                };
                let modified = entry.last_modified.as_deref().and_then(parse_time);
                let (size, modified) = entry.size.zip(modified).ok_or_else(malformed_listing)?;
                objects.push(Object { key: key.to_owned(), size, modified });
            }
            let Some(token) = page.next_continuation_token else { return Ok(objects) };
            // A page is progress: the next has a patience of its own, and its failure is the last.
            page = patience
                .renewed()
                .run(|patience| self.page(directory, Some(&token), patience))
                .map_err(|failure| failure.retried(Retry::Never))?;
        }
    }
}

fn refusal(response: &Response, code: &str, message: &str) -> Failure {
    let failure = response.refusal(format!("{code}: {message}").trim_matches([':', ' ']));
    let region = response.header("x-amz-bucket-region").map(crate::error::printable);
    match (response.status(), code, region) {
        (404, ..) => {
            let cure = format!("check that {} has the bucket", host_and_port(&response.url));
            Failure::passing(failure.cause).advise(&cure).retried(Retry::Briefly)
        }
        (307, ..)
        | (_, "RequestTimeout" | "IncompleteBody" | "BadDigest" | "OperationAborted", _) => {
            Failure::passing(failure.cause)
        }
        (301 | 400, "PermanentRedirect" | "AuthorizationQueryParametersError", Some(region)) => {
            failure.advise(&format!("add region={region} to the store's URL"))
        }
        _ => failure,
    }
}

fn parse_time(text: &str) -> Option<SystemTime> {
    text.parse::<jiff::Timestamp>().ok()?.try_into().ok()
}

fn malformed_listing() -> Failure {
    Failure::passing("the server's listing is malformed").retried(Retry::Briefly)
}

/// The text of an element of an error. The rest may quote the request with its signature.
fn element<'a>(xml: &'a str, name: &str) -> &'a str {
    let after = xml.split_once(&format!("<{name}>")).map_or("", |(_, after)| after);
    after.split('<').next().unwrap_or_default()
}
