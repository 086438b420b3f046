//! Snapshots, forks, pauses and rollbacks of running microVMs.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, UNIX_EPOCH};

use dsec_protocol::api::State;
use dsec_protocol::{ByteSize, Command};
use serde_json::json;

use crate::conformance::{Sandbox, Suite};
use crate::support::census::{entries, files};
use crate::support::process::{Drive, kill_and_wait};
use crate::support::tarball::tarball;
use crate::support::{block_on, eventually};

cases![
    unsynced_writes_survive_pauses_and_a_paused_sandbox_has_no_process,
    forks_go_on_from_the_same_count_each_on_its_own,
    clones_of_a_snapshot_have_their_own_name_time_and_entropy,
    a_chain_of_snapshots_and_rollbacks_answers_beside_a_reader_that_never_reads,
    a_snapshot_holds_what_changed_and_no_zeros,
    forks_outlive_their_parent_its_snapshots_its_image_and_the_daemon,
    a_failed_snapshot_leaves_the_sandbox_running_and_loses_nothing,
    a_damaged_snapshot_is_refused_and_the_sandbox_stays_as_it_was,
    a_rollback_revives_a_lost_sandbox,
    snapshots_of_a_paused_sandbox_are_separate_and_take_new_defaults,
];

fn snapshot(suite: &Suite, sandbox: &Sandbox<'_>) -> String {
    suite.home.dsec(&format!("snapshot {}", sandbox.id)).succeeds().trim().to_owned()
}

fn unsynced_writes_survive_pauses_and_a_paused_sandbox_has_no_process(suite: &Suite) {
    let sandbox = suite.create("--image busybox --job parked");
    for round in 1..=5 {
        let pid = sandbox.inspect().pid;
        sandbox.sh(&format!("echo {round} >>/lines"));
        suite.home.dsec("pause --job parked").succeeds();
        eventually(|| fs::exists(format!("/proc/{pid}")).unwrap(), |exists| !exists);
        if round == 3 {
            suite.home.kill_daemon();
        }
        assert_eq!(sandbox.inspect().state, State::Paused);
        suite.home.dsec(&format!("resume {}", sandbox.id)).succeeds();
    }
    suite.home.dsec(&format!("pause {}", sandbox.id)).succeeds();
    // A command resumes it. Direct reads go past the guest's cache, to the disk.
    let both_ways = "cat /lines; dd if=/lines iflag=direct bs=4k 2>&-";
    assert_eq!(sandbox.sh(both_ways), "1\n2\n3\n4\n5\n".repeat(2));
}

fn forks_go_on_from_the_same_count_each_on_its_own(suite: &Suite) {
    let parent = suite.create("--image busybox");
    // The count is in the server's memory and in a file that has no name, and it has a terminal.
    let server = "mkfifo /ask /answer; exec 3>>/log; rm /log; echo ready; n=0
        while read -r _ </ask; do
            n=$((n + 1)); echo >&3; echo $n $(wc -l </proc/$$/fd/3) $(stty size) >/answer
        done";
    parent.exec("-t", server).start().expect("ready").signal(rustix::process::Signal::KILL);
    let count = |sandbox: &Sandbox<'_>| sandbox.sh("echo >/ask; cat /answer");
    assert_eq!(count(&parent), "1 1 24 80\n");

    let forks = suite.own(&mut suite.home.dsec(&format!("fork {} -n 2", parent.id)));
    assert_eq!(
        [&forks[0], &forks[0], &forks[1], &parent].map(count),
        [2, 3, 2, 2].map(|n| format!("{n} {n} 24 80\n"))
    );
}

fn clones_of_a_snapshot_have_their_own_name_time_and_entropy(suite: &Suite) {
    let parent = suite.create("--image busybox -e A=b");
    // In a clone, this is running from the first moment.
    let watcher = r#"while [ "$(hostname)" = "$HOSTNAME" ]; do sleep .2; done
        echo $(date +%s) $(xxd -p -l 16 /dev/urandom) >/first-look"#;
    parent.sh(&format!("mkfifo /first-look; ({watcher}) &"));
    let snapshot = snapshot(suite, &parent);
    drop(parent);
    // A clock that merely went on from the snapshot would now be behind.
    std::thread::sleep(Duration::from_secs(10));

    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (before, mut seen) = (now(), BTreeSet::new());
    for clone in suite.own(&mut suite.home.dsec(&format!("create --from {snapshot} -n 8"))) {
        let output = clone.sh("cat /first-look; echo $A $(hostname) $(cat /etc/hostname)");
        let [time, random, rest @ ..] = &output.split_whitespace().collect::<Vec<_>>()[..] else {
            panic!("{output}")
        };
        assert!((before..=now()).contains(&time.parse().unwrap()), "{before} {time}");
        assert!(seen.insert(random.to_string()), "two clones drew {random}");
        assert_eq!(rest, ["b", clone.id.as_str(), clone.id.as_str()]);
    }
    assert_eq!(seen.len(), 8);
}

fn a_chain_of_snapshots_and_rollbacks_answers_beside_a_reader_that_never_reads(suite: &Suite) {
    let (client, sandbox) = (suite.home.client(), suite.create("--image busybox"));
    let talk = || {
        let script = "dd if=/dev/zero bs=64k count=32";
        block_on(client.start(&sandbox.id, Command::argv(["sh", "-c", script]))).unwrap()
    };
    for round in 1..=20 {
        let _unread = talk();
        sandbox.sh("echo >>/rounds");
        let snapshot = block_on(client.snapshot(&sandbox.id)).unwrap().id;
        sandbox.sh("echo undone >>/rounds");
        block_on(client.roll_back(&sandbox.id, &snapshot)).unwrap();
        block_on(client.remove_snapshot(&snapshot)).unwrap();
        assert_eq!(sandbox.sh("cat /rounds"), "\n".repeat(round));
    }
}

