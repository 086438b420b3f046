//! Snapshots of snapshots.

use std::fs;

use dsec_snapshot::{Changes, Error, Layout, Snapshot};
use fastrand::Rng;

use crate::fixture::{CHUNK, Host, LONG_ZEROS, PAGE, SIZE, capture, file_of, save};
use crate::machine::Machine;

const PAGES: usize = SIZE / PAGE;

#[test]
fn a_random_walk_agrees_with_a_model() {
    for seed in 0..3 {
        let (host, mut random) = (Host::new(), Rng::with_seed(seed));
        let pager = host.start_pager().0;
        let (memory, disk) = host.ram.split_at(40 * CHUNK);
        let root = save(&host.store, "running", memory, disk, b"");
        Snapshot::remove(&host.store, "template").unwrap();
        let mut machine = Machine::restore(&host, &pager, &root, &host.ram);
        let mut named: Vec<(String, Vec<u8>)> = Vec::new();

        for step in 0..100 {
            let (start, most) = (random.usize(..PAGES), [3, 600][random.usize(..2)]);
            let pages = start..PAGES.min(start + random.usize(1..most));
            match random.u8(..10) {
                0..3 => machine.scribble(pages, &mut random),
                3 => machine.clear(pages),
                4 => {
                    let fork = Machine::restore(&host, &pager, &machine.snapshot(), &machine.model);
                    assert!(fork.is_intact(), "seed {seed}, step {step}");
                    machine = if random.bool() { fork } else { machine };
                }
                5 | 6 => {
                    let snapshot = machine.snapshot();
                    snapshot.persist(&host.store, &step.to_string()).unwrap();
                    named.push((step.to_string(), machine.model.clone()));
                    machine = Machine::restore(&host, &pager, &snapshot, &machine.model);
                    snapshot.persist(&host.store, "running").unwrap();
                }
                _ if named.is_empty() => {}
                7 => {
                    let (name, _) = named.swap_remove(random.usize(..named.len()));
                    Snapshot::remove(&host.store, &name).unwrap();
                }
                _ => {
                    let (name, model) = &named[random.usize(..named.len())];
                    let snapshot = Snapshot::open(&host.store, name).unwrap().unwrap();
                    machine = Machine::restore(&host, &pager, &snapshot, model);
                    snapshot.persist(&host.store, "running").unwrap();
                    pager.trim().unwrap();
                    assert!(random.bool() || machine.is_intact(), "seed {seed}, step {step}");
                }
            }
        }
        drop(machine);
        Snapshot::remove(&host.store, "running").unwrap();
        for (name, model) in named {
            pager.trim().unwrap();
            let snapshot = Snapshot::open(&host.store, &name).unwrap().unwrap();
            assert!(Machine::restore(&host, &pager, &snapshot, &model).is_intact(), "seed {seed}");
            Snapshot::remove(&host.store, &name).unwrap();
        }
        assert_eq!(host.stored_chunks(), 0);
    }
}

#[test]
fn forks_share_with_each_other_and_with_their_ancestor() {
    let host = Host::new();
    let pager = host.start_pager().0;
    let mut parent = Machine::restore(&host, &pager, &host.snapshot, &host.ram);
    assert!(parent.is_intact());
    parent.scribble(2500..2600, &mut Rng::with_seed(1));
    let (before, stored) = (pager.resident_bytes(), host.stored_chunks());

    let snapshot = parent.snapshot();
    let forks = [(); 4].map(|()| Machine::restore(&host, &pager, &snapshot, &parent.model));
    assert!(forks.iter().all(Machine::is_intact));
    assert_eq!(pager.resident_bytes() - before, 100 * PAGE as u64);
    assert!(forks[1..].iter().all(|fork| fork.served.registration.faults() == 0));
    assert_eq!(host.stored_chunks(), stored, "nothing waits for the store");
}

#[test]
fn the_fiftieth_generation_needs_few_mappings_and_no_ancestor() {
    let (host, mut random) = (Host::new(), Rng::with_seed(1));
    let pager = host.start_pager().0;
    let mut machine = Machine::restore(&host, &pager, &host.snapshot, &host.ram);
    for _ in 0..50 {
        let start = random.usize(..PAGES - 300);
        machine.scribble(start..start + random.usize(1..300), &mut random);
        let snapshot = machine.snapshot();
        assert!(pager.attach(&snapshot).unwrap().pools().unwrap().len() <= Layout::MAX_POOLS);
        snapshot.persist(&host.store, "latest").unwrap();
    }
    let model = machine.model.clone();
    drop(machine);
    Snapshot::remove(&host.store, "template").unwrap();
    pager.trim().unwrap();

    let latest = Snapshot::open(&host.store, "latest").unwrap().unwrap();
    assert!(Machine::restore(&host, &pager, &latest, &model).is_intact());
    let _clone = Machine::restore(&host, &pager, &latest, &model);
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(maps.matches(host.pool_dir().to_str().unwrap()).count() <= 2 * (SIZE >> 20) + 1);
}

