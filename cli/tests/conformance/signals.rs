//! Ending a command from outside.

use rustix::process::Signal;

use super::{Sandbox, Suite};
use crate::support::process::{Drive, kill_and_wait};

cases![
    a_timeout_ends_the_whole_tree,
    a_signal_to_dsec_ends_the_whole_tree,
    a_command_may_handle_the_signals_sent_to_dsec,
    a_command_survives_its_client,
    losing_the_guest_in_mid_command_is_a_platform_error,
    removing_the_sandbox_in_mid_command_is_no_exit_code,
];

/// One writer stays in the command's process group. The other leaves it, and ignores signals.
const WRITERS: &str = r#"
    cd /tmp
    (while :; do echo x >>f; sleep .1; done) &
    setsid sh -c 'trap "" INT TERM; echo ready; while :; do echo x >>f; sleep .1; done' &
    wait"#;

#[track_caller]
fn assert_writers_are_gone(sandbox: &Sandbox) {
    let script = "touch /tmp/f; a=$(wc -c </tmp/f); sleep .3; echo $(($(wc -c </tmp/f) - a))";
    assert_eq!(sandbox.sh(script), "0\n");
    let processes = sandbox.sh("ps");
    assert!(!processes.contains("sleep .1"), "{processes}");
}

fn a_timeout_ends_the_whole_tree(suite: &Suite) {
    let sandbox = suite.shared();
    sandbox.exec("--timeout 1s", WRITERS).finish().exits_with(124).says(&["timed out"]);
    assert_writers_are_gone(&sandbox);
}

fn a_signal_to_dsec_ends_the_whole_tree(suite: &Suite) {
    let sandbox = suite.shared();
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let mut exec = sandbox.exec("", WRITERS).start();
        exec.expect("ready").signal(signal);
        exec.finish().exits_with(128 + signal.as_raw());
        assert_writers_are_gone(&sandbox);
    }
}

fn a_command_may_handle_the_signals_sent_to_dsec(suite: &Suite) {
    let script = "trap 'echo poked' USR1; trap 'echo bye; exit 5' TERM
        echo ready; while :; do sleep .1; done";
    let mut exec = suite.shared().exec("", script).start();
    exec.expect("ready\n").signal(Signal::USR1);
    exec.expect("poked\n").signal(Signal::TERM);
    assert_eq!(exec.finish().exits_with(5).text(), "bye\n");
}

fn a_command_survives_its_client(suite: &Suite) {
    let sandbox = suite.shared();
    // Its input ends only when the daemon has seen the client go. Then it writes more than any
    // buffer holds.
    let script = "mkfifo /tmp/end; echo ready; cat; head -c 2000000 /dev/zero; echo $? >/tmp/end";
    let mut exec = sandbox.exec("-i", script).start();
    exec.expect("ready").signal(Signal::KILL);
    assert_eq!(exec.wait().code, None);
    assert_eq!(sandbox.sh("cat /tmp/end"), "0\n");
}

fn losing_the_guest_in_mid_command_is_a_platform_error(suite: &Suite) {
    let sandbox = suite.create("--image busybox");
    let mut plain = sandbox.exec("--timeout 1h", "echo ready; sleep 9999").start();
    plain.expect("ready");
    kill_and_wait(sandbox.inspect().pid);
    plain.finish().exits_with(125).says(&[sandbox.id.as_str(), "is lost", "signal 9"]);

    let later = sandbox.exec("--json", "true").finish().exits_with(125).json();
    assert_eq!(
        [&later["error"]["code"], &later["error"]["progress"]],
        ["platform", "sandbox_lost"]
    );
    let described = suite.home.dsec(&format!("inspect {}", sandbox.id)).succeeds();
    assert!(described.contains("failed") && described.contains("signal 9"), "{described}");
}

fn removing_the_sandbox_in_mid_command_is_no_exit_code(suite: &Suite) {
    let sandbox = suite.create("--image busybox");
    let mut exec = sandbox.exec("", "echo ready; sleep 9999").start();
    exec.expect("ready");
    drop(sandbox);
    exec.finish().exits_with(125).says(&["was removed"]);
}
