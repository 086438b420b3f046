//! Finding paths in the tree, the way a process confined to it would.

use super::{NodeId, ROOT, Tree};
use crate::inode::{Kind, Name, Span, quoted};
use crate::{Error, Result, limits};

/// The kernel's limit on symlinks in one lookup.
pub const MAX_SYMLINKS: usize = 40;

/// Splits the name of an archive's entry. As in Docker, `..` is taken lexically and stops at the root.
pub fn clean(path: &[u8]) -> Result<Vec<&[u8]>> {
    limits::check(path.len(), limits::PATH_BYTES, "bytes in a path")?;
    if path.contains(&0) {
        return Err(Error::Invalid(format!("the name {} holds a NUL; rename it", quoted(path))));
    }
    let mut names = Vec::new();
    for name in split(path) {
        match name {
            b".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    Ok(names)
}

pub fn split(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

pub fn join(directory: &[u8], rest: &[u8]) -> Name {
    let separator: &[u8] = if directory.is_empty() || rest.is_empty() { b"" } else { b"/" };
    [directory, separator, rest].concat()
}

impl Tree {
    /// Whether `path` is a directory, or a symlink that leads to one.
    pub fn is_directory(&self, path: &[u8]) -> bool {
        self.follow(path).is_some_and(|kind| *kind == Kind::Directory)
    }

    /// Whether there is anything at `path`, if only a symlink that leads nowhere.
    pub fn has(&self, path: &[u8]) -> bool {
        self.find(path).is_ok_and(|node| node.is_some())
    }

    pub fn is_symlink(&self, path: &[u8]) -> bool {
        let node = self.find(path).ok().flatten();
        node.is_some_and(|node| matches!(self.nodes[node].kind, Kind::Symlink(_)))
    }

    fn follow(&self, path: &[u8]) -> Option<&Kind> {
        let names = self.resolve(&clean(path).ok()?).ok()?;
        Some(&self.nodes[self.descend(&names)?].kind)
    }

    /// The content of the regular file at `path`, following symlinks.
    pub fn file(&self, path: &[u8]) -> Option<Span> {
        match self.follow(path)? {
            Kind::File(span) => Some(*span),
            _ => None,
        }
    }

    /// The node at `path`, which may itself be a symlink.
    pub(super) fn find(&self, path: &[u8]) -> Result<Option<NodeId>> {
        let names = clean(path)?;
        let Some((name, parents)) = names.split_last() else { return Ok(Some(ROOT)) };
        Ok(self.descend(&self.resolve(parents)?).and_then(|dir| self.child(dir, name)))
    }

    /// Rewrites a path so that it holds no symlink. It need not exist.
    pub fn resolve(&self, names: &[&[u8]]) -> Result<Vec<Name>> {
        let mut ahead: Vec<&[u8]> = names.iter().rev().copied().collect();
        let mut behind: Vec<(&[u8], Option<NodeId>)> = Vec::new();
        let mut symlinks = 0;
        while let Some(name) = ahead.pop() {
            if name == b".." {
                behind.pop();
                continue;
            }
            let dir = behind.last().map_or(Some(ROOT), |&(_, node)| node);
            let node = dir.and_then(|dir| self.child(dir, name));
            let Some(Kind::Symlink(target)) = node.map(|node| &self.nodes[node].kind) else {
                behind.push((name, node));
                continue;
            };
            symlinks += 1;
            if symlinks > MAX_SYMLINKS {
                let name = quoted(name);
                return Err(Error::Invalid(format!("symlink {name} is part of a loop; remove it")));
            }
            if target.starts_with(b"/") {
                behind.clear();
            }
            ahead.extend(split(target).rev());
        }
        limits::check(behind.len(), limits::PATH_DEPTH, "directories in a path")?;
        Ok(behind.into_iter().map(|(name, _)| name.to_vec()).collect())
    }

    fn descend(&self, names: &[Name]) -> Option<NodeId> {
        names.iter().try_fold(ROOT, |dir, name| self.child(dir, name))
    }

    fn child(&self, dir: NodeId, name: &[u8]) -> Option<NodeId> {
        self.nodes[dir].entries.get(name).map(|entry| entry.node)
    }
}
