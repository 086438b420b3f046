//! What depends on variables. Each test runs itself again in a process that has them.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, fs, thread};

use dsec_remote::{Access, Error, Reference, Registries};
use tempfile::TempDir;

use crate::logins::token_request;
use crate::support::servers::{Auth, PASSWORD, Registry, Scripted, USER, login, reply};
use crate::support::{HASTY, PATIENT, assert_fails};
use crate::{NO_LOGINS, download, repository, scripted, upload};

/// What the first run passes to the second.
const ARGUMENT: &str = "RERUN_WITH";

fn rerun(argument: &str, variables: &[(&str, &str)]) {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]);
    let output = command
        .env_clear()
        .env(ARGUMENT, argument)
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}

/// A repository with the logins that the environment leads to.
fn by_default(host: &str) -> dsec_remote::Repository {
    let reference = Reference::parse("image", host).unwrap();
    Registries::new(Vec::new(), PATIENT).repository(&reference, Access::Push, None)
}

#[test]
fn https_needs_a_trusted_certificate() {
    if let Ok(host) = env::var(ARGUMENT) {
        let repository = by_default(&host);
        let digest = upload(&repository, b"blob", &|_| ()).unwrap();
        return assert_eq!(download(&repository, &digest).unwrap(), b"blob");
    }
    let registry = Registry::start_with_tls(Auth::Basic);
    let untrusting =
        repository(&registry.host(), Access::Pull, NO_LOGINS, std::time::Duration::MAX);
    assert_fails(untrusting.manifest("v1"), Error::Unavailable, &["not trusted", "SSL_CERT_FILE"]);
    let (certificate, config) = (registry.certificate(), registry.docker_config());
    let directory = config.parent().unwrap().to_str().unwrap();
    rerun(
        &registry.host(),
        &[("SSL_CERT_FILE", certificate.to_str().unwrap()), ("DOCKER_CONFIG", directory)],
    );
}

#[test]
fn the_login_for_an_https_registry_never_goes_over_plain_http() {
    if let Ok(host) = env::var(ARGUMENT) {
        assert_fails(by_default(&host).manifest("v1"), Error::Denied, &["plain HTTP"]);
        return;
    }
    let registry = Registry::start_with_tls(Auth::Token);
    let (certificate, home) = (registry.certificate(), TempDir::new().unwrap());
    symlink(registry.docker_config().parent().unwrap(), home.path().join(".docker")).unwrap();
    let variables =
        [("SSL_CERT_FILE", certificate.to_str().unwrap()), ("HOME", home.path().to_str().unwrap())];
    rerun(&registry.host(), &variables);
    assert_eq!(registry.token_requests(), 0);
}

#[test]
fn a_proxy_is_used_for_all_but_loopback_and_plain_http_only_for_insecure_hosts() {
    if env::var(ARGUMENT).is_ok() {
        let local = scripted(|_| reply(200, &[], b"{}"));
        repository(&local.host(), Access::Pull, NO_LOGINS, PATIENT).manifest("v1").unwrap();
        // Only the proxy, which refuses, ever hears of these names.
        let registries = Registries::new(vec!["listed.invalid".to_owned()], 2 * HASTY);
        for host in ["listed.invalid", "unlisted.invalid"] {
            let repository =
                registries.repository(&Reference::parse("a", host).unwrap(), Access::Pull, None);
            assert_fails(repository.manifest("v1"), Error::Unavailable, &[host]);
        }
        return;
    }
    let proxy = Scripted::start(|_| reply(403, &[], b""));
    let url = format!("http://{}", proxy.host());
    rerun("", &[("https_proxy", &url), ("http_proxy", &url), ("DOCKER_CONFIG", "/nonexistent")]);
    let mut targets: Vec<_> = proxy.requests().into_iter().map(|request| request.target).collect();
    targets.sort();
    targets.dedup();
    assert_eq!(targets, ["listed.invalid:443", "listed.invalid:80", "unlisted.invalid:443"]);
}

#[test]
fn credential_helpers_are_asked_and_their_failures_named() {
    if let Ok(config) = env::var(ARGUMENT) {
        let with = |helper: &str| token_request(&format!(r#"{{"credsStore": "{helper}"}}"#));
        let basic = format!("Basic {}", login());
        assert_eq!(with("good").unwrap().header("authorization"), Some(&*basic));
        let preferred = r#"{"credHelpers": {"HOST": "good"}, "credsStore": "locked", "auths": {"HOST": {"auth": "?"}}}"#;
        assert_eq!(token_request(preferred).unwrap().header("authorization"), Some(&*basic));
        assert_eq!(with("token").unwrap().method, "POST");
        assert_eq!(with("empty").unwrap().header("authorization"), None);
        assert_fails(
            with("locked"),
            Error::Denied,
            &["docker-credential-locked", "the keyring is locked"],
        );
        assert_fails(with("garbled"), Error::Denied, &["JSON"]);
        assert_fails(with("absent"), Error::Denied, &["docker-credential-absent", "No such file"]);

        fs::write(&config, r#"{"credsStore": "hung"}"#).unwrap();
        let registry = scripted(|_| reply(401, &[("www-authenticate", "Basic")], b""));
        let result = repository(&registry.host(), Access::Pull, config, 3 * HASTY).manifest("v1");
        assert_fails(result, Error::Denied, &["timed out"]);
        return;
    }
    let bin = TempDir::new().unwrap();
    for (name, script) in [
        (
            "good",
            &*format!(
                r#"grep -q '^127.0.0.1:' && echo '{{"Username": "{USER}", "Secret": "{PASSWORD}"}}'"#
            ),
        ),
        ("token", r#"echo '{"Username": "<token>", "Secret": "sesame"}'"#),
        ("empty", "echo credentials not found in native keychain; exit 1"),
        ("locked", "echo the keyring is locked; exit 1"),
        ("garbled", "echo sesame"),
        ("hung", "exec sleep 600"),
    ] {
        let path = bin.path().join(format!("docker-credential-{name}"));
        fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    }
    let path = format!("{}:/usr/bin:/bin", bin.path().display());
    rerun(bin.path().join("config.json").to_str().unwrap(), &[("PATH", &path)]);
}
