//! A bucket in a directory, and the URLs of buckets.

#![allow(clippy::unwrap_used)]

mod support;

use std::cell::Cell;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use dsec_remote::{Bucket, Error, Reference, Registries, Repository};
use support::{HASTY, PATIENT, assert_fails, check_conformance, read};
use tempfile::TempDir;

fn open(root: &Path, patience: Duration) -> Bucket {
    Bucket::open(root.to_str().unwrap(), patience).unwrap()
}

fn formatted(root: &Path) -> Bucket {
    let bucket = open(root, PATIENT);
    bucket.create().unwrap();
    bucket.put("format", b"1").unwrap();
    bucket
}

#[test]
fn a_directory_is_a_bucket_and_keeps_no_temporary_files() {
    let scratch = TempDir::new().unwrap();
    let url = format!("file://{}/new/the%20store", scratch.path().display());
    check_conformance(&Bucket::open(&url, Duration::MAX).unwrap());
    assert_eq!(fs::read_dir(scratch.path().join("new/the store/tmp")).unwrap().count(), 0);
}

#[test]
fn the_group_may_write_everything_and_stays_the_group() {
    let scratch = TempDir::new().unwrap();
    fs::set_permissions(scratch.path(), Permissions::from_mode(0o2700)).unwrap();
    let root = scratch.path().join("store");
    formatted(&root).put("chunks/ab/c", b"c").unwrap();
    let mode = |path| fs::metadata(root.join(path)).unwrap().permissions().mode() & 0o7777;
    assert_eq!(["", "tmp", "chunks", "chunks/ab"].map(mode), [0o2770; 4]);
    assert_eq!(["format", "chunks/ab/c"].map(mode), [0o660; 2]);
}

#[test]
fn an_unmounted_share_is_unavailable_and_is_not_written_to() {
    let scratch = TempDir::new().unwrap();
    let root = scratch.path().join("store");
    let bucket = open(&root, HASTY / 4);
    let assert_unavailable = || {
        let words = ["images", root.to_str().unwrap(), "mounted"];
        assert_fails(read(&bucket, "images/a"), Error::Unavailable, &words);
        assert_fails(bucket.has("images/a"), Error::Unavailable, &words);
        assert_fails(bucket.put("images/a", b""), Error::Unavailable, &words);
        assert_fails(bucket.delete("images/a"), Error::Unavailable, &words);
        assert_fails(bucket.list("images"), Error::Unavailable, &words);
    };
    assert_unavailable();
    assert_fails(read(&bucket, "format"), Error::Unavailable, &["missing"]);
    assert_fails(bucket.put("format", b""), Error::Unavailable, &["missing"]);
    assert!(!root.exists());

    fs::create_dir(&root).unwrap();
    assert_unavailable();
    assert_eq!(fs::read_dir(&root).unwrap().count(), 0);
}

#[test]
fn a_call_waits_for_a_share_to_come_back() {
    let scratch = TempDir::new().unwrap();
    let (root, away) = (scratch.path().join("store"), scratch.path().join("away"));
    let bucket = formatted(&root);
    fs::rename(&root, &away).unwrap();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| read(&bucket, "format"));
        assert_fails(read(&open(&root, HASTY), "format"), Error::Unavailable, &[]);
        fs::rename(&away, &root).unwrap();
        assert_eq!(waiting.join().unwrap().unwrap().unwrap(), b"1");
    });
}

#[test]
fn a_read_that_hangs_is_given_up_and_holds_no_other() {
    let root = TempDir::new().unwrap();
    formatted(root.path());
    // Opening a pipe hangs until it has a writer.
    let pipe = root.path().join("pipe");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let bucket = open(root.path(), 3 * HASTY);
    assert_fails(read(&bucket, "pipe"), Error::Unavailable, &["does not answer"]);
    assert!(bucket.has("format").unwrap());
    File::options().read(true).write(true).open(pipe).unwrap();
}

#[test]
fn a_directory_that_was_removed_is_made_again() {
    let root = TempDir::new().unwrap();
    let bucket = formatted(root.path());
    bucket.put("chunks/ab/c", b"c").unwrap();
    fs::remove_dir_all(root.path().join("chunks")).unwrap();
    bucket.put("chunks/ab/c", b"c").unwrap();
}

#[test]
fn an_object_that_fails_its_check_is_read_again() {
    let root = TempDir::new().unwrap();
    let reads = Cell::new(0);
    let second_time = |bytes| (reads.replace(reads.get() + 1) == 1).then_some(bytes);
    assert_eq!(formatted(root.path()).get("format", 1, second_time).unwrap().unwrap(), b"1");
}

#[test]
fn a_bad_url_is_refused_with_an_example_and_without_its_secrets() {
    for url in [
        "",
        "relative/path",
        "file://host/path",
        "file:relative",
        "gs://pail",
        "s3://",
        "s3://pail:9000",
        "s3://pail/a//b",
        "s3://id:sesame@pail",
        "s3://pail?secret=sesame",
        "s3://pail?region=a/b",
        "s3://pail?endpoint=localhost:9000",
        "s3://pail?endpoint=http://id:sesame@localhost",
    ] {
        assert_fails(
            Bucket::open_with(url, PATIENT, &|_| None),
            Error::Invalid,
            &["s3://bucket/prefix"],
        );
    }
}

#[test]
fn every_type_can_be_shared_between_threads() {
    fn shareable<T: Clone + Send + Sync + std::fmt::Debug>() {}
    shareable::<(Bucket, Error, Reference, Registries, Repository)>();
}
