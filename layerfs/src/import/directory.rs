//! Packs a directory on the host as a layer.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Metadata};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;

use crate::build::LayerBuilder;
use crate::error::Context;
use crate::inode::{Attributes, Kind, Name, Timestamp};
use crate::{Error, Result};

/// Linux's bound on both a list of xattr names and one value.
pub const XATTR_MAX: usize = 64 << 10;

/// Follows no symlink below `source`. Mount points, and `store` if it is inside, come out empty.
pub fn pack(source: &Path, store: &Path, layer: &mut LayerBuilder) -> Result<()> {
    let source = fs::canonicalize(source).context("find", source)?;
    let store = fs::canonicalize(store).context("find", store)?;
    if source.starts_with(&store) {
        return Err(Error::Invalid("it is part of the store; give another directory".to_owned()));
    }
    let mut first_names: HashMap<(u64, u64), Name> = HashMap::new();
    let mut buffer = vec![0; XATTR_MAX];
    let mut pending = vec![source.clone()];
    while let Some(path) = pending.pop() {
        let name = path.strip_prefix(&source).unwrap_or(&path).as_os_str().as_bytes();
        let stat = fs::symlink_metadata(&path).context("read", &path)?;
        let is_foreign = path != source && (path == store || is_mount_point(&path)?);
        if stat.is_dir() && !is_foreign {
            pending.extend(children(&path)?.into_iter().rev());
        } else if !stat.is_dir() && is_foreign {
            continue;
        }

        let identity = (stat.dev(), stat.ino());
        if let Some(first) = first_names.get(&identity) {
            layer.add_hard_link(name, first)?;
            continue;
        }
        let attributes = attributes(&path, &stat, &mut buffer)?;
        if stat.is_file() {
            layer.add_file(name, attributes, stat.len(), open(&path)?)?;
        } else if let Some(kind) = special_kind(&path, &stat)? {
            layer.add(name, kind, attributes)?;
        } else {
            continue;
        }
        if stat.nlink() > 1 && !stat.is_dir() {
            first_names.insert(identity, name.to_vec());
        }
    }
    Ok(())
}

/// Sorted, so that equal trees give equal layers.
pub fn children(dir: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(dir).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = paths.context("list", dir)?;
    paths.sort_unstable();
    Ok(paths)
}

/// Device numbers would miss a bind mount.
fn is_mount_point(path: &Path) -> Result<bool> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    let stat = rustix::fs::statx(CWD, path, flags, StatxFlags::empty()).context("read", path)?;
    Ok(stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// The flags matter if the file has just been swapped for a symlink or a FIFO.
pub fn open(path: &Path) -> Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty()).map(File::from).context("open", path)
}

/// `None` for a socket, which means nothing without its server, and for a stray whiteout.
pub fn special_kind(path: &Path, stat: &Metadata) -> Result<Option<Kind>> {
    let target = match stat.is_symlink() {
        true => fs::read_link(path).context("read", path)?.into_os_string().into_vec(),
        false => Name::new(),
    };
    Ok(Kind::special(stat.mode(), stat.rdev(), target))
}

/// `buffer` has room for [`XATTR_MAX`] bytes.
pub fn attributes(path: &Path, stat: &Metadata, buffer: &mut [u8]) -> Result<Attributes> {
    Ok(Attributes {
        uid: stat.uid(),
        gid: stat.gid(),
        mtime: Timestamp::modified(stat),
        xattrs: xattrs(path, buffer).context("read the attributes of", path)?,
        ..Attributes::with_mode(stat.mode())
    })
}

fn xattrs(path: &Path, buffer: &mut [u8]) -> rustix::io::Result<BTreeMap<Name, Vec<u8>>> {
    let len = match rustix::fs::llistxattr(path, &mut *buffer) {
        Err(Errno::NOTSUP) => 0,
        len => len?,
    };
    let names = buffer[..len].to_vec();
    let read = |name: &[u8]| {
        let len = rustix::fs::lgetxattr(path, name, &mut *buffer)?;
        Ok((name.to_vec(), buffer[..len].to_vec()))
    };
    names.split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(read).collect()
}
