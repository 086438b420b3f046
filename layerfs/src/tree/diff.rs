//! Turns the current layer's changes into the inodes of an overlayfs layer.

use std::collections::{HashMap, VecDeque};
use std::mem;

use super::{NodeId, ROOT, Tree};
use crate::inode::{Attributes, Inode, Kind};

const OPAQUE_XATTR: &[u8] = b"trusted.overlay.opaque";

impl Tree {
    /// Ends the current layer and returns its inode table.
    ///
    /// The order is breadth first, which keeps the inodes of a directory together. Only names that
    /// exist below get a whiteout: overlayfs would list one in a directory that it does not merge.
    pub fn take_layer(&mut self) -> Vec<Inode> {
        if mem::take(&mut self.has_copied_up) {
            self.relink(ROOT);
        }
        let mut inodes = vec![self.inode(ROOT)];
        let mut indexes = HashMap::new();
        let mut dirs = VecDeque::from([(ROOT, 0)]);
        while let Some((dir, dir_index)) = dirs.pop_front() {
            let mut hidden = mem::take(&mut self.nodes[dir].hidden);
            let mut entries = mem::take(&mut self.nodes[dir].entries);
            for (name, entry) in entries.iter_mut().filter(|(_, entry)| entry.in_current) {
                (entry.in_lower, entry.in_current) = (true, false);
                let index = *indexes.entry(entry.node).or_insert_with(|| {
                    inodes.push(self.inode(entry.node));
                    inodes.len() - 1
                });
                inodes[dir_index].children.push((name.clone(), index));
                let replaces_lower = hidden.remove(name);
                if inodes[index].kind == Kind::Directory {
                    dirs.push_back((entry.node, index));
                    if replaces_lower {
                        inodes[index].attributes.xattrs.insert(OPAQUE_XATTR.into(), b"y".into());
                    }
                }
            }
            self.nodes[dir].entries = entries;
            for name in hidden {
                let index = inodes.len();
                let attributes = Attributes::default();
                inodes.push(Inode { kind: Kind::WHITEOUT, attributes, children: Vec::new() });
                inodes[dir_index].children.push((name, index));
            }
        }
        self.layer += 1;
        inodes
    }

    fn inode(&self, id: NodeId) -> Inode {
        let node = &self.nodes[id];
        Inode { kind: node.kind.clone(), attributes: node.attributes.clone(), children: Vec::new() }
    }

    /// Brings every name of a copied-up file into the current layer, so that they stay one inode.
    /// Returns whether the layer has anything in `dir`.
    fn relink(&mut self, dir: NodeId) -> bool {
        let mut entries = mem::take(&mut self.nodes[dir].entries);
        for entry in entries.values_mut() {
            entry.in_current |= match self.nodes[entry.node].kind {
                Kind::Directory => self.relink(entry.node),
                _ => self.nodes[entry.node].layer == self.layer,
            };
        }
        let is_in_layer = entries.values().any(|entry| entry.in_current);
        self.nodes[dir].entries = entries;
        is_in_layer
    }
}
