//! A build's context: a directory of the host, seen as a layer so that no path can leave it.

use std::collections::HashMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use dsec_dockerfile::Ignore;

use crate::build::Cancel;
use crate::error::Context;
use crate::import::directory::{XATTR_MAX, attributes, children, special_kind};
use crate::inode::{Attributes, Inode, Kind, Span, Timestamp};
use crate::view::{Files, Sheet, View};
use crate::{Result, limits};

/// The names and attributes of the files that a build may copy. Root owns them all.
pub struct BuildContext(pub(super) View);

impl BuildContext {
    /// Lists `root`, without what `ignore` excludes. It follows no symlink below that.
    pub fn scan(root: &Path, ignore: &Ignore, cancel: &AtomicBool) -> Result<Self> {
        let root = fs::canonicalize(root).context("find", root)?;
        let (mut inodes, mut paths, mut linked) = (Vec::<Inode>::new(), Vec::new(), HashMap::new());
        let (mut buffer, mut path_bytes) = (vec![0; XATTR_MAX], 0);
        // The directories that are there only in case an exception names something in them.
        let mut tentative = Vec::new();
        let mut pending = vec![(root.clone(), None)];
        while let Some((path, parent)) = pending.pop() {
            Cancel(cancel).check()?;
            let relative = path.strip_prefix(&root).unwrap_or(&path).as_os_str().as_bytes();
            let is_excluded = parent.is_some() && ignore.excludes(relative);
            let stat = fs::symlink_metadata(&path).context("read", &path)?;
            if is_excluded && !(stat.is_dir() && ignore.may_include_below(relative)) {
                continue;
            }
            let file = Kind::File(Span { offset: paths.len() as u64, size: stat.len() });
            let kind = if stat.is_file() { Some(file) } else { special_kind(&path, &stat)? };
            let Some(kind) = kind else { continue };

            let index = match stat.is_file() && stat.nlink() > 1 {
                true => *linked.entry((stat.dev(), stat.ino())).or_insert(inodes.len()),
                false => inodes.len(),
            };
            if index == inodes.len() {
                let attributes =
                    Attributes { uid: 0, gid: 0, ..attributes(&path, &stat, &mut buffer)? };
                inodes.push(Inode { kind, attributes, children: Vec::new() });
            }
            if let Some((parent, name)) = parent.zip(path.file_name()) {
                let parent: usize = parent;
                inodes[parent].children.push((name.as_bytes().to_vec(), index));
                tentative.extend(is_excluded.then_some((parent, index)));
            }
            if stat.is_dir() {
                pending.extend(children(&path)?.into_iter().rev().map(|it| (it, Some(index))));
            }
            path_bytes += path.as_os_str().len();
            paths.push((path, Timestamp::modified(&stat)));
            limits::check(paths.len(), limits::ENTRIES, "files in a build's context")?;
            limits::check(path_bytes, limits::METADATA_BYTES, "bytes of paths in a context")?;
        }
        for (parent, directory) in tentative.into_iter().rev() {
            if inodes[directory].children.is_empty() {
                inodes[parent].children.retain(|(_, child)| *child != directory);
            }
        }
        Ok(Self(Sheet { inodes, files: Files::Loose(paths) }.into()))
    }
}
