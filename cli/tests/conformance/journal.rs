//! Keys, attaching again, and the journal behind both.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::Suite;
use crate::support::block_on;
use crate::support::process::Drive;

cases![
    a_command_is_attached_to_again_before_and_after_its_end,
    a_key_runs_once_is_inherited_by_a_fork_and_is_freed_by_a_rollback,
    a_running_command_outlives_the_daemon_and_a_pause,
    forks_outlive_a_daemon_that_is_killed_at_once,
    the_log_is_exported_after_a_removal_and_a_replay_shows_what_differs,
];

fn a_command_is_attached_to_again_before_and_after_its_end(suite: &Suite) {
    let sandbox = suite.create("--image busybox");
    sandbox
        .exec("--key k", "echo a; sleep 3; echo z; exit 7")
        .start()
        .expect("a")
        .signal(Signal::KILL);
    for attach in ["--key k", "2"] {
        assert_eq!(sandbox.dsec("attach", attach).finish().exits_with(7).text(), "a\nz\n");
    }
    sandbox.dsec("attach", "1").is_refused(&["no command 1", "dsec log"]);
}

fn a_key_runs_once_is_inherited_by_a_fork_and_is_freed_by_a_rollback(suite: &Suite) {
    let parent = suite.create("--image busybox");
    let count =
        |sandbox: &super::Sandbox<'_>, key| sandbox.exec(key, "echo >>/f; wc -l </f").succeeds();
    assert_eq!([count(&parent, "--key a"), count(&parent, "--key a")], ["1\n", "1\n"]);
    parent.exec("--key a", "true").is_refused(&["\"a\"", "another call"]);

    let snapshot = parent.snapshot();
    assert_eq!([count(&parent, ""), count(&parent, "--key b")], ["2\n", "3\n"]);
    let child = suite.own(&mut parent.dsec("fork", "")).remove(0);
    assert_eq!([count(&child, "--key b"), count(&child, "--key c")], ["3\n", "4\n"]);

    for _ in 0..2 {
        parent.dsec("rollback --key r", &snapshot).succeeds();
        assert_eq!([count(&parent, "--key a"), count(&parent, "--key b")], ["1\n", "2\n"]);
    }
    assert_eq!(parent.dsec("log", "").succeeds().matches("undone").count(), 3);
}

fn a_running_command_outlives_the_daemon_and_a_pause(suite: &Suite) {
    let sandbox = suite.create("--image busybox");
    let script = "echo >>/runs; while read -r line; do echo got $line; done; exit 5";
    let number = sandbox.exec("-i --detach", script).succeeds();
    let mut first = sandbox.dsec("attach -i", &number).start();
    first.send("one\n");
    first.expect("got one");

    suite.home.kill_daemon();
    first.wait().exits_with(125);
    let mut second = sandbox.dsec("attach -i", &number).start();
    second.expect("got one\n");
    sandbox.dsec("pause", "").succeeds();
    second.send("two\n");
    sandbox.dsec("resume", "").succeeds();
    assert_eq!(second.finish().exits_with(5).text(), "got two\n");
    assert_eq!(sandbox.sh("cat /runs"), "\n");
}

fn forks_outlive_a_daemon_that_is_killed_at_once(suite: &Suite) {
    let parent = suite.create("--image busybox");
    let hash = parent.sh("head -c 20000000 /dev/urandom >/f; md5sum /f");
    let forks = block_on(suite.home.client().fork(&parent.id, 1, false)).unwrap();
    suite.home.kill_daemon();

    let grandchild = suite.own(&mut suite.home.dsec(&format!("fork {}", forks[0].id))).remove(0);
    assert_eq!(grandchild.sh("md5sum /f"), hash);
    suite.home.dsec(&format!("rm {}", forks[0].id)).succeeds();
}

fn the_log_is_exported_after_a_removal_and_a_replay_shows_what_differs(suite: &Suite) {
    let sandbox = suite.create("--image busybox");
    std::fs::write(suite.home.scratch("given"), "given\n").unwrap();
    sandbox.cp("given @:/").succeeds();
    sandbox.exec("--key k", r"cat /given; printf '\377' >&2; exit 3").finish().exits_with(3);
    sandbox.dsec("replay", "").finish().exits_with(0).says(&["0 of 2 calls differ"]);
    sandbox.sh("echo same; hostname");
    sandbox.dsec("rm", "").succeeds();

    let log = sandbox.dsec("log --json", "").succeeds();
    let log: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let calls: Vec<_> = log.iter().map(|entry| &entry["call"]).collect();
    assert_eq!(calls, ["create", "upload", "exec", "exec", "remove"]);
    let exec = &log[2];
    let fields = [
        &exec["key"],
        &exec["request"]["command"]["program"]["argv"][1],
        &exec["stdout"],
        &exec["stderr_base64"],
    ];
    assert_eq!(fields, ["k", "-c", "given\n", "/w=="]);
    assert_eq!(exec["result"]["exit_code"], json!(3));

    let replay =
        sandbox.dsec("replay", "").finish().exits_with(1).says(&["1 of 3 calls differ"]).text();
    assert!(
        replay.contains(&format!("stdout, line 2\n       was \"{}\\n\"", sandbox.id)),
        "{replay}"
    );
}
