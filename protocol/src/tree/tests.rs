use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use super::*;
use crate::frame;

fn packed(source: &Path) -> Vec<u8> {
    let mut stream = Vec::new();
    pack(source, &mut stream).unwrap();
    stream
}

fn named(name: &str) -> Attributes {
    Attributes { name: name.as_bytes().to_vec().into(), mode: Some(0o6755), mtime: 0, mtime_ns: 0 }
}

/// A stream of `records`, in which every file is empty.
fn forged(records: &[Record]) -> Vec<u8> {
    let encode = |record| {
        let end_of_content: &[u8] = if matches!(record, &Record::File(_)) { &[0; 4] } else { &[] };
        [&frame::encode(record).unwrap(), end_of_content].concat()
    };
    records.iter().flat_map(encode).collect()
}

#[test]
fn a_tree_keeps_its_content_modes_times_and_links() {
    let scratch = tempfile::tempdir().unwrap();
    let (source, copy) = (scratch.path().join("source"), scratch.path().join("new/copy"));
    let odd = OsStr::from_bytes(b"a\xff\n b");
    let mut rng = fastrand::Rng::with_seed(1);
    let content: Vec<u8> = (0..200_000).map(|_| rng.u8(..)).collect();
    fs::create_dir_all(source.join("empty")).unwrap();
    fs::write(source.join(odd), &content).unwrap();
    fs::set_permissions(source.join(odd), fs::Permissions::from_mode(0o751)).unwrap();
    symlink("../nowhere", source.join("link")).unwrap();

    unpack(packed(&source).as_slice(), &copy, name_of(&source)).unwrap();

    assert_eq!(fs::read(copy.join(odd)).unwrap(), content);
    let (before, after) =
        (source.join(odd).metadata().unwrap(), copy.join(odd).metadata().unwrap());
    assert_eq!(
        (after.mode(), after.modified().unwrap()),
        (before.mode(), before.modified().unwrap())
    );
    assert_eq!(fs::read_link(copy.join("link")).unwrap(), Path::new("../nowhere"));
    assert!(copy.join("empty").is_dir());
}

#[test]
fn a_destination_directory_receives_the_source_or_with_a_dot_its_contents() {
    let (source, destination) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    fs::create_dir(source.path().join("d")).unwrap();
    fs::write(source.path().join("d/f"), "x").unwrap();
    for (spelling, arrives) in [("d", "d/f"), ("d/.", "f")] {
        let source = source.path().join(spelling);
        unpack(packed(&source).as_slice(), destination.path(), name_of(&source)).unwrap();
        assert!(destination.path().join(arrives).is_file(), "{spelling}");
    }
}

#[test]
fn a_cut_transfer_leaves_the_old_file_and_nothing_else() {
    let scratch = tempfile::tempdir().unwrap();
    let (new, old) = (scratch.path().join("new"), scratch.path().join("old"));
    fs::write(&new, "new content").unwrap();
    fs::write(&old, "old").unwrap();
    let stream = packed(&new);
    for length in 0..stream.len() {
        assert!(unpack(&stream[..length], &old, name_of(&new)).is_err());
        assert_eq!(fs::read(&old).unwrap(), b"old");
        assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 2);
    }
}

#[test]
fn a_hostile_stream_cannot_leave_its_destination() {
    let (outside, scratch) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let link = || Record::Symlink {
        name: b"link".to_vec().into(),
        target: outside.path().as_os_str().as_bytes().to_vec().into(),
    };
    let (root, file) = (|| Record::Directory(named("")), || Record::File(named("escaped")));
    let absolute = format!("{}/escaped", outside.path().display());
    let streams = [
        forged(&[link()]),
        forged(&[root(), Record::File(named(&absolute))]),
        forged(&[root(), Record::Directory(named("..")), file()]),
        forged(&[root(), link(), Record::Directory(named("link")), file()]),
    ];
    for stream in streams {
        assert!(unpack(stream.as_slice(), scratch.path(), OsStr::new("tree")).is_err());
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
        assert!(!scratch.path().join("escaped").exists());
    }
}

#[test]
fn set_id_bits_do_not_arrive() {
    let scratch = tempfile::tempdir().unwrap();
    unpack(forged(&[Record::File(named(""))]).as_slice(), scratch.path(), OsStr::new("f")).unwrap();
    assert_eq!(scratch.path().join("f").metadata().unwrap().mode() & 0o7777, 0o755);
}

#[test]
fn endless_nesting_is_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let records: Vec<_> = (0..=MAX_DEPTH).map(|_| Record::Directory(named("d"))).collect();
    let result = unpack(forged(&records).as_slice(), scratch.path(), OsStr::new("d"));
    assert!(matches!(result, Err(Error::TooDeep(_))));
}
