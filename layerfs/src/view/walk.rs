//! A part of a view, as the entries of an OCI layer.

use std::collections::HashMap;

use super::{Node, Place, View};
use crate::inode::{Kind, Name};
use crate::overlay::Below;
use crate::tree::path::join;
use crate::{Result, limits};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// All that the view shows.
    Everything,
    /// What its top layer does to those below.
    TopLayer,
}

pub enum Change<'a> {
    Add(Place),
    /// Another name for the file at an earlier path.
    Link(Place, &'a [u8]),
    Remove,
    /// Follows a directory through which nothing shows from below.
    Clear,
}

impl View {
    /// As [`Self::walk`], from the root.
    pub fn walk_all(
        &self,
        scope: Scope,
        visit: impl FnMut(&[u8], Change) -> Result<bool>,
    ) -> Result<()> {
        self.root().map_or(Ok(()), |root| self.walk(root, scope, visit))
    }

    /// Calls `visit` for `start`, at the empty path, and then depth first for all in it. If that
    /// returns false, it has left the entry out, with all that is in it.
    pub fn walk(
        &self,
        start: Node,
        scope: Scope,
        mut visit: impl FnMut(&[u8], Change) -> Result<bool>,
    ) -> Result<()> {
        let names = self.count_names();
        let mut first_paths: HashMap<Place, Name> = HashMap::new();
        let mut pending = vec![(Name::new(), Some(start), scope)];
        while let Some((path, node, mut scope)) = pending.pop() {
            limits::check(path.len(), limits::PATH_BYTES, "bytes in a path")?;
            let Some(node) = node else {
                visit(&path, Change::Remove)?;
                continue;
            };
            let (place, inode) = (node.place(), self.inode(&node));
            if let Some(first) = first_paths.get(&place) {
                visit(&path, Change::Link(place, first))?;
                continue;
            }
            if !visit(&path, Change::Add(place))? {
                continue;
            }
            if inode.kind != Kind::Directory {
                if names[place.layer][place.index] > 1 {
                    first_paths.insert(place, path);
                }
                continue;
            }
            // A directory that was renamed brings along all that it held.
            if scope == Scope::TopLayer && !path.is_empty() && Below::of(inode) != Below::SameName {
                visit(&path, Change::Clear)?;
                scope = Scope::Everything;
            }
            let entries: Vec<_> = match scope {
                Scope::Everything => {
                    self.entries(&node).into_iter().map(|(name, it)| (name, Some(it))).collect()
                }
                Scope::TopLayer => {
                    let names = inode.children.iter().map(|(name, _)| &name[..]);
                    names.map(|name| (name, self.child(&node, name))).collect()
                }
            };
            pending
                .extend(entries.into_iter().rev().map(|(name, it)| (join(&path, name), it, scope)));
        }
        Ok(())
    }

    fn count_names(&self) -> Vec<Vec<u8>> {
        let count = |sheet: &super::Sheet| {
            let mut names = vec![0u8; sheet.inodes.len()];
            let children = sheet.inodes.iter().flat_map(|inode| &inode.children);
            children.for_each(|(_, child)| names[*child] = names[*child].saturating_add(1));
            names
        };
        self.0.iter().map(count).collect()
    }
}
