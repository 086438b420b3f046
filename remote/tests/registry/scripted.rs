//! What public registries do, and Debian's cannot be made to.

use std::time::Instant;

use dsec_remote::{Access, Error, Repository};
use tempfile::NamedTempFile;

use crate::support::servers::{Scripted, login, reply};
use crate::support::{HASTY, PATIENT, assert_fails, random_bytes};
use crate::{NO_LOGINS, digest_of, download, repository, scripted, upload};

fn anonymous(registry: &Scripted) -> Repository {
    repository(&registry.host(), Access::Push, NO_LOGINS, PATIENT)
}

fn cut(mut answer: Vec<u8>, missing: usize) -> Vec<u8> {
    answer.truncate(answer.len() - missing);
    answer
}

#[test]
fn a_login_does_not_follow_a_redirect_or_answer_a_strangers_challenge() {
    let storage = Scripted::start(|request| match request.method.as_str() {
        "GET" if request.target.starts_with("/good") => reply(200, &[], b"blob"),
        "PUT" => reply(201, &[], b""),
        _ => reply(
            401,
            &[("www-authenticate", "Bearer realm=\"/token\"")],
            b"<Error>X-Amz-Signature</Error>",
        ),
    });
    let elsewhere = storage.host();
    let registry = scripted(move |request| {
        let place = if request.target.ends_with(&digest_of(b"blob")) { "good" } else { "bad" };
        let location = format!("http://{elsewhere}/{place}?X-Amz-Signature=1");
        match request.header("authorization") {
            None => reply(401, &[("www-authenticate", "Basic realm=\"r\"")], b""),
            Some(_) => reply(
                if request.method == "POST" { 202 } else { 307 },
                &[("location", &location)],
                b"",
            ),
        }
    });
    let config = NamedTempFile::new().unwrap();
    std::fs::write(
        &config,
        format!(r#"{{"auths": {{"{}": {{"auth": "{}"}}}}}}"#, registry.host(), login()),
    )
    .unwrap();
    let repository = repository(&registry.host(), Access::Push, &config, PATIENT);

    assert_eq!(download(&repository, &digest_of(b"blob")).unwrap(), b"blob");
    assert_fails(download(&repository, &digest_of(b"other")), Error::Denied, &["401"]);
    upload(&repository, b"blob", &|_| ()).unwrap();
    let requests = storage.requests();
    assert_eq!(requests.len(), 3);
    assert!(requests.iter().all(|request| request.header("authorization").is_none()));
    assert_eq!(requests[2].query("X-Amz-Signature"), ["1"]);
}

#[test]
fn a_token_that_expires_in_a_download_is_renewed_even_where_ranges_are_ignored() {
    let layer = random_bytes(100_000);
    let (served, mut valid, mut missing) = (layer.clone(), 0, vec![0, 30_000, 90_000, 60_000]);
    let registry = scripted(move |request| {
        if request.target.starts_with("/token") {
            return reply(200, &[], format!(r#"{{"access_token": "{valid}"}}"#).as_bytes());
        }
        if request.header("authorization") != Some(&format!("Bearer {valid}")) {
            return reply(
                401,
                &[("www-authenticate", "Bearer realm=\"/token\",service=\"s\"")],
                b"",
            );
        }
        valid += 1;
        cut(reply(200, &[], &served), missing.pop().unwrap())
    });
    assert!(download(&anonymous(&registry), &digest_of(&layer)).unwrap() == layer);
    assert_eq!(registry.requests().last().unwrap().header("range"), Some("bytes=70000-"));
}

#[test]
fn a_range_that_leaves_a_gap_is_corrupt() {
    let registry = scripted(|request| match request.header("range") {
        None => cut(reply(200, &[], b"abcdef"), 4),
        Some(_) => reply(206, &[("content-range", "bytes 4-5/6")], b"ef"),
    });
    assert_fails(
        download(&anonymous(&registry), &digest_of(b"abcdef")),
        Error::Corrupt,
        &["wrong part"],
    );
}

#[test]
fn a_busy_registry_is_left_alone_for_as_long_as_it_asks() {
    let mut answers = vec![
        reply(200, &[], b"{}"),
        reply(429, &[("retry-after", "1")], b""),
        reply(503, &[], b""),
    ];
    let registry = scripted(move |_| answers.pop().unwrap());
    let start = Instant::now();
    assert_eq!(anonymous(&registry).manifest("v1").unwrap(), b"{}");
    assert!(start.elapsed().as_secs() >= 1);
}

#[test]
fn a_wait_longer_than_the_patience_is_not_begun() {
    for wait in ["3600", "Fri, 31 Dec 2100 23:59:59 GMT"] {
        let body = br#"{"errors": [{"code": "TOOMANYREQUESTS", "message": "pull rate limit"}]}"#;
        let registry = scripted(move |_| reply(429, &[("retry-after", wait)], body));
        assert_fails(
            anonymous(&registry).manifest("v1"),
            Error::Unavailable,
            &["pull rate limit", "try again in"],
        );
        assert_eq!(registry.requests().len(), 2);
    }
}

#[test]
fn a_registrys_words_are_made_short_and_harmless() {
    let body =
        format!(r#"{{"errors": [{{"message": "a\u001b[2J\nb\u202e{}"}}]}}"#, "c".repeat(10_000));
    let registry = scripted(move |_| reply(500, &[], body.as_bytes()));
    let result = repository(&registry.host(), Access::Pull, NO_LOGINS, 3 * HASTY).manifest("v1");
    let message = assert_fails(result, Error::Unavailable, &["a[2J bc", "HTTP 500"]);
    assert!(message.len() < 500, "{message}");
}

#[test]
fn what_is_no_usable_manifest_is_named() {
    let registry = scripted(|request| match request.target.rsplit('/').next().unwrap() {
        "old" => reply(200, &[], br#"{"schemaVersion": 1}"#),
        "huge" => reply(200, &[], &vec![b' '; 17 << 20]),
        "loop" => reply(302, &[("location", "loop")], b""),
        _ => reply(200, &[], b"<html>"),
    });
    let repository = anonymous(&registry);
    assert_fails(repository.manifest("old"), Error::Invalid, &["schema 1"]);
    assert_fails(repository.manifest("huge"), Error::Invalid, &["16 MiB"]);
    assert_fails(repository.manifest("loop"), Error::Unavailable, &["redirects"]);
    assert_fails(repository.manifest("page"), Error::Corrupt, &["not a manifest"]);
    assert_fails(repository.manifest("../../other/manifests/a"), Error::Invalid, &["neither"]);
    assert_fails(download(&repository, "sha256:../a"), Error::Invalid, &["not a digest"]);
}

#[test]
fn a_refused_connection_does_not_take_the_whole_patience() {
    // The near end of a connection holds a port on which nothing listens.
    let server = scripted(|_| Vec::new());
    let holder = std::net::TcpStream::connect(server.host()).unwrap();
    let host = holder.local_addr().unwrap().to_string();
    let result =
        repository(&host, Access::Pull, NO_LOGINS, std::time::Duration::MAX).manifest("v1");
    assert_fails(result, Error::Unavailable, &[&host, "refused"]);
}
