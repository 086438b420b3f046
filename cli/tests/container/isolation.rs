//! What stands between a container and the host's kernel.

use std::fs;

use crate::conformance::Suite;
use crate::support::census::{field, number, proc_file};
use crate::support::process::Drive;

cases![
    root_is_nobody_on_the_host_and_each_container_has_its_own_ids,
    every_namespace_is_its_own,
    seccomp_is_on_and_root_has_few_capabilities,
    only_ordinary_kinds_of_socket_can_be_made,
    nproc_follows_cpus,
    nothing_tells_where_the_host_keeps_sandboxes,
];

fn root_is_nobody_on_the_host_and_each_container_has_its_own_ids(suite: &Suite) {
    let sandboxes = [suite.shared(), suite.create("--image busybox")];
    let [first, second] = sandboxes.each_ref().map(|sandbox| {
        let status = proc_file(sandbox.inspect().pid, "status");
        let root = number(&status, "Uid");
        assert!(root > 65_535 && number(&status, "Gid") == root, "{status}");
        let inside = sandbox.sh("id -u; echo $(cat /proc/self/uid_map)");
        assert_eq!(inside, format!("0\n0 {root} 65536\n"));
        root
    });
    assert!(first.abs_diff(second) >= 65_536);
}

fn every_namespace_is_its_own(suite: &Suite) {
    let sandbox = suite.shared();
    for name in ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        let link = format!("/proc/self/ns/{name}");
        let hosts = fs::read_link(&link).unwrap();
        assert_ne!(sandbox.sh(&format!("readlink {link}")).trim(), hosts.to_str().unwrap());
    }
    sandbox.sh(&format!("test ! -e {}", suite.home.path().display()));
}

fn seccomp_is_on_and_root_has_few_capabilities(suite: &Suite) {
    let sandbox = suite.shared();
    let status = sandbox.sh("cat /proc/self/status");
    let filters = |status: &str| number(status, "Seccomp_filters");
    assert_eq!(filters(&status), filters(&proc_file("self", "status")) + 1);
    // Docker's set, less `CAP_MKNOD`.
    assert_eq!(field(&status, "CapBnd"), "00000000a00425fb");
    // Without the filter this would fail for want of room, not of permission.
    sandbox.exec("", "unshare -U true").finish().exits_with(1).says(&["not permitted"]);
}

fn only_ordinary_kinds_of_socket_can_be_made(suite: &Suite) {
    let script = r#"python3 -c "
import contextlib, socket
for family in range(46):
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM):
        print(family)""#;
    // Unix, IPv4, IPv6 and netlink.
    assert_eq!(suite.run("--image debian", script).succeeds(), "1\n2\n10\n16\n");
}

fn nproc_follows_cpus(suite: &Suite) {
    let all = rustix::thread::sched_getaffinity(None).unwrap().count();
    let run = |cpus| suite.run(&format!("--image busybox --cpus {cpus}"), "nproc");
    assert_eq!(run(all).succeeds(), format!("{all}\n"));
    run(all + 1).is_refused(&["CPUs", &format!("1 to {all}")]);
}

fn nothing_tells_where_the_host_keeps_sandboxes(suite: &Suite) {
    let told = suite.shared().sh("cat /sys/block/*/loop/backing_file /proc/[1-9]*/cgroup || true");
    assert!(told.contains("0::") && !told.contains("dsec-") && !told.contains("guests"), "{told}");
}
