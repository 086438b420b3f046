//! The life of pools.

use std::collections::BTreeSet;

use dsec_protocol::ErrorCode;
use serde_json::json;

use crate::support::calls::{home, program, runs};
use crate::support::census::entries;
use crate::support::home::Home;
use crate::support::process::{Drive, kill_and_wait};
use crate::support::{block_on, eventually};

/// The processes in the groups called `name` of its guests.
fn processes(home: &Home, name: &str) -> BTreeSet<i32> {
    let groups = home.cgroups().into_iter().flat_map(entries);
    let lists = groups
        .filter_map(|group| std::fs::read_to_string(group.join(name).join("cgroup.procs")).ok());
    lists.collect::<String>().lines().map(|pid| pid.parse().unwrap()).collect()
}

#[test]
fn a_pool_that_dies_is_the_platforms_failure_and_is_replaced() {
    let home = home("");
    let sleep = || {
        let client = home.client();
        let call =
            std::thread::spawn(move || block_on(runs(&client, program("bash", "exec sleep 999"))));
        let in_slot = |slot| processes(&home, &format!("workload/{slot}")).len();
        eventually(|| (0..3).map(in_slot).sum::<usize>(), |count| *count == 1);
        call
    };
    let call = sleep();
    let is_agent = |pid: &i32| {
        crate::support::census::proc_file(pid, "status")
            .lines()
            .any(|it| it.starts_with("NSpid") && it.split('\t').count() == 3)
    };
    kill_and_wait(processes(&home, "agent").into_iter().find(is_agent).unwrap());
    assert_eq!(call.join().unwrap().unwrap_err().code, ErrorCode::Platform);
    assert_eq!(home.output(program("bash", "echo again")), "again\n");

    let call = sleep();
    home.kill_daemon();
    assert!(call.join().unwrap().unwrap_err().is_passing());
    eventually(|| processes(&home, "agent"), BTreeSet::is_empty);
    assert_eq!(home.output(program("bash", "echo 1")), "1\n");

    let call = sleep();
    home.dsec("shutdown").succeeds();
    assert!(call.join().unwrap().unwrap_err().is_passing());
    home.assert_empty();
}

#[test]
fn a_call_gets_the_image_that_has_the_name_now() {
    let home = Home::new();
    let shared = home.scratch("shared");
    home.configure(&format!(
        "store = {shared:?}\n[languages.sh]\nfile = 'a'\nrun = ['sh', 'a']\nimage = 'tool'"
    ));
    for version in ["1", "2"] {
        home.import("tool", &[], &json!({ "Env": [format!("VERSION={version}")] }));
        assert_eq!(home.output(program("sh", "echo $VERSION")), format!("{version}\n"));
    }
    assert_eq!(home.sandboxes(), []);
}
