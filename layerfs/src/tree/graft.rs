//! Putting files into a directory of the tree, merged with what is there.

use super::path::{clean, join};
use super::{OPAQUE_MARKER, Tree};
use crate::inode::{Attributes, Kind, Name, quoted};
use crate::{Error, Result};

/// The default places entries as an OCI layer does.
#[derive(Default)]
pub struct Graft {
    /// The directory that paths start from. It stays as it is if it exists, and a directory that
    /// meets a symlink to one, such as Debian's `/bin`, goes where that leads.
    pub root: Option<Name>,
    /// In place of each entry's own.
    pub owner: Option<(u32, u32)>,
    pub permissions: Option<u16>,
}

impl Graft {
    pub fn place(&self, path: &[u8]) -> Result<Name> {
        Ok(match &self.root {
            Some(root) => join(root, &clean(path)?.join(&b'/')),
            None => path.to_vec(),
        })
    }

    pub fn add(
        &self,
        tree: &mut Tree,
        path: &[u8],
        kind: Kind,
        mut attributes: Attributes,
    ) -> Result<()> {
        (attributes.uid, attributes.gid) = self.owner.unwrap_or((attributes.uid, attributes.gid));
        attributes.permissions = self.permissions.unwrap_or(attributes.permissions);
        let Some(root) = &self.root else { return tree.add(path, kind, attributes) };
        let path = self.place(path)?;
        let merges = kind == Kind::Directory && (path == *root || tree.is_symlink(&path));
        if merges && tree.is_directory(&path) { Ok(()) } else { tree.add(&path, kind, attributes) }
    }

    /// Hides what lower layers have in the directory `path`.
    pub fn clear(&self, tree: &mut Tree, path: &[u8]) -> Result<()> {
        self.add(tree, &join(path, OPAQUE_MARKER), Kind::Fifo, Attributes::default())
    }
}

impl Tree {
    /// Makes those of `path` and its parents that are missing: the parents with `of_parents`, and
    /// itself with `own`.
    pub fn make_directory(
        &mut self,
        path: &[u8],
        of_parents: &Attributes,
        own: &Attributes,
    ) -> Result<()> {
        let names = clean(path)?;
        for depth in 1..=names.len() {
            let real = self.resolve(&names[..depth])?.join(&b'/');
            if !self.has(&real) {
                let attributes = if depth == names.len() { own } else { of_parents };
                self.add(&real, Kind::Directory, attributes.clone())?;
            } else if !self.is_directory(&real) {
                let file = quoted(&[b"/", &real[..]].concat());
                return Err(Error::Invalid(format!(
                    "{file} is not a directory; choose another path"
                )));
            }
        }
        Ok(())
    }
}
