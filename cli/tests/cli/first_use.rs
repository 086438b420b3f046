//! With no set-up at all.

use std::fs;
use std::os::unix::fs::symlink;

use rustix::process::Signal;

use crate::support::eventually;
use crate::support::home::{DSEC, Home};
use crate::support::images::busybox;
use crate::support::process::Drive;

#[test]
fn python_runs_in_the_best_kind_that_the_host_has() {
    let home = Home::new();
    let has_microvms = home.dsec("doctor --json").json()["kinds"]["microvm"] == true;
    let finished = home.dsec("run -- python3 -c print(6*7)").finish().exits_with(0);
    assert_eq!(finished.text(), "42\n");
    assert_eq!(finished.stderr.contains("using a container"), !has_microvms);
    assert_eq!(home.host().boots, u64::from(has_microvms));
}

#[test]
fn commands_that_race_to_start_the_daemon_share_one_and_one_packing_of_host() {
    let home = Home::new();
    let mut racers: Vec<_> =
        (0..16).map(|_| home.dsec("create --kind container").start()).collect();
    for racer in &mut racers {
        racer.finish().exits_with(0);
    }
    assert_eq!(home.sandboxes().len(), 16);
    assert_eq!(home.dsec("image ls --json").json().as_array().unwrap().len(), 1);
    let log = fs::read_to_string(home.path().join("dsecd.log")).unwrap();
    assert_eq!(log.matches("listening").count(), 1, "{log}");
}

#[test]
fn a_root_imports_from_a_compressed_tar_a_pipe_or_a_directory() {
    let home = Home::new();
    fs::write(home.scratch("root.tar"), busybox().bytes()).unwrap();
    let prepare = "gzip -k root.tar && mkdir root && tar -C root -xf root.tar";
    home.command("sh").args(["-c", prepare]).succeeds();
    home.dsec("image import root.tar.gz packed").succeeds();
    home.dsec("image import root unpacked").succeeds();
    let mut piped = home.dsec("image import - piped").start();
    piped.send(busybox().bytes());
    piped.finish().exits_with(0);

    for image in ["packed", "unpacked", "piped"] {
        let run = format!("run --kind container --image {image} -u app whoami");
        assert_eq!(home.dsec(&run).succeeds(), "app\n");
    }
}

#[test]
fn dsecd_serves_in_the_foreground_until_it_is_told_to_stop() {
    let home = Home::new();
    symlink(DSEC, home.scratch("dsecd")).unwrap();
    let mut daemon = home.command(home.scratch("dsecd")).args(["--memory-budget", "1G"]).start();
    let elsewhere = Home::new();
    let address = format!("unix:{}", home.path().join("dsecd.sock").display());
    eventually(
        || elsewhere.dsec("ls").env("DSEC_HOST", &address).finish().code,
        |it| *it == Some(0),
    );
    assert!(!elsewhere.path().exists());
    assert_eq!(home.host().memory_budget.0, 1 << 30);

    home.dsec("daemon").is_refused(&["already serves", "dsec shutdown"]);
    daemon.signal(Signal::TERM);
    daemon.finish().exits_with(0);
    elsewhere.dsec("ls").env("DSEC_HOST", &address).is_refused(&["cannot connect", "DSEC_HOST"]);
}

#[test]
fn help_doctor_and_shutdown_start_no_daemon() {
    let home = Home::new();
    assert!(home.dsec("--help").succeeds().contains("DSEC_HOME"));
    assert!(home.dsec("run --help").succeeds().contains("--memory <SIZE>"));
    home.dsec("doctor").succeeds();
    home.dsec("shutdown --destroy").finish().exits_with(0).says(&["no daemon"]);
    assert!(!home.path().exists());
}
