//! Every microVM is a clone of one template.

use std::collections::BTreeSet;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::json;

use crate::conformance::Suite;
use crate::support::census::{allocated, number};
use crate::support::process::Drive;
use crate::support::tarball::tarball;

cases![
    eight_clones_run_python_from_at_most_one_boot,
    neither_a_new_daemon_nor_a_new_image_boots_again,
    clones_get_the_time_and_entropy_of_their_own,
    reading_layers_does_not_grow_the_page_cache,
    memory_is_still_paged_in_after_the_daemon_is_killed,
];

fn eight_clones_run_python_from_at_most_one_boot(suite: &Suite) {
    assert_eq!(suite.dsec("run", "-n 8 -- python3 -c print(6*7)").succeeds(), "42\n".repeat(8));
    assert!(suite.home.host().boots <= 1);
}

fn neither_a_new_daemon_nor_a_new_image_boots_again(suite: &Suite) {
    suite.shared();
    suite.home.dsec("shutdown --destroy").succeeds();
    suite.home.import("unseen", &[tarball().file("new", "new")], &json!({}));
    assert_eq!(suite.run("--image unseen", "cat /new").succeeds(), "new");
    assert_eq!(suite.home.host().boots, 0);
}

fn clones_get_the_time_and_entropy_of_their_own(suite: &Suite) {
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let mut seen = BTreeSet::new();
    for _ in 0..2 {
        let script = "echo $(date +%s) $(xxd -p -l 16 /dev/urandom)";
        let (before, output, after) =
            (now(), suite.run("--image busybox", script).succeeds(), now());
        let (time, random) = output.split_once(' ').unwrap();
        assert!((before..=after).contains(&time.parse().unwrap()), "{before} {time} {after}");
        assert!(seen.insert(random.to_owned()), "two clones drew {random}");
    }
}

fn reading_layers_does_not_grow_the_page_cache(suite: &Suite) {
    let sandbox = suite.create("--image debian");
    let cached = || number(&sandbox.sh("cat /proc/meminfo"), "Cached") << 10;
    let before = cached();
    // Large files, and many whose last block is partly filled.
    let read = sandbox.sh("cat /usr/bin/python3 /usr/bin/git /usr/lib/python3*/*.py | wc -c");
    let (read, grown) = (read.trim().parse::<u64>().unwrap(), cached().saturating_sub(before));
    assert!(read > 10 << 20 && grown < read / 20, "{read} bytes grew it by {grown}");
}

fn memory_is_still_paged_in_after_the_daemon_is_killed(suite: &Suite) {
    let sandbox = suite.shared();
    suite.home.kill_daemon();
    sandbox.exec("", "true").succeeds();
    let paged_in = || allocated(suite.home.path().join("pools"));
    let before = paged_in();
    // Megabytes of the kernel's constant data, which nothing else reads.
    sandbox.sh("tail -c 2000000 /sys/kernel/btf/vmlinux | tr '\\0' '\\n' | grep -qx task_struct");
    assert!(paged_in() > before);
}
