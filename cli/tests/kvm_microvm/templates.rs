//! A template of another shape. Its boot is dear, so one story has all that needs one.

use std::fs;

use serde_json::json;

use crate::conformance::Suite;
use crate::support::census::files;
use crate::support::home::Home;
use crate::support::process::Drive;
use crate::support::tarball::tarball;

cases![two_cpus_and_an_overflowing_layer_work_and_a_damaged_template_is_booted_again];

const RUN: &str = "run --kind microvm --image wide --cpus 2 --memory 128M --disk 64M -- sh -ec";

/// Each CPU reads one end of the large layer, which is on a disk while the small ones are mapped.
const SCRIPT: &str = "
    nproc; taskset 1 head -c 5 /large; taskset 2 tail -c 5 /large; cat /small
    awk '$1 ~ /^[0-9]+$/ && $4 ~ /^vdb[0-9]/ { n++ } END { print n }' /proc/partitions";
const EXPECTED: &str = "2\nhead\ntail\nsmall\n1\n";

fn two_cpus_and_an_overflowing_layer_work_and_a_damaged_template_is_booted_again(_: &Suite) {
    let home = Home::new();
    home.configure("layer_window = '16M'\nspares = 0");
    let large = [b"head\n", &vec![b'.'; 17 << 20][..], b"tail\n"].concat();
    let layers = [tarball().file("large", large), tarball().file("small", "small\n")];
    home.import("wide", &layers, &json!({}));
    let chunks = || files(home.path().join("store/chunks"));
    let of_the_image = chunks();
    assert_eq!(home.dsec(RUN).arg(SCRIPT).succeeds(), EXPECTED);

    home.dsec("shutdown --destroy").succeeds();
    // The small chunks, which hold the machine's state, stay whole: the damage shows only once a
    // clone is running.
    for path in chunks().difference(&of_the_image) {
        let mut bytes = fs::read(path).unwrap();
        if let Some(byte) = bytes.get_mut(32 << 10) {
            *byte ^= 1;
            fs::write(path, bytes).unwrap();
        }
    }
    let first = home.dsec(RUN).arg(SCRIPT).finish();
    let good = match first.code {
        Some(125) => {
            assert!(EXPECTED.starts_with(&first.says(&["damaged"]).text()));
            home.dsec(RUN).arg(SCRIPT).finish()
        }
        _ => first,
    };
    assert_eq!(good.exits_with(0).text(), EXPECTED);
    assert_eq!(home.host().boots, 1);
}
