//! Pushes to and pulls from Debian's registry.

use std::io::Read;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fs, thread};

use dsec_remote::{Access, Error};

use crate::support::servers::{Auth, Fault, Proxy, Registry, USER};
use crate::support::{HASTY, PATIENT, assert_fails, random_bytes, wait_until};
use crate::{NO_LOGINS, digest_of, download, repository, upload};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";

fn descriptor(media_type: &str, bytes: &[u8]) -> String {
    format!(
        r#"{{"mediaType": "{media_type}", "digest": "{}", "size": {}}}"#,
        digest_of(bytes),
        bytes.len()
    )
}

#[test]
fn what_is_pushed_is_pulled_with_every_kind_of_login() {
    for auth in [Auth::None, Auth::Basic, Auth::Token] {
        let registry = Registry::start(auth);
        let pusher = repository(&registry.host(), Access::Push, registry.docker_config(), PATIENT);
        let layer = random_bytes(3 << 20);
        let config = descriptor("application/vnd.oci.image.config.v1+json", b"{}");
        let layers = descriptor("application/vnd.oci.image.layer.v1.tar", &layer);
        let manifest = format!(
            r#"{{"schemaVersion": 2, "mediaType": "{MANIFEST}", "config": {config}, "layers": [{layers}]}}"#
        );
        let manifest = manifest.as_bytes();
        let index =
            format!(r#"{{"schemaVersion": 2, "manifests": [{}]}}"#, descriptor(MANIFEST, manifest));

        assert!(!pusher.has_blob(&digest_of(&layer)).unwrap());
        assert_fails(
            pusher.put_manifest("v1", MANIFEST, manifest),
            Error::Invalid,
            &["blob unknown"],
        );
        let progress = Mutex::new(Vec::new());
        let digest = upload(&pusher, &layer, &|sent| progress.lock().unwrap().push(sent)).unwrap();
        let progress = progress.into_inner().unwrap();
        assert!(progress.is_sorted() && progress.len() > 1 && progress.last() == Some(&(3 << 20)));
        assert!(pusher.has_blob(&digest).unwrap());
        upload(&pusher, b"{}", &|_| ()).unwrap();
        let empty = upload(&pusher, b"", &|_| ()).unwrap();
        pusher.put_manifest(&digest_of(manifest), MANIFEST, manifest).unwrap();
        pusher.put_manifest("v1", INDEX, index.as_bytes()).unwrap();

        let puller = repository(&registry.host(), Access::Pull, registry.docker_config(), PATIENT);
        thread::scope(|scope| {
            scope.spawn(|| assert_eq!(puller.manifest("v1").unwrap(), index.as_bytes()));
            scope.spawn(|| assert_eq!(puller.manifest(&digest_of(manifest)).unwrap(), manifest));
            scope.spawn(|| assert!(download(&puller, &digest).unwrap() == layer));
            scope.spawn(|| assert_eq!(download(&puller, &empty).unwrap(), b""));
        });
        assert_fails(
            puller.manifest("v2"),
            Error::NotFound,
            &["team/image:v2", "manifest unknown"],
        );
        assert_fails(download(&puller, &digest_of(b"?")), Error::NotFound, &["blob unknown"]);
        assert_eq!(registry.token_requests(), if auth == Auth::Token { 2 } else { 0 });
    }
}

#[test]
fn a_missing_or_wrong_login_is_denied_with_the_cure() {
    for auth in [Auth::Basic, Auth::Token] {
        let registry = Registry::start(auth);
        let host = registry.host();
        let anonymous = repository(&host, Access::Push, NO_LOGINS, PATIENT);
        let cure = format!("docker login {host}");
        assert_fails(anonymous.manifest("v1"), Error::Denied, &["authentication required", &cure]);
        assert_fails(upload(&anonymous, b"a", &|_| ()), Error::Denied, &[&cure]);

        let config = registry.docker_config();
        let wrong =
            format!(r#"{{"auths": {{"{host}": {{"username": "{USER}", "password": "sesame"}}}}}}"#);
        fs::write(&config, wrong).unwrap();
        let mistaken = repository(&host, Access::Pull, &config, PATIENT);
        assert_fails(mistaken.manifest("v1"), Error::Denied, &["check", config.to_str().unwrap()]);
        assert!(!format!("{mistaken:?}").contains("sesame"));
    }
}

#[test]
fn a_blob_that_does_not_match_its_digest_is_refused() {
    let registry = Registry::start(Auth::None);
    let pusher = repository(&registry.host(), Access::Push, NO_LOGINS, PATIENT);
    let empty = tempfile::tempfile().unwrap();
    assert_fails(pusher.put_blob(&digest_of(b"a"), &empty, &|_| ()), Error::Invalid, &["digest"]);
}

#[test]
fn a_download_goes_on_where_it_was_cut_or_stalled() {
    let registry = Registry::start(Auth::Token);
    let proxy = Proxy::to(registry.port());
    let through = |patience| {
        repository(&proxy.host(), Access::Push, registry.docker_config_for(&proxy.host()), patience)
    };
    // More than the buffers of the sockets hold.
    let layer = random_bytes(32 << 20);
    let digest = upload(&through(PATIENT), &layer, &|_| ()).unwrap();

    proxy.set(Fault::CutAfter(5 << 20));
    assert!(download(&through(PATIENT), &digest).unwrap() == layer);
    assert!(proxy.bytes_down() < 64 << 20, "it started over");

    proxy.set(Fault::None);
    let mut blob = through(Duration::from_secs(6)).blob(&digest).unwrap();
    proxy.set(Fault::Stall);
    let before = proxy.connections();
    let reader = thread::spawn(move || {
        let mut bytes = Vec::new();
        blob.read_to_end(&mut bytes).map(|_| bytes)
    });
    wait_until(|| proxy.connections() > before);
    proxy.set(Fault::None);
    assert!(reader.join().unwrap().unwrap() == layer);

    let mut blob = through(5 * HASTY).blob(&digest).unwrap();
    proxy.set(Fault::Down);
    for _ in 0..2 {
        let error = blob.read_to_end(&mut Vec::new()).unwrap_err().downcast::<Error>().unwrap();
        assert_fails(Err::<(), _>(error), Error::Unavailable, &[&digest, &proxy.host()]);
    }
}

#[test]
fn an_upload_that_is_cut_starts_over() {
    let registry = Registry::start(Auth::None);
    let proxy = Proxy::to(registry.port());
    let layer = random_bytes(4 << 20);
    proxy.set(Fault::CutAfter(1 << 20));
    let hasty = repository(&proxy.host(), Access::Push, NO_LOGINS, HASTY);
    assert_fails(upload(&hasty, &layer, &|_| ()), Error::Unavailable, &["upload", "tried for"]);

    let pusher = repository(&proxy.host(), Access::Push, NO_LOGINS, PATIENT);
    let last = AtomicU64::new(0);
    let heal_at_restart = |sent| {
        if last.swap(sent, Ordering::SeqCst) > sent {
            proxy.set(Fault::None);
        }
    };
    let digest = upload(&pusher, &layer, &heal_at_restart).unwrap();
    assert!(download(&pusher, &digest).unwrap() == layer);
}
