//! Snapshots in the store.

use dsec_snapshot::{Changes, Error, Snapshot, WorkingSet};

use crate::fixture::{Host, PAGE, capture, file_of, save};

#[test]
fn a_snapshot_opens_as_it_was_saved_until_it_is_removed() {
    let host = Host::new();
    let opened = Snapshot::open(&host.store, "template").unwrap().unwrap();
    assert_eq!(opened.state(), b"registers");
    assert_eq!(opened.digest(), host.snapshot.digest());
    assert_eq!(opened.layout(), host.snapshot.layout());

    Snapshot::remove(&host.store, "template").unwrap();
    assert!(Snapshot::open(&host.store, "template").unwrap().is_none());
}

#[test]
fn the_digest_covers_memory_and_state() {
    let host = Host::new();
    let digest = |ram: &[u8], state: &[u8]| save(&host.store, "other", ram, &[], state).digest();
    assert_eq!(digest(&host.ram, b"registers"), host.snapshot.digest());
    assert_ne!(digest(&host.ram, b"others"), host.snapshot.digest());
    assert_ne!(digest(&host.ram[PAGE..], b"registers"), host.snapshot.digest());
}

#[test]
fn every_name_keeps_the_blobs_that_the_snapshot_needs() {
    let host = Host::new();
    let writer = host.store.writer().unwrap();
    let layer = writer.add_bytes(b"layer").unwrap();
    writer.pin("image", &[layer]).unwrap();
    let capture = capture(&host.snapshot, 0, &file_of(&[]), &Changes::default()).unwrap();
    capture.finish(b"", &[layer]).unwrap().persist(&host.store, "first").unwrap();

    let opened = Snapshot::open(&host.store, "first").unwrap().unwrap();
    opened.persist(&host.store, "second").unwrap();
    host.store.unpin("image").unwrap();
    Snapshot::remove(&host.store, "first").unwrap();
    assert_eq!(opened.keep(), [layer]);
    assert!(host.store.blob(&layer).is_ok());
}

#[test]
fn a_working_set_stays_with_its_snapshot() {
    let host = Host::new();
    assert_eq!(Snapshot::open(&host.store, "template").unwrap().unwrap().working_set(), None);
    host.snapshot.save_working_set(&host.store, "template", &WorkingSet::default()).unwrap();
    let opened = Snapshot::open(&host.store, "template").unwrap().unwrap();
    assert_eq!(opened.working_set(), Some(&WorkingSet::default()));
}

#[test]
fn memory_must_be_whole_pages() {
    for size in [PAGE as u64 + 1, 1 << 43] {
        assert!(matches!(Snapshot::blank(size), Err(Error::BadSize(_))));
    }
}

#[test]
fn damaged_state_is_refused() {
    let host = Host::new();
    host.damage(b"registers");
    assert!(matches!(Snapshot::open(&host.store, "template"), Err(Error::Damaged { .. })));
}

#[test]
fn a_manifest_we_cannot_read_is_refused_with_the_reason() {
    let host = Host::new();
    for (manifest, reason) in
        [(r#"{"version":2}"#, "upgrade dsec"), (r#"{"version":1}"#, "damaged")]
    {
        let writer = host.store.writer().unwrap();
        let manifest = writer.add_bytes(manifest.as_bytes()).unwrap();
        writer.pin("snapshot/foreign", &[manifest]).unwrap();

        let error = Snapshot::open(&host.store, "foreign").unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
    }
}
