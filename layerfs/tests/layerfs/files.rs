//! One layer keeps every kind of file, whatever form it came in.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::fs::{XattrFlags, setxattr};

use crate::support::tarball::tarball;
use crate::support::{DESCRIBE, Fixture, noise};

fn varied_root(fixture: &Fixture) {
    fixture.sh(r#"mkdir root; cd root
        mkdir -m 1777 tmp; mkdir many; (cd many; seq -f 'entry-%g' 1500 | xargs touch; touch -- '!' -)
        echo su > su; chown 1234:5678 su; chmod 4755 su; ln su tmp/su
        echo x > owner; chown 4000000000:3000000 owner; touch -d 1960-01-01 owner
        echo x > $'not\xffutf8'; long=$(printf 'n%.0s' {1..255}); mkdir -p $long/$long; echo x > $long/$long/$long
        ln -s su short; ln -s $(printf 'x/%.0s' {1..2047})x longest; ln -s $long/$long middle
        mkfifo fifo; mknod char c 1 3; mknod block b 259 70000"#);
    for size in [0, 1, 4095, 4096, 4097, 200_000, 262_144, 700_001] {
        fixture.write(&format!("root/size-{size}"), noise(size as u64, size));
    }
    let holes = File::create(fixture.path("root/holes")).unwrap();
    (1..70).for_each(|n| holes.write_all_at(b"island", n * 50_000).unwrap());
    holes.set_len(4 << 20).unwrap();
}

#[test]
fn a_directory_and_its_tars_show_the_same_tree() {
    let fixture = Fixture::new();
    varied_root(&fixture);
    let assert_same = |source: &str| {
        let original = fixture.sh(&format!("cd root; {DESCRIBE}"));
        assert_eq!(fixture.inside(&fixture.import(source), DESCRIBE), original, "{source}");
    };
    assert_same("root");
    for version in ["0.0", "0.1", "1.0"] {
        fixture.sh(&format!("tar -C root -cf pax.tar -H pax -S --sparse-version={version} ."));
        assert_same("pax.tar");
    }
    // The GNU format has whole seconds only.
    fixture.sh("find root -newermt 1970-01-02 -exec touch -hd @99 {} +; tar -C root -cf gnu.tar -H gnu -S .");
    assert_same("gnu.tar");
}

#[test]
fn compression_does_not_change_the_image() {
    let fixture = Fixture::new();
    fixture.write("plain", tarball().file("a", noise(1, 300_000)).file("b", "b").bytes());
    let digest = fixture.import("plain").digest;
    for tool in ["gzip", "zstd", "xz"] {
        fixture
            .sh(&format!("(head -c 1000 plain | {tool}; tail -c +1001 plain | {tool}) > {tool}"));
        assert_eq!(fixture.import(tool).digest, digest, "{tool}");
    }
}

#[test]
fn capabilities_acls_and_user_attributes_survive() {
    let fixture = Fixture::new();
    fixture.sh("mkdir -p root/dir; echo x > root/file");
    // The capability's mask is a newline, which trips readers that split PAX records into lines.
    let capability = [&[1, 0, 0, 2, b'\n'][..], &[0; 15]].concat();
    let entries = [(1, u32::MAX), (2, 77), (4, u32::MAX), (16, u32::MAX), (32, u32::MAX)];
    let entries = entries.map(|(tag, id)| [[tag, 0, 4, 0], id.to_le_bytes()].concat());
    let acl = [vec![2, 0, 0, 0], entries.concat()].concat();
    for (path, name, value) in [
        ("root/file", "security.capability", capability),
        ("root/file", "system.posix_acl_access", acl.clone()),
        ("root/dir", "system.posix_acl_default", acl),
        ("root/dir", "user.large", noise(2, 3900)),
        ("root/file", "user.empty", Vec::new()),
    ] {
        setxattr(fixture.path(path), name, &value, XattrFlags::empty()).unwrap();
    }
    let archive = "tar -c --xattrs --xattrs-include='*' --xattrs-exclude=security.selinux dir file";
    let records = format!("{archive} | tr '\\0' ' ' | grep -ao 'SCHILY.*' | sort | cat -v");
    let original = fixture.sh(&format!("cd root; {archive} > ../root.tar; {records}"));
    assert!(original.contains("security.capability") && original.contains("acl_default"));
    for source in ["root", "root.tar"] {
        assert_eq!(fixture.inside(&fixture.import(source), &records), original, "{source}");
    }
}

#[test]
fn a_file_may_be_larger_than_4_gib() {
    let fixture = Fixture::new();
    fixture
        .sh("truncate -s 4100M big; echo end >> big; echo next > next; tar -cSf big.tar big next");
    let seen =
        fixture.inside(&fixture.import("big.tar"), "stat -c %s big; tail -c 4 big; cat next");
    assert_eq!(seen, format!("{}\nend\nnext\n", (4100_u64 << 20) + 4));
}

#[test]
fn a_large_file_is_stored_once_wherever_it_lies() {
    let fixture = Fixture::new();
    let shared = noise(3, 1_000_000);
    fixture.write("one", tarball().file("a", "small").file("big", &shared).file("z", "z").bytes());
    fixture.write("two", tarball().file("b", noise(4, 9000)).file("moved", &shared).bytes());
    let [one, two] = ["one", "two"]
        .map(|source| fixture.store.blob(&fixture.import(source).layers[0].digest).unwrap());
    let common = one.extents.iter().filter(|a| two.extents.iter().any(|b| a.chunk == b.chunk));
    assert!(common.map(|extent| extent.len as usize).sum::<usize>() >= shared.len());
}

#[test]
fn a_directory_import_stays_out_of_mounts_and_the_store() {
    let fixture = Fixture::new();
    fixture.sh("mkdir mounted elsewhere; echo -n 1 > elsewhere/file; ln -s elsewhere link");
    let import_beside_a_mount = || {
        // Only this thread sees the mount, which ends with it.
        #[allow(
            deprecated,
            reason = "the replacement is unsafe because of a flag that is not used here"
        )]
        rustix::thread::unshare(rustix::thread::UnshareFlags::NEWNS).unwrap();
        use rustix::mount::{MountPropagationFlags as Flags, mount_bind, mount_change};
        mount_change("/", Flags::PRIVATE | Flags::REC).unwrap();
        mount_bind(fixture.path("elsewhere"), fixture.path("mounted")).unwrap();
        assert!(fs::exists(fixture.path("mounted/file")).unwrap());
        fixture.try_import(".", "all").unwrap()
    };
    let image = std::thread::scope(|scope| scope.spawn(import_beside_a_mount).join().unwrap());
    assert_eq!(fixture.leaves(&image), "elsewhere/file=1 link mounted store");
}
