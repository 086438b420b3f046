//! A tree that starts out as layers that exist.

use std::collections::HashMap;

use super::{Entry, ROOT, Tree};
use crate::inode::Kind;
use crate::view::View;

impl Tree {
    /// What the lowest `layers` of `view` show. The next layer goes on top of those.
    pub fn of(view: &View, layers: usize) -> Self {
        let mut tree = Self::new();
        let mut files = HashMap::new();
        let mut pending: Vec<_> =
            view.root_of(layers).map(|root| (ROOT, root)).into_iter().collect();
        while let Some((id, directory)) = pending.pop() {
            tree.nodes[id].attributes = view.inode(&directory).attributes.clone();
            tree.nodes[id]
                .attributes
                .xattrs
                .retain(|name, _| !name.starts_with(b"trusted.overlay."));
            for (name, child) in view.entries(&directory) {
                let inode = view.inode(&child);
                tree.layer = child.place().layer;
                let node = *files
                    .entry(child.place())
                    .or_insert_with(|| tree.create(inode.kind.clone(), inode.attributes.clone()));
                let entry = Entry { node, in_lower: true, in_current: false };
                tree.nodes[id].entries.insert(name.to_vec(), entry);
                if inode.kind == Kind::Directory {
                    pending.push((node, child));
                }
            }
        }
        tree.layer = layers;
        tree
    }
}
