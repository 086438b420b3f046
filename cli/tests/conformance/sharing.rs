//! Hosts that share a store.

use std::fs;
use std::path::{Path, PathBuf};

use dsec_layerfs::{CHUNK_SIZE, Digest};
use dsec_protocol::api::{Holds, Kind};
use serde_json::json;
use tar::EntryType;

use super::{Sandbox, Suite};
use crate::support::census::{allocated, files};
use crate::support::process::{Drive, kill_and_wait};
use crate::support::tarball::tarball;
use crate::support::{eventually, noise, sha256};

cases![
    layers_are_read_on_demand_and_outlive_the_daemon_and_their_name,
    a_read_that_fails_is_the_platforms_doing_and_a_slow_one_is_not_timed,
    another_host_restores_a_snapshot_lazily,
    an_image_far_larger_than_memory_runs,
];

const MIB: usize = 1 << 20;

/// The hosts come first, so that they are stopped before their store goes.
fn two_hosts(suite: &Suite, settings: &str) -> (Suite, Suite, tempfile::TempDir) {
    let store = tempfile::tempdir().unwrap();
    (suite.neighbour(store.path(), settings), suite.neighbour(store.path(), settings), store)
}

/// A chunk in the middle of a large file, which no read of another file comes near.
fn chunk_of(store: &Path, content: &[u8]) -> PathBuf {
    let digest = Digest::of(&content[CHUNK_SIZE * 4..][..CHUNK_SIZE]);
    store.join(format!("chunks/{digest:.2}/{digest}"))
}

fn cached(host: &Suite) -> u64 {
    allocated(host.home.path().join("store/cache"))
}

#[track_caller]
fn assert_reads(sandbox: &Sandbox, path: &str, content: &[u8]) {
    assert_eq!(sandbox.sh(&format!("sha256sum {path}"))[..64], sha256(content));
}

fn layers_are_read_on_demand_and_outlive_the_daemon_and_their_name(suite: &Suite) {
    let (a, b, store) = &two_hosts(suite, "cache_size = '16M'");
    let (used, late, bulk) = (noise(MIB), noise(MIB + 1), noise(24 * MIB));
    let layer = tarball().file("used", &used).file("bulk", &bulk).file("late", &late);
    a.home.import("lazy", &[layer], &json!({}));
    assert!(allocated(a.home.path().join("store/layers")) < MIB as u64);
    assert!(b.home.dsec("image ls").succeeds().contains("\nlazy "));

    let sandbox = b.create("--image lazy --layer lazy=/again");
    assert_reads(&sandbox, "/used", &used);
    assert_reads(&sandbox, "/again/used", &used);
    sandbox.sh("echo local >/written");
    assert!(cached(b) < 6 * MIB as u64, "{}", cached(b));

    a.home.dsec("image rm lazy").succeeds();
    a.home.dsec("image gc").succeeds();
    let mut reader = sandbox.exec("--key k", "echo; sleep 1; sha256sum /late").start();
    reader.expect("\n");
    b.home.kill_daemon();
    assert!(
        sandbox
            .exec("--key k", "echo; sleep 1; sha256sum /late")
            .succeeds()
            .contains(&sha256(&late))
    );
    a.home.dsec("image gc").succeeds();
    assert_reads(&sandbox, "/bulk", &bulk);
    assert!(cached(b) <= 16 * MIB as u64, "{}", cached(b));

    drop(sandbox);
    let collect = || (b.home.dsec("image gc").succeeds(), files(store.path()));
    eventually(collect, |(_, left)| left.iter().all(|path| path.ends_with("format")));
    b.home.dsec("shutdown --destroy").succeeds();
    assert_eq!(b.home.layer_server(), None);
}

