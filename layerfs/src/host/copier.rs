//! Copies the host's public files into a layer, with all that they need in order to run.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Seek;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::libraries;
use crate::Result;
use crate::build::LayerBuilder;
use crate::error::Context;
use crate::inode::{Attributes, Kind, Timestamp};

/// Only files under these are taken, wherever a symlink may point.
const SYSTEM_DIRS: [&str; 5] = ["/usr", "/bin", "/sbin", "/lib", "/lib64"];
const READABLE_BY_ALL: u32 = 0o004;

pub struct Copier<'c, 'i, 'a> {
    layer: &'c mut LayerBuilder<'i, 'a>,
    /// The files and symlinks that are in the layer, by their real paths.
    copied: HashSet<PathBuf>,
    /// Some distributions ship all core utilities as hard links to one large program.
    first_names: HashMap<(u64, u64), PathBuf>,
}

impl<'c, 'i, 'a> Copier<'c, 'i, 'a> {
    pub fn new(layer: &'c mut LayerBuilder<'i, 'a>) -> Self {
        Self { layer, copied: HashSet::new(), first_names: HashMap::new() }
    }

    /// Makes `path` lead to the same file as it does on the host. Returns false, having copied
    /// nothing, if that file is missing or is not a public part of the system.
    pub fn copy(&mut self, path: &Path) -> Result<bool> {
        let is_public = fs::metadata(path)
            .is_ok_and(|stat| stat.is_file() && stat.mode() & READABLE_BY_ALL != 0)
            && fs::canonicalize(path)
                .is_ok_and(|real| SYSTEM_DIRS.iter().any(|dir| real.starts_with(dir)));
        if is_public {
            let real = self.copy_symlinks(path)?;
            if self.copied.insert(real.clone()) {
                self.copy_file(&real)?;
            }
        }
        Ok(is_public)
    }

    /// Copies what `is_wanted` accepts by name, from `dir` down.
    pub fn copy_tree(&mut self, dir: &Path, is_wanted: &dyn Fn(&str) -> bool) -> Result<()> {
        let mut entries: Vec<_> = fs::read_dir(dir).into_iter().flatten().flatten().collect();
        entries.retain(|entry| is_wanted(&entry.file_name().to_string_lossy()));
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        for entry in entries {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.copy_tree(&entry.path(), is_wanted)?;
            } else {
                self.copy(&entry.path())?;
            }
        }
        Ok(())
    }

    /// Copies a shared library from where the dynamic loader will look for it.
    pub fn copy_library(&mut self, name: &str, run_path: &[PathBuf]) -> Result<()> {
        libraries::find(name, run_path).map_or(Ok(()), |path| self.copy(&path).map(drop))
    }

    /// Copies every symlink on the way to `path`, which must resolve, and returns its real path.
    fn copy_symlinks(&mut self, path: &Path) -> Result<PathBuf> {
        let mut real = PathBuf::new();
        for name in path {
            if name == ".." {
                real.pop();
                continue;
            }
            let next = real.join(name);
            let Ok(target) = fs::read_link(&next) else {
                real = next;
                continue;
            };
            if self.copied.insert(next.clone()) {
                self.layer.add(
                    bytes(&next),
                    Kind::Symlink(bytes(&target).into()),
                    Attributes::default(),
                )?;
            }
            real = self.copy_symlinks(&real.join(target))?;
        }
        Ok(real)
    }

    fn copy_file(&mut self, path: &Path) -> Result<()> {
        let mut file = File::open(path).context("open", path)?;
        let stat = file.metadata().context("read", path)?;
        let first = self.first_names.entry((stat.dev(), stat.ino())).or_insert_with(|| path.into());
        if first != path {
            return self.layer.add_hard_link(bytes(path), bytes(first));
        }
        let needs = libraries::needs(&file, path).unwrap_or_default();
        file.rewind().context("read", path)?;
        // Python trusts its bytecode only while the source keeps its mtime. Nothing stays setuid.
        let attributes = Attributes {
            mtime: Timestamp::modified(&stat),
            ..Attributes::with_mode(stat.mode() & 0o755)
        };
        self.layer.add_file(bytes(path), attributes, stat.len(), file)?;

        if let Some(loader) = &needs.loader {
            self.copy(loader)?;
        }
        needs.libraries.iter().try_for_each(|name| self.copy_library(name, &needs.run_path))
    }
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}
