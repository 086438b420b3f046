//! Answers of Amazon and of gateways that the S3 server of the tests never gives.

#![allow(clippy::unwrap_used)]

mod support;

use std::time::Duration;

use dsec_remote::{Bucket, Error};
use support::servers::{SECRET_KEY, Scripted, reply};
use support::{HASTY, PATIENT, assert_fails, read};

/// A server that gives these answers in turn, and the last for ever.
fn answering(mut answers: Vec<Vec<u8>>, patience: Duration) -> (Scripted, Bucket) {
    let server =
        Scripted::start(
            move |_| if answers.len() > 1 { answers.remove(0) } else { answers[0].clone() },
        );
    let variable = |name: &str| match name {
        "AWS_ENDPOINT_URL" => Some(format!("http://{}", server.host())),
        "AWS_REGION" => Some("eu-west-1".to_owned()),
        "AWS_ACCESS_KEY_ID" => Some("id".to_owned()),
        "AWS_SECRET_ACCESS_KEY" => Some(SECRET_KEY.to_owned()),
        "AWS_SESSION_TOKEN" => Some("sesame".to_owned()),
        _ => None,
    };
    let bucket = Bucket::open_with("s3://pail", patience, &variable).unwrap();
    (server, bucket)
}

fn error(status: u16, code: &str, headers: &[(&str, &str)]) -> Vec<u8> {
    let xml = format!(
        "<Error><Code>{code}</Code><Message>Why</Message><Request>X-Amz-Signature</Request></Error>"
    );
    reply(status, headers, xml.as_bytes())
}

#[test]
fn a_put_carries_its_checksum_and_outlasts_a_busy_server() {
    let busy = [
        (503, "SlowDown"),
        (500, "InternalError"),
        (429, ""),
        (400, "RequestTimeout"),
        (400, "BadDigest"),
    ];
    let answers =
        busy.iter().map(|&(status, code)| error(status, code, &[])).chain([reply(200, &[], b"")]);
    let (server, bucket) = answering(answers.collect(), PATIENT);
    bucket.put("key", b"abc").unwrap();
    let last = &server.requests()[busy.len()];
    assert_eq!(last.header("content-md5"), Some("kAFQmDzST7DWlj99KOF/cg=="));
    assert_eq!(last.query("X-Amz-Security-Token"), ["sesame"]);
}

#[test]
fn the_404_of_a_gateway_is_not_a_missing_key() {
    let (_server, bucket) = answering(vec![reply(404, &[], b"no route")], HASTY);
    assert_fails(read(&bucket, "key"), Error::Unavailable, &["key"]);
    assert_fails(bucket.has("key"), Error::Unavailable, &["key"]);
}

#[test]
fn the_wrong_region_is_answered_with_the_right_one() {
    let moved = error(301, "PermanentRedirect", &[("x-amz-bucket-region", "ap-south-1")]);
    let (_server, bucket) = answering(vec![moved], PATIENT);
    assert_fails(read(&bucket, "key"), Error::Invalid, &["region=ap-south-1"]);
}

#[test]
fn an_expired_session_is_denied() {
    let (_server, bucket) = answering(vec![error(400, "ExpiredToken", &[])], PATIENT);
    assert_fails(read(&bucket, "key"), Error::Denied, &["ExpiredToken: Why"]);
}

#[test]
fn a_bucket_is_created_in_its_region_even_if_another_host_is_quicker() {
    let answers = vec![
        error(404, "NoSuchBucket", &[]),
        error(409, "BucketAlreadyOwnedByYou", &[]),
        reply(200, &[], b""),
    ];
    let (server, bucket) = answering(answers, PATIENT);
    bucket.create().unwrap();
    assert!(
        String::from_utf8_lossy(&server.requests()[1].body)
            .contains(">eu-west-1</LocationConstraint>")
    );
}
