//! The forms of `config.json`.

use std::fs;

use dsec_remote::{Access, Error, Result};
use tempfile::NamedTempFile;

use crate::support::servers::{PASSWORD, Request, USER, login, reply};
use crate::support::{PATIENT, assert_fails};
use crate::{repository, scripted};

/// What a token server is sent under this configuration, in which `HOST` is the registry.
pub fn token_request(config: &str) -> Result<Request> {
    let registry = scripted(|request| match request.header("authorization") {
        _ if request.target.starts_with("/token") => reply(200, &[], br#"{"token": "t"}"#),
        Some("Bearer t") => reply(200, &[], b"{}"),
        _ => reply(401, &[("www-authenticate", "Bearer realm=\"/token\",service=\"s\"")], b""),
    });
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, config.replace("HOST", &registry.host()).replace("LOGIN", &login())).unwrap();
    repository(&registry.host(), Access::Pull, &file, PATIENT).manifest("v1")?;
    Ok(registry
        .requests()
        .into_iter()
        .find(|request| request.target.starts_with("/token"))
        .unwrap())
}

#[test]
fn a_login_is_found_in_each_of_its_spellings() {
    for config in [
        r#"{"auths": {"HOST": {"auth": "LOGIN", "identitytoken": ""}}, "credsStore": "unused"}"#,
        "\u{feff}{\"auths\": {\"http://HOST\": {\"auth\": \"LOGIN\"}}, \"credHelpers\": null}",
        r#"{"auths": {"https://HOST/v2/": {"auth": "LOGIN"}}}"#,
        &format!(
            r#"{{"auths": {{"HOST": {{"auth": "", "username": "{USER}", "password": "{PASSWORD}"}}}}}}"#
        ),
    ] {
        let request = token_request(config).unwrap();
        assert_eq!(
            request.header("authorization"),
            Some(&*format!("Basic {}", login())),
            "{config}"
        );
        assert_eq!(request.query("scope"), ["repository:team/image:pull"]);
    }
}

#[test]
fn the_login_of_another_host_is_not_sent() {
    for config in [
        "",
        "{}",
        r#"{"auths": {"127.0.0.1": {"auth": "LOGIN"}, "HOST0": {"auth": "LOGIN"}, "HOST": {}}}"#,
    ] {
        assert_eq!(token_request(config).unwrap().header("authorization"), None);
    }
}

#[test]
fn an_identity_token_is_traded_by_oauth() {
    let request =
        token_request(r#"{"auths": {"HOST": {"auth": "LOGIN", "identitytoken": "a+b"}}}"#).unwrap();
    assert_eq!(request.method, "POST");
    assert_eq!(
        String::from_utf8(request.body).unwrap(),
        "grant_type=refresh_token&client_id=dsec&refresh_token=a%2Bb&service=s&scope=repository%3Ateam%2Fimage%3Apull"
    );
}

#[test]
fn a_malformed_file_is_named_and_not_quoted() {
    assert_fails(
        token_request(r#"{"auths": "sesame"}"#),
        Error::Invalid,
        &["line 1", "docker login"],
    );
    assert_fails(
        token_request(r#"{"auths": {"HOST": {"auth": "sesame"}}}"#),
        Error::Invalid,
        &["base64"],
    );
}
