//! The image's file tree, as it would be after unpacking the layers so far into one directory.
//!
//! An OCI layer is a list of changes whose meaning depends on what lies below: its paths may pass
//! through lower symlinks, and its hard links may point at lower files. overlayfs knows none of
//! that. So changes are applied here, and [`diff`] then says what the layer must hold for overlayfs
//! to show the same tree. The tree lives in memory, so no path can lead out of it.

mod diff;
mod graft;
mod load;
pub mod path;

use std::collections::{BTreeMap, BTreeSet};

pub use graft::Graft;

use crate::inode::{Attributes, Kind, Name, Span, quoted};
use crate::{Error, Result, erofs, limits};

pub const WHITEOUT_PREFIX: &[u8] = b".wh.";
pub const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";

type NodeId = usize;
const ROOT: NodeId = 0;

pub struct Tree {
    nodes: Vec<Node>,
    /// The position in the stack of the layer being built.
    layer: usize,
    /// Whether that layer has a hard link to a lower one's file.
    has_copied_up: bool,
    entry_count: u64,
    metadata_bytes: usize,
}

struct Node {
    kind: Kind,
    attributes: Attributes,
    /// The layer that holds a file's content.
    layer: usize,
    entries: BTreeMap<Name, Entry>,
    /// The names whose lower versions the current layer deletes or replaces.
    hidden: BTreeSet<Name>,
}

/// A name in a directory. A lower directory that the current layer adds to has both flags.
#[derive(Clone, Copy)]
struct Entry {
    node: NodeId,
    in_lower: bool,
    in_current: bool,
}

impl Tree {
    pub fn new() -> Self {
        let mut tree = Self {
            nodes: Vec::new(),
            layer: 0,
            has_copied_up: false,
            entry_count: 0,
            metadata_bytes: 0,
        };
        tree.create(Kind::Directory, Attributes::with_mode(0o755));
        tree
    }

    pub fn is_empty(&self) -> bool {
        self.nodes[ROOT].entries.is_empty()
    }

    /// Applies one entry of the current layer, which may be a whiteout.
    pub fn add(&mut self, path: &[u8], kind: Kind, mut attributes: Attributes) -> Result<()> {
        self.admit(path, &kind, &mut attributes)?;
        let Some((dir, name)) = self.make_room(path, kind == Kind::Directory)? else {
            if kind == Kind::Directory && path::clean(path)?.is_empty() {
                self.nodes[ROOT].attributes = attributes;
            }
            return Ok(());
        };
        match self.nodes[dir].entries.get_mut(name).map(|entry| entry.node) {
            Some(node) if kind == Kind::Directory && self.nodes[node].kind == kind => {
                self.enter(dir, name)?;
                self.nodes[node].attributes = attributes;
            }
            _ if kind == Kind::WHITEOUT => self.remove(dir, name),
            _ => {
                let node = self.create(kind, attributes);
                self.insert(dir, name, node)?;
            }
        }
        Ok(())
    }

    /// Gives the file at `target` another name. A layer is a file system of its own, so the content
    /// of a lower file comes along: `copy_up` gets its layer and span, and returns the new span.
    pub fn link(
        &mut self,
        path: &[u8],
        target: &[u8],
        copy_up: impl FnOnce(usize, Span) -> Result<Span>,
    ) -> Result<()> {
        let Some((dir, name)) = self.make_room(path, false)? else { return Ok(()) };
        let id = self.find(target)?.filter(|&id| self.nodes[id].kind != Kind::Directory);
        let id = id.ok_or_else(|| {
            Error::Invalid(format!(
                "{} is a hard link to {}, which is not a file that came before it; \
                 rebuild the archive with both",
                quoted(path),
                quoted(target)
            ))
        })?;
        let node = &mut self.nodes[id];
        if node.layer != self.layer {
            if let Kind::File(span) = &mut node.kind {
                *span = copy_up(node.layer, *span)?;
            }
            node.layer = self.layer;
            self.has_copied_up = true;
        }
        self.insert(dir, name, id)
    }

    /// Drops the xattrs that must not reach a sandbox, and checks the rest against the limits.
    fn admit(&mut self, path: &[u8], kind: &Kind, attributes: &mut Attributes) -> Result<()> {
        // The first would steer overlayfs, and the second is the build machine's label.
        attributes.xattrs.retain(|name, value| {
            !name.starts_with(b"trusted.overlay.")
                && name != b"security.selinux"
                && erofs::is_storable_xattr(name, value)
        });
        let xattrs = attributes.xattrs.iter().map(|(name, value)| name.len() + value.len());
        let xattr_bytes: usize = xattrs.sum();
        limits::check(xattr_bytes, limits::XATTR_BYTES, "bytes of extended attributes on a file")?;
        if let Kind::Symlink(target) = kind {
            limits::check(target.len(), limits::PATH_BYTES, "bytes in a link's target")?;
            if target.is_empty() || target.contains(&0) {
                let path = quoted(path);
                return Err(Error::Invalid(format!(
                    "symlink {path} has no valid target; remove it"
                )));
            }
            attributes.permissions = 0o777;
            self.metadata_bytes += target.len();
        }
        self.metadata_bytes += xattr_bytes;
        self.check_totals()
    }

