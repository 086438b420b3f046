//! Transactions, names, integrity and garbage collection.

use std::io::Read;
use std::thread;

use dsec_layerfs::{CHUNK_SIZE, ErrorKind, Layer, Store};

use crate::support::tarball::tarball;
use crate::support::{Fixture, assert_error, contents, noise};

fn layer_bytes(store: &Store, layer: &Layer) -> Vec<u8> {
    let mut bytes = Vec::new();
    store.layer_file(layer).unwrap().read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn a_pinned_blob_reads_back_without_its_zeros() {
    let Fixture { store, .. } = &Fixture::new();
    let writer = store.writer().unwrap();
    let digest = writer.add_bytes(&[vec![0; CHUNK_SIZE], noise(1, 99)].concat()).unwrap();
    writer.pin("../any name", &[digest]).unwrap();

    assert_eq!(store.pins().unwrap(), ["../any name"]);
    assert_eq!(store.pinned("../any name").unwrap(), Some(vec![digest]));
    let [extent] = store.blob(&digest).unwrap().extents[..] else { panic!("zeros were stored") };
    assert_eq!(
        (extent.offset, store.read_chunk(&extent).unwrap()),
        (CHUNK_SIZE as u64, noise(1, 99))
    );

    store.unpin("../any name").unwrap();
    assert_eq!(contents(store), [""; 0]);
    assert_error(
        store.writer().unwrap().pin("gone", &[digest]),
        ErrorKind::NotFound,
        "not in the store",
    );
}

#[test]
fn a_transaction_keeps_what_it_shares_through_a_collection() {
    let Fixture { store, .. } = &Fixture::new();
    let (first, second) = (store.writer().unwrap(), store.writer().unwrap());
    let digest = first.add_bytes(b"shared").unwrap();
    first.pin("first", &[digest]).unwrap();
    second.add_blob(&store.blob(&digest).unwrap()).unwrap();
    store.unpin("first").unwrap();
    second.pin("second", &[digest]).unwrap();
    assert_eq!(store.read_chunk(&store.blob(&digest).unwrap().extents[0]).unwrap(), b"shared");
}

#[test]
fn opening_clears_crashed_writers_and_spares_live_ones() {
    let fixture = Fixture::new();
    let live = fixture.store.writer().unwrap();
    let digest = live.add_bytes(b"live").unwrap();
    fixture.sh("mkdir store/staging/crashed; touch store/staging/crashed/layer-0");
    let store = Store::open(fixture.store.root()).unwrap();
    live.pin("live", &[digest]).unwrap();
    store.unpin("live").unwrap();
    assert_eq!(contents(&store), [""; 0]);
}

#[test]
fn a_newer_format_is_refused() {
    let fixture = Fixture::new();
    fixture.write("store/format", "2\n");
    assert_error(Store::open(fixture.store.root()), ErrorKind::Invalid, "upgrade dsec");
}

#[test]
fn a_missing_layer_file_is_rebuilt_only_from_sound_chunks() {
    let fixture = Fixture::new();
    fixture.write("a", tarball().file("a", noise(1, 600_000)).file("z", vec![0; 600_000]).bytes());
    let layer = fixture.import("a").layers[0];
    let original = layer_bytes(&fixture.store, &layer);
    fixture.sh("rm store/layers/*");
    assert!(layer_bytes(&fixture.store, &layer) == original);

    fixture.sh("rm store/layers/*; set -- $(ls -S store/chunks/*/*); echo rot | dd of=$1 seek=9 conv=notrunc");
    assert_error(fixture.store.layer_file(&layer), ErrorKind::Corrupt, "damaged");
    fixture.import("a");
    fixture.sh("rm store/layers/*");
    assert!(layer_bytes(&fixture.store, &layer) == original);
}

#[test]
fn replacing_and_removing_free_exactly_what_is_unused() {
    let fixture = Fixture::new();
    let store = &fixture.store;
    fixture.write("old", tarball().file("a", "old").bytes());
    fixture.write("new", tarball().file("a", "new").bytes());
    let old = fixture.try_import("old", "team/app").unwrap();
    let new = fixture.try_import("new", "team/app:latest").unwrap();
    let twin = fixture.import("new");
    assert_eq!(store.images().unwrap(), [twin.clone(), new.clone()]);
    assert_eq!(store.image(&old.name).unwrap(), new);
    assert_error(store.layer_file(&old.layers[0]), ErrorKind::NotFound, "not in the store");

    store.remove_image(&new.name).unwrap();
    assert_error(store.image(&new.name), ErrorKind::NotFound, "dsec image import");
    assert_eq!(fixture.leaves(&twin), "a=new");
    store.remove_image(&twin.name).unwrap();
    assert_eq!(contents(store), [""; 0]);
}

#[test]
fn imports_and_removals_of_the_same_content_may_race() {
    let fixture = Fixture::new();
    fixture.write("source", tarball().file("a", noise(1, 600_000)).bytes());
    let churn = |name| {
        for _ in 0..5 {
            let image = fixture.try_import("source", name).unwrap();
            for extent in fixture.store.blob(&image.layers[0].digest).unwrap().extents {
                fixture.store.read_chunk(&extent).unwrap();
            }
            fixture.store.remove_image(&image.name).unwrap();
        }
    };
    thread::scope(|scope| {
        for name in ["a", "b", "c", "d"] {
            scope.spawn(|| churn(name));
        }
    });
    assert_eq!(contents(&fixture.store), [""; 0]);
}
