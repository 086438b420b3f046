//! Hosts that lack something.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use serde_json::json;

use crate::support::census::{files, proc_file};
use crate::support::home::{DSEC, Home};
use crate::support::noise;
use crate::support::process::Drive;
use crate::support::tarball::tarball;

const NOBODY: u32 = 65_534;

#[test]
fn without_root_the_cure_is_sudo() {
    let home = Home::new();
    // The build directory may be closed to other users.
    fs::set_permissions(home.scratch(""), Permissions::from_mode(0o755)).unwrap();
    home.command("install").args([DSEC, "dsec"]).succeeds();
    let as_nobody = |words: &str| {
        let mut command = home.command(home.scratch("dsec"));
        command.uid(NOBODY).gid(NOBODY).args(words.split(' '));
        command
    };
    as_nobody("run true").is_refused(&["needs root", "sudo"]);
    assert!(as_nobody("doctor").finish().exits_with(1).text().contains("sudo"));
    assert!(!home.path().exists());

    home.dsec("ls").succeeds();
    as_nobody("ls").is_refused(&["needs root", "sudo"]);
}

#[test]
fn a_microvm_runs_where_doctor_says_so_and_elsewhere_is_refused_for_doctors_reason() {
    let home = Home::new();
    home.import("busybox", &[], &json!({}));
    let report = home.dsec("doctor --json").json();
    let checks = report["checks"].as_array().unwrap();
    let in_hardware =
        proc_file(".", "cpuinfo").split_whitespace().any(|flag| ["vmx", "svm"].contains(&flag));
    let kvm = checks.iter().find(|check| check["name"] == "KVM").unwrap();
    assert_eq!(kvm["ok"], in_hardware && fs::exists("/dev/kvm").unwrap());
    assert_eq!(kvm["detail"].as_str().unwrap().contains("--kind container"), !in_hardware);

    let mut run = home.dsec("run --kind microvm --image busybox echo ran");
    match checks.iter().find(|check| check["for"] == "microvm" && check["ok"] == false) {
        None => assert_eq!(run.succeeds(), "ran\n"),
        Some(check) => {
            run.is_refused(&["cannot run a microvm", check["detail"].as_str().unwrap()]);
            home.assert_empty();
        }
    }
}

#[test]
fn a_full_disk_refuses_imports_and_creates_and_keeps_nothing_of_them() {
    let home = Home::on_small_disk("12m");
    home.import("busybox", &[], &json!({}));
    let before = files(home.path().join("store"));
    fs::write(home.scratch("large.tar"), tarball().file("large", noise(16 << 20)).bytes()).unwrap();

    home.dsec("image import large.tar large").is_refused(&["no space left", "free some"]);
    home.dsec("run --kind container true").is_refused(&["no space left", "free some"]);
    home.dsec("run --kind container --image busybox true").is_refused(&["is full", "free some"]);
    assert_eq!(files(home.path().join("store")), before);
    home.assert_empty();
}

#[test]
fn a_daemon_that_cannot_start_on_a_full_disk_says_so() {
    let home = Home::on_small_disk("1m");
    fs::write(home.path().join("dsec-home"), vec![0; 1 << 20]).unwrap();
    let finished = home.dsec("ls").finish();
    fs::write(home.path().join("dsec-home"), "").unwrap();
    finished.exits_with(125).says(&["space", "free some"]);
    home.dsec("ls").succeeds();
}

#[test]
fn a_write_that_the_hosts_full_disk_fails_is_not_blamed_on_the_command() {
    let home = Home::on_small_disk("64m");
    home.import("busybox", &[], &json!({}));
    // With this little memory the file cannot stay in the cache.
    let mut run = home.dsec("run --kind container --image busybox --memory 32M -- sh -ec");
    let script = "data() { yes $(seq 999) | head -c 100000000; }; data >/f; data | cmp - /f";
    let finished = run.arg(script).finish();
    finished.exits_with(125).says(&["host's disk", "full", "free some"]);
}

#[test]
fn writes_that_the_host_lost_fail_the_sandbox_even_after_room_is_made() {
    let home = Home::on_small_disk("64m");
    home.import("busybox", &[], &json!({}));
    let create = || home.dsec("create --kind container --image busybox --memory 32M").succeeds();
    let (writer, neighbour) = (create(), create());
    let write = "dd if=/dev/zero of=/f bs=1M count=100; true";
    home.dsec(&format!("exec {writer} sh -c"))
        .arg(write)
        .finish()
        .exits_with(125)
        .says(&["is lost"]);
    home.dsec(&format!("exec {neighbour} sh -c")).arg("exit 3").finish().exits_with(3);
    home.dsec(&format!("exec {writer} true")).is_refused(&["is lost", "host's disk"]);
}

#[test]
fn a_directory_that_holds_other_files_is_not_taken_as_a_home() {
    let home = Home::new();
    fs::create_dir_all(home.path().join("guests/alice")).unwrap();
    home.dsec("ls").is_refused(&["already holds \"guests\"", "new or empty directory"]);
    fs::remove_dir(home.path().join("guests/alice")).unwrap();
    fs::remove_dir(home.path().join("guests")).unwrap();
}
