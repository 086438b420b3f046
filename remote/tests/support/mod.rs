//! What the tests of this crate share.

#![allow(dead_code, clippy::unwrap_used)]

pub mod servers;

use std::time::{Duration, Instant, SystemTime};
use std::{fmt, thread};

use dsec_remote::{Bucket, Error, Result};

/// For calls that should succeed, however busy the machine is.
pub const PATIENT: Duration = Duration::from_secs(60);
/// For calls that should give up.
pub const HASTY: Duration = Duration::from_millis(400);

pub fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

/// Checks the class of the error and that its message has these words, and returns the message.
#[track_caller]
pub fn assert_fails<T: fmt::Debug>(
    result: Result<T>,
    class: fn(String) -> Error,
    words: &[&str],
) -> String {
    let error = result.unwrap_err();
    let message = error.to_string();
    assert_eq!(format!("{error:?}"), format!("{:?}", class(message.clone())));
    for word in words {
        assert!(message.contains(word), "{word:?} is not in: {message}");
    }
    for secret in ["X-Amz", "sesame", servers::SECRET_KEY, &servers::login()] {
        assert!(!message.contains(secret), "a secret is in: {message}");
    }
    message
}

#[track_caller]
pub fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENT, "it never happened");
        thread::sleep(Duration::from_millis(2));
    }
}

pub fn read(bucket: &Bucket, key: &str) -> Result<Option<Vec<u8>>> {
    bucket.get(key, u64::MAX, Some)
}

/// What every kind of bucket must do, starting from one that does not exist.
pub fn check_conformance(bucket: &Bucket) {
    bucket.create().unwrap();
    assert_eq!(read(bucket, "format").unwrap(), None);
    bucket.put("format", b"1").unwrap();
    bucket.create().unwrap();
    assert_eq!(read(bucket, "format").unwrap().unwrap(), b"1");

    assert!(!bucket.has("images/a").unwrap());
    assert_eq!(read(bucket, "images/a").unwrap(), None);
    assert_eq!(bucket.list("images").unwrap(), []);
    bucket.delete("images/a").unwrap();

    let large = random_bytes(3 << 20);
    let objects: [(&str, &[u8]); 5] = [
        ("images/a", b"old"),
        ("images/a", &large),
        ("images/b:c +%", b""),
        ("images/deeper/d", b"d"),
        ("images-too/e", b"e"),
    ];
    for (key, bytes) in objects {
        bucket.put(key, bytes).unwrap();
        assert!(bucket.has(key).unwrap(), "{key}");
        assert!(read(bucket, key).unwrap().unwrap() == bytes, "{key}");
    }
    let listed = bucket.list("images").unwrap();
    let sizes: Vec<_> = listed.iter().map(|object| (object.key.as_str(), object.size)).collect();
    assert_eq!(sizes, [("images/a", 3 << 20), ("images/b:c +%", 0)]);
    let now = SystemTime::now();
    assert!((now - 10 * PATIENT..now + PATIENT).contains(&listed[0].modified));

    assert!(bucket.get("images/a", 3 << 20, Some).unwrap().is_some());
    assert_fails(bucket.get("images/a", 100, Some), Error::Corrupt, &["images/a", "100 bytes"]);
    assert_fails(bucket.get("format", 100, |_| None::<()>), Error::Corrupt, &[&bucket.to_string()]);
    for key in ["", "/etc/passwd", "../outside", "a//b", "a/./b"] {
        assert_fails(bucket.put(key, b""), Error::Invalid, &["not a key"]);
    }

    bucket.delete("images/a").unwrap();
    assert!(!bucket.has("images/a").unwrap());

    // More than the 1,000 keys of one page of S3.
    thread::scope(|scope| {
        for thread in 0..16 {
            scope.spawn(move || {
                (0..65).for_each(|i| bucket.put(&format!("chunks/ab/{thread}-{i}"), b"x").unwrap())
            });
        }
    });
    assert_eq!(bucket.list("chunks/ab").unwrap().len(), 16 * 65);
}
