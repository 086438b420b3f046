//! What the guest has changed, gathered from KVM and the devices whenever the embedder asks.

mod page_set;

use dsec_snapshot::Changes;

use crate::layout::PAGE;
use crate::memory::usize_from;
pub use page_set::PageSet;

#[derive(Default)]
pub struct Journal {
    /// Since the last report.
    pub recent: Pages,
    /// In all earlier reports.
    reported: Pages,
}

#[derive(Default)]
pub struct Pages {
    pub memory: PageSet,
    pub freed: PageSet,
    pub disk: PageSet,
}

impl Journal {
    /// Stands in for KVM's log in a machine that began as zeros: a page can differ from an earlier
    /// report only if it is not zeros now, or was not then.
    pub fn search(&mut self, ram: &[u8]) {
        static ZEROS: [u8; usize_from(PAGE)] = [0; _];
        for (number, page) in (0..).zip(ram.chunks(ZEROS.len())) {
            if page != ZEROS {
                self.recent.memory.insert(number..number + 1);
            }
        }
        self.recent.memory.merge(&self.reported.memory);
    }

    pub fn take_recent(&mut self) -> Changes {
        self.close().report()
    }

    pub fn take_all(&mut self) -> Changes {
        self.close();
        self.reported.report()
    }

    fn close(&mut self) -> Pages {
        let recent = std::mem::take(&mut self.recent);
        self.reported.memory.merge(&recent.memory);
        self.reported.freed.merge(&recent.freed);
        self.reported.disk.merge(&recent.disk);
        recent
    }
}

impl Pages {
    fn report(&self) -> Changes {
        Changes::new(self.memory.runs(), self.freed.runs(), self.disk.runs())
    }
}

#[cfg(test)]
mod tests {
    use std::iter::once;

    use super::*;

    #[test]
    fn a_report_starts_a_new_increment_and_the_whole_stays_known() {
        let mut journal = Journal::default();
        journal.recent.memory.insert(1..3);
        journal.recent.disk.insert(7..8);
        assert_eq!(journal.take_recent(), Changes::new(once(1..3), [], once(7..8)));
        journal.recent.memory.insert(3..4);
        assert_eq!(journal.take_all(), Changes::new(once(1..4), [], once(7..8)));
        assert_eq!(journal.take_recent(), Changes::default());
    }

    #[test]
    fn a_search_finds_a_page_that_has_gone_back_to_zeros() {
        let (mut journal, mut ram) = (Journal::default(), vec![0; 4 * 4096]);
        for byte in [1, 0] {
            ram[5000] = byte;
            journal.search(&ram);
            assert_eq!(journal.take_recent(), Changes::new(once(1..2), [], []));
        }
    }
}