fn a_snapshot_holds_what_changed_and_no_zeros(suite: &Suite) {
    let (client, sandbox) = (suite.home.client(), suite.create("--image busybox"));
    let size_after = |script| {
        sandbox.sh(script);
        block_on(client.snapshot(&sandbox.id)).unwrap().size
    };
    let fill = "dd if=/dev/zero bs=1M count=12 2>&- | tr '\\0' x >/dev/shm/text";
    assert!(size_after(fill) >= ByteSize::mib(12));
    let zeros = size_after("dd if=/dev/zero of=/dev/shm/zeros bs=1M count=32");
    assert!(zeros < ByteSize::mib(6), "{zeros}");
}

fn forks_outlive_their_parent_its_snapshots_its_image_and_the_daemon(suite: &Suite) {
    let home = &suite.home;
    home.import("passing", &[tarball().file("layer", "image\n")], &json!({}));
    let parent = suite.create("--image passing");
    parent.sh("echo memory >/dev/shm/a; echo disk >/b; sync");
    home.dsec("image rm passing").succeeds();
    snapshot(suite, &parent);
    let forks = suite.own(&mut suite.home.dsec(&format!("fork {}", parent.id)));
    drop(parent);
    for snapshot in home.dsec("snapshot ls --json").json().as_array().unwrap() {
        home.dsec(&format!("snapshot rm {}", snapshot["id"].as_str().unwrap())).succeeds();
    }
    // A daemon collects the store's garbage as it stops.
    home.dsec("shutdown").succeeds();

    home.dsec(&format!("pause {}", forks[0].id)).succeeds();
    assert_eq!(forks[0].sh("cat /layer /dev/shm/a /b"), "image\nmemory\ndisk\n");
    // Then only the template is left.
    drop(forks);
    eventually(|| entries(home.path().join("store/pins")).len(), |pins| *pins == 1);
}

fn a_failed_snapshot_leaves_the_sandbox_running_and_loses_nothing(suite: &Suite) {
    let sandbox = suite.create("--image busybox");
    sandbox.sh("echo before >/dev/shm/a");
    let (staging, aside) = (suite.home.path().join("store/staging"), suite.home.scratch("staging"));
    fs::rename(&staging, &aside).unwrap();
    fs::write(&staging, "not a directory").unwrap();
    let failures = ["snapshot", "pause"]
        .map(|verb| suite.home.dsec(&format!("{verb} {}", sandbox.id)).finish());
    fs::remove_file(&staging).and_then(|()| fs::rename(aside, staging)).unwrap();
    for failure in failures {
        failure.exits_with(125).says(&["staging"]);
    }

    assert_eq!(sandbox.inspect().state, State::Running);
    sandbox.sh("echo after >/dev/shm/b");
    let snapshot = snapshot(suite, &sandbox);
    drop(sandbox);
    // So that the clone has only the store to go by.
    suite.home.dsec("shutdown --destroy").succeeds();
    let run = format!("run --from {snapshot} cat /dev/shm/a /dev/shm/b");
    assert_eq!(suite.home.dsec(&run).succeeds(), "before\nafter\n");
}

fn a_damaged_snapshot_is_refused_and_the_sandbox_stays_as_it_was(suite: &Suite) {
    let (home, parent) = (&suite.home, suite.create("--image busybox"));
    let chunks = || files(home.path().join("store/chunks"));
    let before = chunks();
    let snapshot = snapshot(suite, &parent);
    drop(parent);
    home.dsec("shutdown --destroy").succeeds();
    chunks().difference(&before).for_each(|chunk| fs::write(chunk, "rubbish").unwrap());

    let sandbox = suite.shared();
    sandbox.sh("echo mine >/dev/shm/mine");
    home.dsec(&format!("create --from {snapshot}")).is_refused(&["damaged"]);
    home.dsec(&format!("rollback {} {snapshot}", sandbox.id)).is_refused(&["damaged"]);
    assert_eq!(sandbox.sh("cat /dev/shm/mine"), "mine\n");
    home.dsec(&format!("snapshot rm {snapshot}")).succeeds();
    home.dsec(&format!("create --from {snapshot}")).is_refused(&["no snapshot", "snapshot ls"]);
}

fn a_rollback_revives_a_lost_sandbox(suite: &Suite) {
    let sandbox = suite.create("--image busybox");
    sandbox.sh("echo kept >/f");
    let snapshot = snapshot(suite, &sandbox);
    kill_and_wait(sandbox.inspect().pid);
    eventually(|| sandbox.inspect().state, |state| *state == State::Failed);

    suite.home.dsec(&format!("rollback {} {snapshot}", sandbox.id)).succeeds();
    assert_eq!(sandbox.sh("cat /f; hostname"), format!("kept\n{}\n", sandbox.id));
}

fn snapshots_of_a_paused_sandbox_are_separate_and_take_new_defaults(suite: &Suite) {
    let (home, sandbox) = (&suite.home, suite.create("--image busybox"));
    home.dsec(&format!("pause {}", sandbox.id)).succeeds();
    let [first, second] = [(); 2].map(|()| snapshot(suite, &sandbox));
    assert_eq!(sandbox.inspect().state, State::Paused);
    drop(sandbox);
    home.dsec(&format!("snapshot rm {first}")).succeeds();
    home.dsec("shutdown").succeeds();

    let clone =
        suite.own(&mut home.dsec(&format!("create --from {second} -u app -w /new"))).remove(0);
    assert_eq!(clone.sh("whoami; pwd"), "app\n/new\n");
    home.dsec(&format!("rollback {} {second}", clone.id)).succeeds();
    assert_eq!(clone.exec("-w /", "whoami").succeeds(), "app\n");
}
