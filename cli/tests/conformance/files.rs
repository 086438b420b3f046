//! `dsec cp`.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use super::Suite;
use crate::support::process::Drive;
use crate::support::{noise, sha256};

cases![
    a_tree_with_odd_names_comes_back_the_same,
    a_big_file_goes_in_and_out_unchanged,
    a_copy_lands_where_cp_would_put_it,
    a_missing_path_is_named_and_nothing_is_written,
    a_link_in_the_sandbox_leads_to_no_file_of_the_hosts,
    copies_act_as_the_sandboxs_user_in_its_directory,
    a_link_that_one_copy_planted_does_not_lead_the_next_astray,
    holes_take_no_room_on_the_host,
];

fn a_tree_with_odd_names_comes_back_the_same(suite: &Suite) {
    let (sandbox, tree) = (suite.shared(), suite.home.scratch("tree"));
    fs::create_dir_all(tree.join("deep/er/empty")).unwrap();
    let long = [b'n'; 255];
    for name in [&b"a b"[..], b"-rf", b"line\nbreak", b"\xff\xfe", b"a:b", b".hidden", &long] {
        fs::write(tree.join("deep").join(OsStr::from_bytes(name)), name).unwrap();
    }
    fs::write(tree.join("nothing"), "").unwrap();
    fs::write(tree.join("run"), "#!/bin/sh\necho ran\n").unwrap();
    fs::set_permissions(tree.join("run"), Permissions::from_mode(0o750)).unwrap();
    symlink("../dangling", tree.join("link")).unwrap();

    sandbox.cp("tree @:/tmp").succeeds();
    assert_eq!(sandbox.sh("/tmp/tree/run; readlink /tmp/tree/link"), "ran\n../dangling\n");
    sandbox.cp("@:/tmp/tree back").succeeds();
    suite.home.command("diff").args(["-r", "--no-dereference", "tree", "back"]).succeeds();
    let [sent, back] = ["tree/run", "back/run"].map(|path| {
        let metadata = suite.home.scratch(path).metadata().unwrap();
        (metadata.permissions(), metadata.modified().unwrap())
    });
    assert_eq!(sent, back);
}

fn a_big_file_goes_in_and_out_unchanged(suite: &Suite) {
    let (sandbox, bytes) = (suite.shared(), noise(12 << 20));
    fs::write(suite.home.scratch("big"), &bytes).unwrap();
    sandbox.cp("big @:/tmp/big").succeeds();
    sandbox.cp("@:/tmp/big big.back").succeeds();
    assert_eq!(sandbox.sh("sha256sum </tmp/big; rm /tmp/big")[..64], sha256(&bytes));
    assert!(fs::read(suite.home.scratch("big.back")).unwrap() == bytes);
}

fn a_copy_lands_where_cp_would_put_it(suite: &Suite) {
    let sandbox = suite.shared();
    fs::create_dir(suite.home.scratch("d")).unwrap();
    fs::write(suite.home.scratch("d/f"), "text").unwrap();
    for places in ["d @:/to/new", "d @:/to/new", "d/. @:/to", "d/f @:/to/dir/", "d/f @:/to/g"] {
        sandbox.cp(places).succeeds();
    }
    let files = sandbox.sh("cd /to; echo $(find . -type f | sort)");
    assert_eq!(files, "./dir/f ./f ./g ./new/d/f ./new/f\n");
    assert_eq!(sandbox.cp("@:/to/g /dev/stdout").succeeds(), "text");
}

fn a_missing_path_is_named_and_nothing_is_written(suite: &Suite) {
    let sandbox = suite.shared();
    sandbox.cp("@:/absent out/file").is_refused(&["\"/absent\"", "No such file"]);
    assert!(!suite.home.scratch("out").exists());
    sandbox.cp("absent @:/in/file").is_refused(&["\"absent\"", "No such file"]);
    sandbox.sh("test ! -e /in");
}

fn a_link_in_the_sandbox_leads_to_no_file_of_the_hosts(suite: &Suite) {
    let (sandbox, private) = (suite.shared(), suite.home.scratch("private"));
    fs::write(&private, "the host's").unwrap();
    sandbox.sh(&format!("ln -s {} /tmp/bait", private.display()));
    sandbox.cp("@:/tmp/bait caught").is_refused(&["No such file"]);
    fs::write(suite.home.scratch("other"), "other").unwrap();
    sandbox.cp("other @:/tmp/bait").is_refused(&["No such file"]);
    assert_eq!(fs::read_to_string(private).unwrap(), "the host's");
}

fn copies_act_as_the_sandboxs_user_in_its_directory(suite: &Suite) {
    let sandbox = suite.create("--image busybox -u app -w /home/app -e A=b");
    fs::write(suite.home.scratch("note"), "").unwrap();
    sandbox.cp("note @:").succeeds();
    assert_eq!(sandbox.sh("echo $A $PWD $(stat -c %U note)"), "b /home/app app\n");
    sandbox.cp("note @:/etc").is_refused(&["/etc/note", "Permission denied"]);
}

fn a_link_that_one_copy_planted_does_not_lead_the_next_astray(suite: &Suite) {
    let (sandbox, private) = (suite.shared(), suite.home.scratch("precious"));
    fs::write(&private, "the host's").unwrap();
    sandbox.sh(&format!("mkdir /results; ln -s {} /results/log", private.display()));
    sandbox.cp("@:/results results").succeeds();
    sandbox.sh("rm /results/log; echo forged >/results/log");
    sandbox.cp("@:/results/log results/log").is_refused(&["is a link"]);
    sandbox.cp("@:/results/log results").succeeds();
    assert_eq!(fs::read_to_string(private).unwrap(), "the host's");
}

fn holes_take_no_room_on_the_host(suite: &Suite) {
    let sandbox = suite.shared();
    sandbox.sh("truncate -s 2M /tmp/holes");
    sandbox.cp("@:/tmp/holes holes").succeeds();
    let copy = suite.home.scratch("holes").metadata().unwrap();
    assert_eq!((copy.len(), copy.blocks()), (2 << 20, 0));
}
