//! A stand-in for a VMM with a running guest, beside a model of what it should hold.

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use dsec_snapshot::{Changes, Pager, Snapshot};
use rustix::fs::{FallocateFlags, fallocate};

use crate::fixture::{Host, PAGE, Served, Vmm, capture};

pub struct Machine {
    pub vmm: Vmm,
    pub served: Served,
    /// RAM and then disk.
    pub model: Vec<u8>,
    parent: Snapshot,
    disk: File,
    written: BTreeSet<usize>,
}

impl Machine {
    pub fn restore(host: &Host, pager: &Pager, snapshot: &Snapshot, model: &[u8]) -> Self {
        let backing = pager.attach(snapshot).unwrap();
        let vmm = host.restore(&backing);
        let served = vmm.served_by(pager, &backing);
        let disk = tempfile::tempfile().unwrap();
        disk.set_len(snapshot.layout().disk_size()).unwrap();
        let (model, parent) = (model.to_vec(), snapshot.clone());
        Self { vmm, served, model, parent, disk, written: BTreeSet::new() }
    }

    /// Whether it maps what the model holds. That is not so once it has written to its disk.
    pub fn is_intact(&self) -> bool {
        self.vmm.bytes() == self.model
    }

    /// Fills `pages` of the image with noise.
    pub fn scribble(&mut self, pages: Range<usize>, random: &mut fastrand::Rng) {
        for page in pages {
            random.fill(&mut self.model[page * PAGE..][..PAGE]);
            self.store(page);
        }
    }

    pub fn clear(&mut self, pages: Range<usize>) {
        for page in pages {
            self.model[page * PAGE..][..PAGE].fill(0);
            self.store(page);
        }
    }

    pub fn snapshot(&mut self) -> Snapshot {
        let first_block = self.memory_size() / PAGE;
        let blocks = self.written.split_off(&first_block);
        let run = |page: usize| page as u64..page as u64 + 1;
        let memory = std::mem::take(&mut self.written).into_iter().map(run);
        let changes = Changes::new(memory, [], blocks.iter().map(|it| run(it - first_block)));
        let capture = capture(&self.parent, self.vmm.base(), &self.disk, &changes).unwrap();
        self.parent = capture.finish(b"state", &[]).unwrap();
        self.parent.clone()
    }

    fn memory_size(&self) -> usize {
        self.parent.layout().memory_size().try_into().unwrap()
    }

    fn store(&mut self, page: usize) {
        self.written.insert(page);
        let bytes = &self.model[page * PAGE..][..PAGE];
        match (page * PAGE).checked_sub(self.memory_size()) {
            None => self.vmm.write(page * PAGE, bytes),
            // Zeros reach a disk both ways.
            Some(offset) if page.is_multiple_of(2) && bytes == [0; PAGE] => {
                let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                fallocate(&self.disk, mode, offset as u64, PAGE as u64).unwrap();
            }
            Some(offset) => self.disk.write_all_at(bytes, offset as u64).unwrap(),
        }
    }
}
