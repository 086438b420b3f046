//! Snapshots in the store.

use dsec_snapshot::{Error, Snapshot};

use crate::fixture::{CHUNK, Host, PAGE, file_of};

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
    let digest = |ram: &[u8], state: &[u8]| {
        Snapshot::save(&host.store, "other", &file_of(ram), state).unwrap().digest()
    };
    assert_eq!(digest(&host.ram, b"registers"), host.snapshot.digest());
    assert_ne!(digest(&host.ram, b"others"), host.snapshot.digest());
    assert_ne!(digest(&host.ram[PAGE..], b"registers"), host.snapshot.digest());
}

#[test]
fn zeros_are_not_stored_even_if_they_are_no_hole() {
    let host = Host::new();
    let memory = file_of(&[]);
    std::io::Write::write_all(&mut &memory, &vec![0; 4 * CHUNK]).unwrap();
    Snapshot::save(&host.store, "blank", &memory, b"").unwrap();

    let blobs = host.store.pinned("snapshot/blank").unwrap().unwrap();
    assert_eq!(host.store.blob(&blobs[1]).unwrap().extents, []);
}

#[test]
fn memory_must_be_whole_pages() {
    let host = Host::new();
    for size in [0, PAGE + 1] {
        let saved = Snapshot::save(&host.store, "odd", &file_of(&host.ram[..size]), b"");
        assert!(matches!(saved, Err(Error::NotWholePages(_))));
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