    fn check_totals(&self) -> Result<()> {
        let entries = self.entry_count.max(self.nodes.len() as u64);
        limits::check(entries, limits::ENTRIES, "files in an image")?;
        limits::check(self.metadata_bytes, limits::METADATA_BYTES, "bytes of names and attributes")
    }

    /// Creates the parents of `path`, and returns the directory and name for a new entry. `None`
    /// means that there is nothing to create: the path is the root, or a whiteout, now applied.
    fn make_room<'p>(
        &mut self,
        path: &'p [u8],
        is_dir: bool,
    ) -> Result<Option<(NodeId, &'p [u8])>> {
        let names = path::clean(path)?;
        let Some((&name, parents)) = names.split_last() else {
            let message = "its root is not a directory; rebuild the archive from one";
            return if is_dir { Ok(None) } else { Err(Error::Invalid(message.to_owned())) };
        };
        let parents = self.resolve(parents)?;
        // Such directories are the bookkeeping of aufs.
        if parents.iter().any(|parent| parent.starts_with(WHITEOUT_PREFIX)) {
            return Ok(None);
        }
        let (mut above, mut dir) = (ROOT, ROOT);
        for parent in &parents {
            (above, dir) = (dir, self.enter(dir, parent)?);
        }

        match (name.strip_prefix(WHITEOUT_PREFIX), parents.last()) {
            (None, _) => return Ok(Some((dir, name))),
            (Some(deleted), _) if name != OPAQUE_MARKER => self.hide_lower(dir, deleted),
            (Some(_), Some(dir_name)) => self.hide_lower(above, dir_name),
            // overlayfs ignores the opaque mark on a root, so each name gets its own whiteout.
            (Some(_), None) => {
                let names: Vec<Name> = self.nodes[ROOT].entries.keys().cloned().collect();
                names.iter().for_each(|name| self.hide_lower(ROOT, name));
            }
        }
        Ok(None)
    }

    /// Makes the directory `name` part of the current layer, creating it if it is not there.
    fn enter(&mut self, dir: NodeId, name: &[u8]) -> Result<NodeId> {
        match self.nodes[dir].entries.get(name).copied() {
            Some(Entry { node, .. }) if self.nodes[node].kind == Kind::Directory => {
                if let Some(entry) = self.nodes[dir].entries.get_mut(name) {
                    entry.in_current = true;
                }
                Ok(node)
            }
            Some(Entry { in_current: true, .. }) => Err(Error::Invalid(format!(
                "it has entries under {}, which is not a directory; rebuild the archive",
                quoted(name)
            ))),
            _ => {
                let node = self.create(Kind::Directory, Attributes::with_mode(0o755));
                self.insert(dir, name, node).map(|()| node)
            }
        }
    }

    fn create(&mut self, kind: Kind, attributes: Attributes) -> NodeId {
        let (entries, hidden) = Default::default();
        self.nodes.push(Node { kind, attributes, layer: self.layer, entries, hidden });
        self.nodes.len() - 1
    }

    fn insert(&mut self, dir: NodeId, name: &[u8], node: NodeId) -> Result<()> {
        limits::check(name.len(), limits::NAME_BYTES, "bytes in a file name")?;
        self.remove(dir, name);
        let entry = Entry { node, in_lower: false, in_current: true };
        self.nodes[dir].entries.insert(name.to_vec(), entry);
        self.entry_count += 1;
        self.metadata_bytes += name.len();
        self.check_totals()
    }

    fn remove(&mut self, dir: NodeId, name: &[u8]) {
        let dir = &mut self.nodes[dir];
        if dir.entries.remove(name).is_some_and(|entry| entry.in_lower) {
            dir.hidden.insert(name.to_vec());
        }
    }

    /// A whiteout deletes what lower layers put at a name, wherever it comes in its own layer.
    fn hide_lower(&mut self, dir: NodeId, name: &[u8]) {
        let Node { entries, hidden, .. } = &mut self.nodes[dir];
        let Some(entry) = entries.get_mut(name).filter(|entry| entry.in_lower) else { return };
        hidden.insert(name.to_vec());
        if !entry.in_current {
            entries.remove(name);
            return;
        }
        entry.in_lower = false;
        let mut merged_dirs = vec![entry.node];
        while let Some(dir) = merged_dirs.pop() {
            self.nodes[dir].hidden.clear();
            self.nodes[dir].entries.retain(|_, entry| {
                if std::mem::take(&mut entry.in_lower) && entry.in_current {
                    merged_dirs.push(entry.node);
                }
                entry.in_current
            });
        }
    }
}
