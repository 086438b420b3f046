//! The directory of pools.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use dsec_layerfs::Digest;

use super::pool::{self, Pool};
use crate::error::Context;
use crate::{Result, Snapshot, lock, ranges};

pub struct Pools {
    directory: PathBuf,
    open: Mutex<HashMap<Digest, Weak<Pool>>>,
    /// The pools that an earlier pager left, each with the parts that have been checked since.
    inherited: Mutex<HashMap<Digest, Vec<Range<u64>>>>,
    /// The snapshots that have been prefetched since their own pool was last empty.
    warm: Mutex<HashSet<Digest>>,
}

impl Pools {
    pub fn open(directory: &Path) -> Result<Self> {
        let inherited = list(directory)?.into_iter().map(|name| (name, Vec::new())).collect();
        Ok(Self {
            directory: directory.to_owned(),
            open: Mutex::default(),
            inherited: Mutex::new(inherited),
            warm: Mutex::default(),
        })
    }

    /// The pools that the layout of `snapshot` counts.
    pub fn of(&self, snapshot: &Snapshot) -> Result<Vec<Arc<Pool>>> {
        let (names, size) = (snapshot.pools(), snapshot.layout().size());
        let pools = names.iter().map(|name| self.get(name, size)).collect::<Result<Vec<_>>>()?;
        let (mut inherited, mut data) = (lock(&self.inherited), None);
        for segment in snapshot.layout().segments() {
            let Some(checked) = inherited.get_mut(&names[segment.pool]) else { continue };
            let unchecked: Vec<_> = ranges::subtract(segment.range.clone(), checked).collect();
            for part in unchecked {
                let data = data.get_or_insert_with(|| snapshot.map().data());
                let data = data.iter().map(|run| ranges::overlap(run, &part));
                pools[segment.pool].discard_zeros_in(data).context("check a memory pool")?;
                *checked = ranges::union([&checked[..], &[part]].concat());
            }
        }
        Ok(pools)
    }

    /// Notes that `snapshot` is being prefetched, and says whether that is news.
    pub fn warm_up(&self, snapshot: Digest) -> bool {
        lock(&self.warm).insert(snapshot)
    }

    pub fn resident_bytes(&self) -> u64 {
        let usage = rustix::fs::statvfs(&self.directory);
        usage.map_or(0, |usage| (usage.f_blocks - usage.f_bfree) * usage.f_frsize)
    }

    pub fn trim(&self) -> Result<u64> {
        const ACTION: &str = "release unused memory pools";
        let mut open = lock(&self.open);
        open.retain(|_, pool| pool.strong_count() > 0);
        let mut freed = 0;
        for name in list(&self.directory)? {
            let path = self.path(&name);
            let Some(bytes) = pool::empty_if_unmapped(&path).context(ACTION)? else { continue };
            freed += bytes;
            lock(&self.inherited).remove(&name);
            lock(&self.warm).remove(&name);
            if !open.contains_key(&name) {
                fs::remove_file(&path).context(ACTION)?;
            }
        }
        Ok(freed)
    }

    fn get(&self, name: &Digest, size: u64) -> Result<Arc<Pool>> {
        let mut open = lock(&self.open);
        if let Some(pool) = open.get(name).and_then(Weak::upgrade) {
            return Ok(pool);
        }
        let pool = Arc::new(Pool::open(self.path(name), size).context("open a memory pool")?);
        open.insert(*name, Arc::downgrade(&pool));
        Ok(pool)
    }

    fn path(&self, name: &Digest) -> PathBuf {
        self.directory.join(name.to_string())
    }
}

fn list(directory: &Path) -> Result<Vec<Digest>> {
    const ACTION: &str = "list the memory pools";
    let mut names = Vec::new();
    for entry in fs::read_dir(directory).context(ACTION)? {
        let name = entry.context(ACTION)?.file_name();
        names.extend(name.to_str().and_then(|name| name.parse::<Digest>().ok()));
    }
    Ok(names)
}