#[test]
fn only_changed_pages_that_are_not_zeros_are_stored() {
    let host = Host::new();
    let pager = host.start_pager().0;
    let mut machine = Machine::restore(&host, &pager, &host.snapshot, &host.ram);
    machine.clear(0..1000);
    machine.scribble(500..503, &mut Rng::with_seed(1));
    let (snapshot, stored) = (machine.snapshot(), host.stored_chunks());
    snapshot.persist(&host.store, "child").unwrap();
    assert_eq!(snapshot.added_bytes(), 3 * PAGE as u64);
    assert_eq!(host.stored_chunks() - stored, 4, "the pages, the map, the state and the manifest");
}

#[test]
fn a_failed_persist_loses_nothing() {
    let (host, mut random) = (Host::new(), Rng::with_seed(1));
    let pager = host.start_pager().0;
    let mut machine = Machine::restore(&host, &pager, &host.snapshot, &host.ram);
    machine.scribble(0..200, &mut random);
    let (failed, model) = (machine.snapshot(), machine.model.clone());
    let [pins, aside] = ["pins", "aside"].map(|name| host.store.root().join(name));
    fs::rename(&pins, &aside).and_then(|()| fs::write(&pins, "")).unwrap();
    assert!(failed.persist(&host.store, "failed").is_err());
    fs::remove_file(&pins).and_then(|()| fs::rename(&aside, &pins)).unwrap();
    host.store.collect_garbage().unwrap();

    machine.scribble(100..300, &mut random);
    machine.snapshot().persist(&host.store, "next").unwrap();
    let next = Snapshot::open(&host.store, "next").unwrap().unwrap();
    assert!(Machine::restore(&host, &pager, &next, &machine.model).is_intact());
    Snapshot::remove(&host.store, "next").unwrap();
    assert!(Machine::restore(&host, &pager, &failed, &model).is_intact());
}

#[test]
fn freed_pages_become_zeros_unless_they_were_written_too() {
    let host = Host::new();
    let pager = host.start_pager().0;
    let machine = Machine::restore(&host, &pager, &host.snapshot, &host.ram);
    let changes = Changes::new(Some(1..2), Some(0..3), []);
    let capture = capture(&host.snapshot, machine.vmm.base(), &file_of(&[]), &changes).unwrap();
    let mut model = host.ram.clone();
    [0, 2].into_iter().for_each(|page| model[page * PAGE..][..PAGE].fill(0));
    let snapshot = capture.finish(b"", &[]).unwrap();
    assert!(Machine::restore(&host, &pager, &snapshot, &model).is_intact());
}

#[test]
fn a_disk_of_a_tebibyte_costs_what_it_holds() {
    let host = Host::new();
    let disk = file_of(&host.ram[..PAGE]);
    disk.set_len(1 << 40).unwrap();
    let changes = Changes::new([], [], Some(0..1 << 28));
    let snapshot = capture(&host.snapshot, 0, &disk, &changes).unwrap().finish(b"", &[]).unwrap();
    assert_eq!(snapshot.added_bytes(), PAGE as u64);

    let pager = host.start_pager().0;
    let backing = pager.attach(&snapshot).unwrap();
    let vmm = host.restore(&backing);
    let _served = vmm.served_by(&pager, &backing);
    assert_eq!(vmm.read_in_kernel(SIZE).unwrap(), host.ram[..PAGE]);
    assert_eq!(vmm.read_in_kernel(1 << 40).unwrap(), [0; PAGE]);
}

#[test]
fn changes_that_no_machine_could_have_are_refused() {
    let host = Host::new();
    let take = |changes| capture(&host.snapshot, 0, &file_of(&[1; PAGE]), &changes).err();
    for changes in [
        Changes::new(Some(0..PAGES as u64 + 1), [], []),
        Changes::new([5..6, 1..2], [], []),
        Changes::new([], Some(1..u64::MAX), []),
        Changes::new([], [], Some(1..2)),
    ] {
        assert!(matches!(take(changes), Some(Error::BadChanges)));
    }
    assert!(matches!(take(Changes::new(Some(0..1), [], [])), Some(Error::Io { .. })));
}

#[test]
fn a_prefetch_spares_a_cold_clone_nine_faults_in_ten() {
    let host = Host::new();
    let pager = host.start_pager().0;
    let cold_faults = |name| {
        pager.trim().unwrap();
        let snapshot = Snapshot::open(&host.store, name).unwrap().unwrap();
        let mut machine = Machine::restore(&host, &pager, &snapshot, &host.ram);
        assert!(machine.is_intact());
        machine.snapshot().persist(&host.store, "child").unwrap();
        machine.served.registration.faults()
    };
    let unaided = cold_faults("template");
    assert_eq!(unaided, (SIZE - LONG_ZEROS.len()).div_ceil(CHUNK) as u64);
    assert!(cold_faults("child") <= unaided / 10, "a descendant inherits the record");
    assert!(cold_faults("template") <= unaided / 10);
    pager.set_prefetch(false);
    assert_eq!(cold_faults("template"), unaided);
}
