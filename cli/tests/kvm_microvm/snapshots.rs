//! Snapshots, forks and pauses that hold a microVM's memory and processes.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, UNIX_EPOCH};

use crate::conformance::{Sandbox, Suite};
use crate::support::census::allocated;
use crate::support::eventually;
use crate::support::process::Drive;

cases![
    a_paused_microvm_has_no_process_and_holds_no_memory,
    a_large_guest_keeps_its_data_through_increments_and_a_busy_restore,
    forks_go_on_from_the_same_count_each_on_its_own,
    clones_of_a_snapshot_have_their_own_name_time_and_entropy,
];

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
    let snapshot = parent.snapshot();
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

fn a_paused_microvm_has_no_process_and_holds_no_memory(suite: &Suite) {
    let sandbox = suite.create("--image busybox");
    let pools = || allocated(suite.home.path().join("pools"));
    sandbox.sh("dd if=/dev/zero bs=1M count=32 2>&- | tr '\\0' x >/dev/shm/text");
    sandbox.dsec("pause", "").succeeds();
    // Now its memory is in a pool, outside its process.
    assert_eq!(sandbox.sh("cat /dev/shm/text | wc -c"), "33554432\n");
    let (pid, shared) = (sandbox.inspect().pid, pools());

    sandbox.dsec("pause", "").succeeds();
    eventually(|| fs::exists(format!("/proc/{pid}")).unwrap(), |exists| !exists);
    eventually(pools, |left| left + (32 << 20) <= shared);
}

/// Linux keeps itself below the PCI hole, and fills the memory above it first.
fn a_large_guest_keeps_its_data_through_increments_and_a_busy_restore(suite: &Suite) {
    let home = &suite.home;
    home.configure("memory_budget = \"16G\"\nspares = 0");
    let create = "create --kind microvm --image busybox --memory 4G --disk 1G";
    let sandbox = suite.own(&mut home.dsec(create)).remove(0);
    sandbox.sh("head -c 1000000 /dev/urandom >/seed");
    for half in ["1 100", "101 200"] {
        sandbox.sh(&format!("for n in $(seq {half}); do echo $n; cat /seed; done >>/data"));
        sandbox.snapshot();
    }
    let (hash, last) = (sandbox.sh("md5sum /data"), sandbox.snapshot());

    sandbox.dsec("rollback", &last).succeeds();
    // The balloon gives memory that has been free for two seconds back to the host.
    let churn = "while :; do dd if=/dev/zero of=/dev/null bs=32M count=1 2>&-; sleep 3; done &";
    assert_eq!(sandbox.sh(&format!("{churn} md5sum /data")), hash);
    drop(sandbox);
    home.remove_snapshots();
    home.configure("");
}
