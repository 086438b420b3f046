//! Things that happen while creates are under way.

use rustix::process::Signal;
use serde_json::json;

use crate::support::eventually;
use crate::support::home::{DSEC, Home};
use crate::support::process::Drive;
use crate::support::tarball::tarball;

#[test]
fn an_interrupted_create_leaves_no_sandbox() {
    let home = Home::new();
    home.import("busybox", &[], &json!({}));
    let mut create = home.dsec("create --kind container --image busybox -n 2000").start();
    eventually(|| home.sandboxes().len(), |made| *made > 0);
    create.signal(Signal::TERM);
    assert_eq!(create.finish().exits_with(125).says(&["interrupted"]).text(), "");
    assert_eq!(home.sandboxes(), []);
}

#[test]
fn replacing_an_image_fails_none_of_the_creates_that_wait_for_it() {
    let home = Home::new();
    let version = |text| home.import("app", &[tarball().file("version", text)], &json!({}));
    version("1\n");
    let mut run = home.dsec("run --kind container --image app -n 100 cat /version").start();
    eventually(|| home.sandboxes().len(), |made| *made > 0);
    version("2\n");
    assert_eq!(run.finish().exits_with(0).text().lines().count(), 100);
}

#[test]
fn under_nohup_a_hangup_does_not_reach_the_command() {
    let home = Home::new();
    home.import("busybox", &[], &json!({}));
    let mut nohup = home.command("nohup");
    nohup.args([DSEC, "run", "-i", "--kind", "container", "--image", "busybox"]);
    let mut run = nohup.args(["sh", "-c", "echo ready; cat"]).start();
    run.expect("ready").signal(Signal::HUP);
    run.send("still here");
    run.expect("still here").finish().exits_with(0);
}
