//! What a sandbox sees of its image.

use std::fs;

use serde_json::json;
use tar::EntryType;

use super::Suite;
use crate::support::census::allocated;
use crate::support::images::{BUSYBOX, with_mode};
use crate::support::process::Drive;
use crate::support::tarball::{Tarball, tarball};
use crate::support::{eventually, noise, sha256};

cases![
    the_images_environment_directory_and_user_are_the_defaults,
    whiteouts_hide_lower_layers_and_never_show,
    links_cross_layers_and_dot_dot_stops_at_the_root,
    modes_owners_and_capabilities_are_kept,
    a_hundred_layers_stack_in_order,
    writes_reach_neither_the_image_nor_a_neighbour,
    a_sandbox_outlives_its_image,
];

/// What `script` prints in an image with `layers` on top of busybox.
#[track_caller]
fn seen_in(suite: &Suite, layers: &[Tarball], script: &str) -> String {
    suite.home.import("layered", layers, &json!({}));
    suite.run("--image layered", script).succeeds()
}

fn the_images_environment_directory_and_user_are_the_defaults(suite: &Suite) {
    let tool = with_mode(tarball(), "opt/bin/tool", 0o755, "#!/bin/sh\necho tool\n");
    let config = json!({
        "Env": ["A=x y", "PATH=/opt/bin:/bin"], "WorkingDir": "/app", "User": "1234",
        "Entrypoint": ["false"],
    });
    suite.home.import("configured", &[tool], &config);
    let sandbox = suite.create("--image configured");
    let report = r#"echo "$A|$PATH|$PWD|$(id -u):$(id -g)|$HOME""#;
    assert_eq!(sandbox.sh(report), "x y|/opt/bin:/bin|/app|1234:0|/\n");
    assert_eq!(suite.home.dsec(&format!("exec {} tool", sandbox.id)).succeeds(), "tool\n");
    let overridden = sandbox.exec("-e A=z -u root -w /tmp", report).succeeds();
    assert_eq!(overridden, "z|/opt/bin:/bin|/tmp|0:0|/root\n");
}

fn whiteouts_hide_lower_layers_and_never_show(suite: &Suite) {
    let layers = [
        tarball().file("d/old", "").file("x", "first").file("y", ""),
        tarball().file("d/.new", "").file("d/.wh..wh..opq", "").file(".wh.x", "").file(".wh.y", ""),
        tarball().file("x", "third\n"),
    ];
    let script = "ls -A /d; cat /x; find / -xdev -name '.wh.*' -o -name y";
    assert_eq!(seen_in(suite, &layers, script), ".new\nthird\n");
}

fn links_cross_layers_and_dot_dot_stops_at_the_root(suite: &Suite) {
    let outside = suite.home.scratch("outside");
    fs::create_dir(&outside).unwrap();
    let (there, up) = (outside.to_str().unwrap(), "../".repeat(12));
    let layers = [
        tarball()
            .file("usr/lib/base", "base\n")
            .symlink("lib", "usr/lib")
            .dir(&there[1..], 0o755, 0)
            .symlink("escape", &format!("{up}{there}")),
        tarball()
            .file("lib/added", "added\n")
            .hard_link("hard", "usr/lib/base")
            .symlink("soft", "../../lib/base")
            .file("escape/by-link", "link\n")
            .file(&format!("{up}{there}/by-name"), "name\n"),
    ];
    let script = format!(
        "readlink /lib; cat /usr/lib/added /soft {there}/*; stat -c %h /hard; test /hard -ef /soft"
    );
    assert_eq!(seen_in(suite, &layers, &script), "usr/lib\nadded\nbase\nlink\nname\n2\n");
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
}

fn modes_owners_and_capabilities_are_kept(suite: &Suite) {
    // Version 2, with `cap_net_raw` permitted and effective.
    let capability = [0x0200_0001_u32, 1 << 13, 0, 0, 0].map(u32::to_le_bytes).concat();
    let layer = with_mode(tarball(), "setuid", 0o4755, "")
        .dir("sticky", 0o1777, 0)
        .entry(EntryType::Regular, "owned", b"", |header| {
            header.set_uid(1234);
            header.set_gid(5678);
        })
        .pax("SCHILY.xattr.security.capability", capability);
    let layer = with_mode(layer, "capable/grep", 0o755, fs::read(BUSYBOX).unwrap());
    suite.home.import("modes", &[layer], &json!({ "User": "app" }));
    let sandbox = suite.create("--image modes");

    let attributes = "stat -c '%a %u:%g' /setuid /sticky /owned";
    assert_eq!(sandbox.sh(attributes), "4755 0:0\n1777 0:0\n644 1234:5678\n");
    let gained = sandbox.sh("/capable/grep CapEff /proc/self/status");
    assert_eq!(gained, "CapEff:\t0000000000002000\n");
    // A write copies each up from the image, with its attributes.
    sandbox.exec("-u root", "touch /setuid /sticky/new /owned").succeeds();
    assert_eq!(sandbox.sh(attributes), "4755 0:0\n1777 0:0\n644 1234:5678\n");
}

fn a_hundred_layers_stack_in_order(suite: &Suite) {
    let layer =
        |number| tarball().file(&format!("each/{number}"), "").file("top", format!("{number}"));
    let layers: Vec<_> = (1..=100).map(layer).collect();
    assert_eq!(seen_in(suite, &layers, "ls /each | wc -l; cat /top"), "100\n100");
}

fn writes_reach_neither_the_image_nor_a_neighbour(suite: &Suite) {
    let sandbox = suite.create("--image busybox");
    sandbox.sh("echo changed >/etc/group; rm /bin/ls; mv /home /moved; test -d /moved/app");
    let untouched = "head -n 1 /etc/group; /bin/ls /home";
    assert_eq!(suite.shared().sh(untouched), "root:x:0:\napp\n");
    assert_eq!(suite.run("--image busybox", untouched).succeeds(), "root:x:0:\napp\n");
}

fn a_sandbox_outlives_its_image(suite: &Suite) {
    let (home, data) = (&suite.home, noise(1 << 20));
    let store = || allocated(home.path().join("store"));
    // The first microVM adds its template to the store.
    suite.shared();
    let before = store();
    let said = home.import("doomed:1", &[tarball().file("data", &data)], &json!({}));
    assert!(said.starts_with("doomed:1: ") && said.ends_with(" in 2 layers\n"), "{said}");
    assert!(home.dsec("image ls").succeeds().contains("\ndoomed:1 "));
    let sandbox = suite.create("--image doomed:1");

    home.dsec("image rm doomed:1").succeeds();
    assert_eq!(sandbox.sh("sha256sum /data")[..64], sha256(data));
    assert!(!home.dsec("image ls --json").json().to_string().contains("doomed"));
    suite.dsec("create", "--image doomed:1").is_refused(&["doomed:1", "dsec image import"]);
    drop(sandbox);
    eventually(store, |size| *size < before + (1 << 19));
}
