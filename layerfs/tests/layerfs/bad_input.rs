//! Bad input gets a clear message and leaves nothing behind.

use std::sync::atomic::AtomicBool;

use dsec_layerfs::{ErrorKind, Store, limits};
use tar::EntryType;

use crate::support::layout::Layout;
use crate::support::tarball::tarball;
use crate::support::{Fixture, SmallDisk, assert_error, contents, noise};

#[test]
fn a_tar_cut_anywhere_is_refused() {
    let fixture = Fixture::new();
    let whole = tarball().file("a", noise(1, 1500)).symlink("b", "a").file("c", "c").bytes();
    for len in (512..=whole.len() - 1024).step_by(256) {
        fixture.write("cut", &whole[..len]);
        fixture.assert_refused("cut", "cut short or corrupt");
    }
}

#[test]
fn a_bad_trailer_is_refused() {
    let fixture = Fixture::new();
    fixture.write("plain", tarball().file("a", noise(1, 200_000)).bytes());
    for tool in ["gzip", "zstd", "xz"] {
        fixture.sh(&format!("{tool} < plain | head -c -3 > cut; (cat cut; echo -n xyz) > wrong"));
        fixture.assert_refused("cut", "cut short or corrupt");
        fixture.assert_refused("wrong", "cut short or corrupt");
    }
}

#[test]
fn what_is_no_image_is_refused() {
    let fixture = Fixture::new();
    fixture.sh(
        "touch empty; mkdir bare; seq 1000 > text; gzip -k text; head -c 9999 /dev/zero > zeros",
    );
    fixture.assert_refused("empty", "it is empty");
    fixture.assert_refused("text", "not a tar archive");
    fixture.assert_refused("text.gz", "not a tar archive");
    fixture.assert_refused("bare", "holds no files");
    fixture.assert_refused("zeros", "holds no files");
    assert_error(fixture.try_import("absent", "a"), ErrorKind::NotFound, "check the path");
    assert_error(fixture.try_import("text", "host:latest"), ErrorKind::Invalid, "built-in");
}

#[test]
fn impossible_trees_and_oversized_entries_are_refused() {
    let fixture = Fixture::new();
    let huge = |kind| tarball().entry(kind, "a", b"", |header| header.set_size(1 << 60));
    for (archive, words) in [
        (tarball().hard_link("a", "absent"), "hard link"),
        (tarball().file("d/a", "").hard_link("d/b", "d"), "hard link"),
        (tarball().file("a", "").file("a/b", ""), "not a directory"),
        (tarball().symlink("a", "b").symlink("b", "a").file("a/c", ""), "loop"),
        (tarball().symlink("..", "a"), "root is not a directory"),
        (tarball().file(&"n".repeat(256), ""), "bytes in a file name"),
        (tarball().file(&"d/".repeat(600), ""), "directories in a path"),
        (huge(EntryType::Regular), "bytes in an image"),
        (huge(EntryType::GNULongName), "bytes in a tar header"),
    ] {
        fixture.write("bad", archive.bytes());
        fixture.assert_refused("bad", words);
    }
}

#[test]
fn the_layer_limit_is_exact() {
    let fixture = Fixture::new();
    let layers: Vec<_> = (0..=limits::LAYERS).map(|n| tarball().file("n", n.to_string())).collect();
    let layout = Layout::new(fixture.path("tall"));
    layout.index(&[layout.image("amd64", &layers)]);
    fixture.assert_refused("tall", "layers in an image");
    layout.index(&[layout.image("amd64", &layers[1..])]);
    assert_eq!(fixture.try_import("tall", "tall").unwrap().layers.len() as u64, limits::LAYERS);
}

#[test]
fn mangled_headers_never_panic() {
    let fixture = Fixture::new();
    let disk = SmallDisk::new("64M");
    let store = Store::open(&disk.path()).unwrap();
    let sparse = tarball().pax("GNU.sparse.size", "99").pax("GNU.sparse.map", "3,1,50,2");
    let whole =
        sparse.file("s", "abc").pax("mtime", "-1.5").symlink("l", "d").hard_link("l/h", "s");
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..500 {
        let mut bytes = whole.bytes();
        let block = rng.choice(bytes.chunks_mut(512)).unwrap();
        let is_header = &block[257..262] == b"ustar";
        let at =
            if is_header { [0, 100, 108, 134, 136, 156][rng.usize(..6)] } else { rng.usize(..32) };
        block[at] = *rng.choice(b"\0\xff0123456789./,-=xSLK").unwrap();
        if is_header {
            let mut header = tar::Header::from_byte_slice(block).clone();
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
        fixture.write("mangled", bytes);
        let result = store.import(&fixture.path("mangled"), &"a".parse().unwrap(), &false.into());
        assert!(result.as_ref().err().is_none_or(|e| e.kind() == ErrorKind::Invalid), "{result:?}");
    }
}

#[test]
fn a_full_disk_is_named_at_every_stage() {
    let fixture = Fixture::new();
    fixture.write("image", tarball().file("a", noise(1, 1 << 20)).bytes());
    // The first has no room for the layer file, and the second none for its chunks.
    for size in ["512K", "1500K"] {
        let disk = SmallDisk::new(size);
        let store = Store::open(&disk.path()).unwrap();
        let result = store.import(&fixture.path("image"), &"a".parse().unwrap(), &false.into());
        assert_error(result, ErrorKind::NoSpace, "free some");
        assert_eq!(contents(&store), [""; 0]);
    }
}

#[test]
fn a_cancelled_import_leaves_nothing() {
    let fixture = Fixture::new();
    fixture.write("image", tarball().file("a", "1").bytes());
    let name = "a".parse().unwrap();
    let result = fixture.store.import(&fixture.path("image"), &name, &AtomicBool::new(true));
    assert_error(result, ErrorKind::Cancelled, "cancelled");
    assert_eq!(contents(&fixture.store), [""; 0]);
}