fn a_read_that_fails_is_the_platforms_doing_and_a_slow_one_is_not_timed(suite: &Suite) {
    let store = tempfile::tempdir().unwrap();
    let host = &suite.neighbour(store.path(), "prefetch = false\nstore_patience = '60s'");
    let (slow, corrupt) = (noise(2 * MIB), noise(2 * MIB + 1));
    let import = || {
        host.home.import(
            "frail",
            &[tarball().file("corrupt", &corrupt).file("slow", &slow)],
            &json!({}),
        )
    };
    import();
    let (victim, neighbour) = (host.create("--image frail"), host.create("--image frail"));

    // Reading a FIFO waits for a writer, as a read of a stuck share does.
    let chunk = chunk_of(store.path(), &slow);
    let packed = fs::read(&chunk).unwrap();
    host.home.command("sh").args(["-c", r#"rm "$0" && mkfifo "$0""#]).arg(&chunk).succeeds();
    let mut reader = neighbour.exec("--json --timeout 4s", "cat /slow >/dev/null").start();
    let mut fifo = fs::File::options().write(true).open(&chunk).unwrap();
    std::thread::sleep(std::time::Duration::from_secs(5));
    std::io::Write::write_all(&mut fifo, &packed).unwrap();
    drop(fifo);
    let result = reader.finish().json();
    // A machine that has stood still may hear of its wait only after its timeout.
    let is_late = host.kind != Kind::Container && result.to_string().contains("for the store");
    assert!(result["exit_code"] == 0 || is_late, "{result}");
    fs::remove_file(&chunk).and_then(|()| fs::write(&chunk, &packed)).unwrap();

    // The bytes of another chunk are as wrong as any, and the command hides its own failure.
    fs::write(chunk_of(store.path(), &corrupt), packed).unwrap();
    victim
        .exec("", "cat /corrupt >/dev/null 2>&1; true")
        .is_refused(&["is lost", "cannot read its image"]);
    assert_reads(&neighbour, "/slow", &slow);
    import();
    assert_reads(&neighbour, "/corrupt", &corrupt);

    kill_and_wait(host.home.layer_server().unwrap());
    neighbour.exec("", "true").finish().exits_with(125).says(&["is lost", "layer server"]);
    assert_reads(&host.create("--image frail"), "/slow", &slow);
}

fn another_host_restores_a_snapshot_lazily(suite: &Suite) {
    let (a, b, _store) = &two_hosts(suite, "");
    a.home.import("base", &[], &json!({}));
    let original = a.create("--image base");
    let sum = original.sh("head -c 32000000 /dev/urandom >/bulk; echo small >/small; md5sum /bulk");
    original.exec("--key once", "echo ran >>/count").succeeds();
    let has_processes = original.inspect().capabilities.snapshot_holds == Holds::Everything;
    original.sh("sleep 9999 >/dev/null 2>&1 &");
    original.dsec("snapshot", "--name travelling").succeeds();
    let whole = allocated(a.home.path().join("store/chunks"));
    drop(original);
    a.home.dsec("image rm base").succeeds();
    a.home.dsec("image gc").succeeds();

    assert!(b.home.dsec("snapshot ls").succeeds().contains("travelling"));
    let copy = b.own(&mut b.home.dsec("create --from travelling")).remove(0);
    copy.exec("--key once", "echo ran >>/count").succeeds();
    let seen = copy.sh("cat /small /count; pidof sleep | wc -l");
    assert_eq!(seen, format!("small\nran\n{}\n", u8::from(has_processes)));
    assert!(cached(b) < whole - 16 * MIB as u64, "{} of {whole}", cached(b));
    copy.dsec("snapshot", "--name travelling").is_refused(&["already"]);

    b.home.dsec("snapshot rm travelling").succeeds();
    a.home.dsec("create --from travelling").is_refused(&["no snapshot"]);
    a.home.dsec("image gc").succeeds();
    copy.sh("echo more >>/small");
    let grandchild =
        a.own(&mut a.home.dsec(&format!("create --from {}", copy.snapshot()))).remove(0);
    assert_eq!(grandchild.sh("md5sum /bulk; cat /small"), format!("{sum}small\nmore\n"));
}

/// Its file is nearly all holes, but the layer has the full length, and overflows a microVM's window.
fn an_image_far_larger_than_memory_runs(suite: &Suite) {
    const SIZE: u64 = 12_000_000_000;
    let store = tempfile::tempdir().unwrap();
    let host = &suite.neighbour(store.path(), "");
    let layer = (tarball().pax("GNU.sparse.size", SIZE.to_string()))
        .pax("GNU.sparse.map", format!("{},4", SIZE - 4))
        .entry(EntryType::Regular, "huge", b"end\n", |_| {})
        .file("after", "after\n");
    let said = host.home.import("huge", &[layer], &json!({}));
    assert!(said.contains(": 11.2G"), "{said}");
    let script = format!("cat /after; dd if=/huge bs=4 skip={} 2>/dev/null", SIZE / 4 - 1);
    assert_eq!(host.run("--image huge", &script).succeeds(), "after\nend\n");
}
