//! What a guest would find if it broke into its VMM.

use std::fs;

use crate::conformance::Suite;
use crate::support::census::{entries, field, number, proc_file};

cases![
    each_vmm_has_a_user_of_its_own,
    a_vmm_has_its_own_namespaces_and_no_files,
    every_thread_of_a_vmm_is_filtered_and_powerless,
];

fn each_vmm_has_a_user_of_its_own(suite: &Suite) {
    let sandboxes = [suite.shared(), suite.create("--image busybox")];
    let [first, second] =
        sandboxes.each_ref().map(|it| number(&proc_file(it.inspect().pid, "status"), "Uid"));
    assert!(first > 65_535 && second > 65_535 && first != second, "{first} and {second}");
}

fn a_vmm_has_its_own_namespaces_and_no_files(suite: &Suite) {
    let pid = suite.shared().inspect().pid;
    for name in ["mnt", "pid", "net", "ipc", "uts"] {
        let namespace = |of: &str| fs::read_link(format!("/proc/{of}/ns/{name}")).unwrap();
        assert_ne!(namespace(&pid.to_string()), namespace("self"));
    }
    assert_eq!(fs::read_dir(format!("/proc/{pid}/root")).unwrap().count(), 0);
    assert_eq!(proc_file(pid, "mountinfo").lines().count(), 1);
    assert_eq!(proc_file(pid, "environ"), "");
}

fn every_thread_of_a_vmm_is_filtered_and_powerless(suite: &Suite) {
    let threads = entries(format!("/proc/{}/task", suite.shared().inspect().pid));
    // io_uring's workers come and go.
    let statuses: Vec<_> =
        threads.iter().filter_map(|it| fs::read_to_string(it.join("status")).ok()).collect();
    assert!(statuses.len() > 1);
    for status in statuses {
        let found = ["Seccomp", "NoNewPrivs", "CapPrm"].map(|name| field(&status, name));
        assert_eq!(found, ["2", "1", "0000000000000000"], "{status}");
    }
}
