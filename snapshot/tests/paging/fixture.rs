//! A host with one saved machine, and clones that stand in for its VMMs.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use dsec_layerfs::{Digest, Store};
use dsec_snapshot::{Error, Mapping, Pager, Pool, Registration, Snapshot, Userfault, write_sparse};
use tempfile::TempDir;

pub const PAGE: usize = 4096;
pub const CHUNK: usize = dsec_layerfs::CHUNK_SIZE;

/// The last chunk is short.
pub const SIZE: usize = 48 * CHUNK + 3 * PAGE;
pub const SHORT_ZEROS: Range<usize> = 4 * CHUNK..5 * CHUNK;
pub const LONG_ZEROS: Range<usize> = 16 * CHUNK..32 * CHUNK;

pub struct Host {
    pub store: Store,
    pub ram: Vec<u8>,
    pub snapshot: Snapshot,
    home: TempDir,
}

impl Host {
    pub fn new() -> Self {
        let mut ram = vec![0; SIZE];
        fastrand::fill(&mut ram);
        ram[SHORT_ZEROS].fill(0);
        ram[LONG_ZEROS].fill(0);
        let home = tempfile::tempdir().unwrap();
        let store = Store::open(&home.path().join("store")).unwrap();
        let snapshot = Snapshot::save(&store, "template", &file_of(&ram), b"registers").unwrap();
        Self { store, ram, snapshot, home }
    }

    pub fn pool_dir(&self) -> PathBuf {
        self.home.path().join("pools")
    }

    pub fn start_pager(&self) -> (Pager, Arc<Pool>) {
        let pager = Pager::open(self.store.clone(), &self.pool_dir()).unwrap();
        let pool = pager.pool(&self.snapshot).unwrap();
        (pager, pool)
    }

    pub fn pool_file(&self) -> File {
        let path = self.pool_dir().join(self.snapshot.digest().to_string());
        File::options().write(true).open(path).unwrap()
    }

    pub fn restore(&self, pool: &Pool) -> Vmm {
        let userfault = Userfault::new().unwrap();
        let pool = pool.read_only().unwrap();
        let memory = Mapping::restore(self.snapshot.layout(), pool, &userfault).unwrap();
        Vmm { memory, userfault }
    }

    /// Overwrites the store's copy of the chunk that holds `bytes`.
    pub fn damage(&self, bytes: &[u8]) {
        let name = Digest::of(bytes).to_string();
        let path = self.store.root().join("chunks").join(&name[..2]).join(&name);
        assert!(path.exists());
        fs::write(path, "rot").unwrap();
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        Pager::unmount(&self.pool_dir()).unwrap();
    }
}

pub fn file_of(ram: &[u8]) -> File {
    let file = tempfile::tempfile().unwrap();
    write_sparse(ram, &file).unwrap();
    file
}

pub struct Vmm {
    pub memory: Mapping,
    pub userfault: Userfault,
}

pub struct Served {
    pub registration: Registration,
    pub failures: mpsc::Receiver<Error>,
}

impl Vmm {
    pub fn base(&self) -> u64 {
        self.memory.as_ptr() as u64
    }

    pub fn descriptor(&self) -> OwnedFd {
        self.userfault.as_fd().try_clone_to_owned().unwrap()
    }

    pub fn served_by(&self, pager: &Pager, pool: &Arc<Pool>) -> Served {
        self.served_at(self.base(), pager, pool)
    }

    pub fn served_at(&self, base: u64, pager: &Pager, pool: &Arc<Pool>) -> Served {
        let (report, failures) = mpsc::channel();
        let on_failure = move |error| report.send(error).unwrap();
        let registration = pager.serve(pool.clone(), self.descriptor(), base, on_failure).unwrap();
        Served { registration, failures }
    }

    #[allow(unsafe_code)]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: The mapping outlives the slice, and only `write` changes it.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr(), self.memory.len()) }
    }

    #[allow(unsafe_code)]
    pub fn write(&mut self, offset: usize, byte: u8) {
        assert!(offset < self.memory.len());
        // SAFETY: The byte is in the mapping, and `&mut self` means that nobody is reading it.
        unsafe { self.memory.as_ptr().add(offset).write_volatile(byte) }
    }

    /// Has the kernel read a page, as KVM does. Where a program would get SIGBUS, this gets an error.
    pub fn read_in_kernel(&self, offset: usize) -> io::Result<Vec<u8>> {
        let (mut reader, mut writer) = io::pipe()?;
        writer.write_all(&self.bytes()[offset..][..PAGE])?;
        let mut page = vec![0; PAGE];
        reader.read_exact(&mut page).map(|()| page)
    }
}
