//! `dsec image pull`.

use std::fs;

use serde_json::json;

use crate::servers::{Auth, Fault, Proxy, Registry};
use crate::support::census::{entries, files};
use crate::support::home::Home;
use crate::support::images::{archive, busybox};
use crate::support::process::Drive;
use crate::support::tarball::tarball;
use crate::support::{noise, sha256};

const BULK: usize = 6 << 20;

/// Each image has busybox, one large layer that all have, and its name in `/name`.
fn publish(home: &Home, registry: &Registry, names: &[&str]) {
    for name in names {
        let layers = [busybox(), tarball().file("bulk", noise(BULK)), tarball().file("name", name)];
        fs::write(home.scratch("image.tar"), archive(&layers, &json!({}))).unwrap();
        let to = format!("docker://{}/{name}", registry.host());
        home.sh(&format!("skopeo copy -q --dest-tls-verify=false docker-archive:image.tar {to}"));
    }
}

#[test]
fn many_creates_pull_once_and_relatives_share_their_layers() {
    let (home, registry) = (Home::new(), Registry::start(Auth::None));
    let proxy = Proxy::to(registry.port());
    publish(&home, &registry, &["team/a:1", "team/b:1"]);
    home.configure(&format!("store = {:?}", home.scratch("shared")));
    home.dsec("ls").env("DSEC_REGISTRY", proxy.host()).succeeds();

    let mut runs: Vec<_> =
        (0..16).map(|_| home.run("--image team/a:1", "cat /name").start()).collect();
    runs.iter_mut().for_each(|run| assert_eq!(run.finish().exits_with(0).text(), "team/a:1"));
    let first = proxy.bytes_down();
    assert!((BULK..2 * BULK).contains(&first.try_into().unwrap()), "{first}");

    let mut spec = dsec_protocol::api::Spec::default();
    (spec.kind, spec.image) = ("container".parse().ok(), Some("team/b:1".to_owned()));
    let id = crate::support::block_on(home.client().create(spec)).unwrap().id;
    let seen = home.exec(id.as_str(), "", "cat /name; sha256sum </bulk").succeeds();
    assert_eq!(seen, format!("team/b:1{}  -\n", sha256(noise(BULK))));
    assert!(proxy.bytes_down() - first < 100_000);
    home.dsec("create --kind container --image team/c").is_refused(&["team/c", "not in the store"]);
}

#[test]
fn an_index_yields_this_platform_and_a_digest_is_checked() {
    let (home, registry) = (Home::new(), Registry::start(Auth::None));
    let host = registry.host();
    fs::write(home.scratch("root.tar"), busybox().bytes()).unwrap();
    home.sh(&format!(
        r#"for arch in arm64 amd64 s390x; do
               image=$(buildah from scratch); echo $arch >arch; buildah add -q $image root.tar arch /
               buildah config --arch $arch $image; buildah commit -q --manifest all $image $arch
           done
           buildah manifest push -q --all --tls-verify=false --digestfile digest all docker://{host}/all
           buildah push -q --tls-verify=false --format v2s2 arm64 docker://{host}/foreign"#
    ));
    let digest = fs::read_to_string(home.scratch("digest")).unwrap();
    for reference in [format!("{host}/all"), format!("{host}/all@{digest}")] {
        home.dsec(&format!("image pull {reference} pulled")).succeeds();
        assert_eq!(home.run("--image pulled", "cat /arch").succeeds(), "amd64\n");
    }
    home.dsec(&format!("image pull {host}/foreign")).is_refused(&["linux/arm64", "linux/amd64"]);
    home.dsec(&format!("image pull {host}/all@sha256:{}", sha256("x"))).is_refused(&["all@sha256"]);
    home.dsec(&format!("image pull {host}/all host")).is_refused(&["built-in"]);
}

#[test]
fn a_private_registry_takes_the_users_credentials_and_no_log_shows_them() {
    let (home, registry) = (Home::new(), Registry::start(Auth::Basic));
    home.log_in(&registry.docker_config());
    publish(&home, &registry, &["private"]);
    let pull = || home.dsec(&format!("image pull {}/private", registry.host()));
    pull().env("DOCKER_CONFIG", "nowhere").is_refused(&["private", "login"]);
    pull().succeeds();
    let secret = crate::servers::login();
    let has_secret =
        |path: &_| fs::read(path).is_ok_and(|it| String::from_utf8_lossy(&it).contains(&secret));
    assert_eq!(files(home.path()).into_iter().find(has_secret), None);
}

#[test]
fn a_pull_goes_on_after_a_cut_and_never_keeps_wrong_bytes() {
    let (home, registry) = (Home::new(), Registry::start(Auth::None));
    let proxy = Proxy::to(registry.port());
    publish(&home, &registry, &["image"]);
    home.configure("store_patience = '3s'");
    let pull = || home.dsec(&format!("image pull {}/image pulled", proxy.host()));
    for fault in [Fault::Corrupt, Fault::Down] {
        proxy.set(fault);
        pull().finish().exits_with(125);
        assert_eq!(home.dsec("image ls --json").json(), json!([]));
        assert_eq!(entries(home.path().join("store/staging")).len(), 0);
    }
    proxy.set(Fault::CutAfter(1 << 20));
    pull().succeeds();
    assert_eq!(home.run("--image pulled", "sha256sum /bulk").succeeds()[..64], sha256(noise(BULK)));
}

#[test]
fn a_list_reports_each_failure_and_is_resumed() {
    let (home, registry) = (Home::new(), Registry::start(Auth::None));
    let host = registry.host();
    publish(&home, &registry, &["a", "b"]);
    let list = format!("# tasks\r\n{host}/a\r\n{host}/late\r\n{host}/Bad!\r\n{host}/b short\r\n");
    home.write(&[("list", &list)]);
    let pull = || home.dsec("image pull --from-file list").finish().exits_with(125);
    pull().says(&["list:3: ", "list:4: ", "2 pulled, 0 already in the store, 2 failed"]);
    publish(&home, &registry, &["late"]);
    pull().says(&["list:4: ", "1 pulled, 2 already in the store, 1 failed"]);
    assert_eq!(home.run("--image short", "cat /name").succeeds(), "b");
}
