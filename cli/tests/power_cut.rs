//! Cuts the lab's power while it takes snapshots. All that its kernel had not written is then lost.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod support;

use std::fs::{self, File};
use std::process::Command;
use std::time::Instant;

use rustix::process::Signal;
use support::home::Home;
use support::images::{archive, busybox};
use support::process::Drive;

const CUTS: u32 = 2;

/// Checks the snapshots in `$1`, each of which is `ID=TEXT`. Then takes more, until the power goes.
const SCRIPT: &str = r#"
    park='test -e /f || echo once; echo parked >>/f'
    dsec image ls | grep -q busybox || dsec image import "$0" busybox >&2
    for snapshot in $1; do
        test "$(dsec run --from "${snapshot%=*}" cat /f)" = "${snapshot#*=}"
    done
    for id in $(dsec ls | awk '$3 == "paused" { print $1 }'); do
        # The first comes from the journal, and the second resumes it.
        test "$(dsec exec --key k "$id" -- sh -c "$park")" = once
        dsec exec "$id" -- cat /f
    done
    for id in $(dsec ls | awk '$3 == "failed" { print $1 }'); do
        dsec exec "$id" -- true 2>&1 | grep -q 'is lost'
    done
    echo checked

    create() { dsec create --image busybox --memory 128M --disk 16M --kind "$1"; }
    vm=$(create microvm) container=$(create container) parked=$(create microvm)
    dsec exec --key k "$parked" -- sh -c "$park" >/dev/null
    dsec pause "$parked"
    while :; do
        for id in "$vm" "$container"; do
            text=$RANDOM
            dsec exec "$id" -- sh -c "echo $text >/f"
            snapshot=$(dsec snapshot "$id")
            echo "$snapshot=$text" taken
        done
    done
"#;

#[test]
fn no_acknowledged_snapshot_is_lost() {
    let home = Home::new();
    let (disk, image) = (
        home.scratch("disk"),
        tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
    );
    fs::write(&image, archive(&[busybox()], &serde_json::json!({}))).unwrap();
    File::create(&disk).and_then(|disk| disk.set_len(4 << 30)).unwrap();
    Command::new("mkfs.ext4").arg("-q").arg(&disk).succeeds();

    let (mut acknowledged, mut rng) = (String::new(), fastrand::Rng::with_seed(1));
    for cut in 0..=CUTS {
        let mut lab = support::lab();
        lab.env("DSEC_LAB_DISK", &disk);
        let mut lab =
            lab.args(["bash", "-ec", SCRIPT]).arg(image.path()).arg(&acknowledged).start();
        lab.expect(if cut == 0 { "checked\n" } else { "parked\nchecked\n" });
        if cut < CUTS {
            acknowledged += &lab.take_until("taken");
            let began = Instant::now();
            acknowledged += &(lab.take_until("taken") + &lab.take_until("taken"));
            // Somewhere in the next round.
            std::thread::sleep(began.elapsed().mul_f64(rng.f64()));
        }
        // The emulator dies with its script.
        lab.signal(Signal::KILL);
        if cut < CUTS {
            acknowledged += &lab.wait().text().replace("taken", "");
        }
    }
}
