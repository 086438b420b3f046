//! Makes one layer that shows over any image what an upper directory over its base does.
//!
//! Nothing here recurses, since a workload chooses how deep its directories go.

use std::collections::{HashMap, HashSet, VecDeque};
use std::mem;

use super::scan::Source;
use crate::erofs;
use crate::inode::{Attributes, Inode, Kind, Name};

pub const OPAQUE: &[u8] = b"trusted.overlay.opaque";
pub const REDIRECT: &[u8] = b"trusted.overlay.redirect";
/// Without this, overlayfs lists the whiteouts of a directory that no other layer has.
const MAY_HOLD_WHITEOUTS: &[u8] = b"trusted.overlay.origin";

const ROOT: usize = 0;

#[derive(Default)]
pub struct Tree {
    pub inodes: Vec<Inode>,
    /// For each regular file that is from the upper directory.
    pub sources: HashMap<usize, Source>,
}

/// Leaves of an upper file's attributes those that are the workload's, or that say what shows through.
pub fn drop_bookkeeping(attributes: &mut Attributes) {
    attributes.xattrs.retain(|name, value| {
        let is_bookkeeping = name.starts_with(b"trusted.") || name == b"security.selinux";
        [OPAQUE, REDIRECT].contains(&&name[..])
            || !is_bookkeeping && erofs::is_storable_xattr(name, value)
    });
}

/// Which directory of the layers below shows through a directory.
#[derive(Clone, PartialEq)]
pub enum Below {
    SameName,
    Nothing,
    /// That of this name, below the parent.
    Sibling(Name),
    /// That of this absolute path.
    Path(Name),
}

impl Below {
    pub fn of(directory: &Inode) -> Self {
        let xattrs = &directory.attributes.xattrs;
        match xattrs.get(REDIRECT) {
            _ if xattrs.get(OPAQUE).is_some_and(|value| value == b"y") => Self::Nothing,
            Some(path) if path.starts_with(b"/") => Self::Path(path.clone()),
            Some(name) => Self::Sibling(name.clone()),
            None => Self::SameName,
        }
    }

    fn mark(self, directory: &mut Inode) {
        let xattrs = &mut directory.attributes.xattrs;
        xattrs.retain(|name, _| name != OPAQUE && name != REDIRECT);
        xattrs.extend(match self {
            Self::SameName => None,
            Self::Nothing => Some((OPAQUE.into(), b"y".into())),
            Self::Sibling(target) | Self::Path(target) => Some((REDIRECT.into(), target)),
        });
    }
}

/// The result is in breadth-first order, with sorted names.
pub fn flatten(mut upper: Tree, mut base: Vec<Inode>) -> Tree {
    let first_of_base = upper.inodes.len();
    let mut pending = vec![(ROOT, (!base.is_empty()).then_some(ROOT))];
    while let Some((directory, in_base)) = pending.pop() {
        let mut children = mem::take(&mut upper.inodes[directory].children);
        for (name, child) in &children {
            let inode = &mut upper.inodes[*child];
            if inode.kind == Kind::Directory {
                let (in_base, in_image) = look_through(&base, in_base, name, Below::of(inode));
                in_image.mark(inode);
                pending.push((*child, in_base));
            }
        }
        let covered: HashSet<_> = children.iter().map(|(name, _)| name.clone()).collect();
        let inherited = in_base.iter().flat_map(|directory| &base[*directory].children);
        let inherited = inherited.filter(|(name, _)| !covered.contains(name));
        children.extend(inherited.map(|(name, child)| (name.clone(), first_of_base + child)));
        upper.inodes[directory].children = children;
    }
    let of_base = base.iter_mut().flat_map(|inode| &mut inode.children);
    of_base.for_each(|(_, child)| *child += first_of_base);
    upper.inodes.append(&mut base);
    reachable(upper)
}

/// Follows `below`, from a directory `name` whose parent shows the base's `parent`. Returns the
/// base's directory that it finds, and where to go on in the image.
fn look_through(
    base: &[Inode],
    parent: Option<usize>,
    name: &[u8],
    below: Below,
) -> (Option<usize>, Below) {
    let step = |parent: Option<usize>, name: &[u8]| {
        let found = parent.and_then(|parent| base[parent].child(name));
        match found.map(|index| &base[index]) {
            None => (None, Below::SameName),
            Some(inode) if inode.kind == Kind::Directory => (found, Below::of(inode)),
            Some(_) => (None, Below::Nothing),
        }
    };
    match below {
        Below::Nothing => (None, Below::Nothing),
        Below::SameName => step(parent, name),
        Below::Sibling(old_name) => match step(parent, &old_name) {
            (found, Below::SameName) => (found, Below::Sibling(old_name)),
            elsewhere => elsewhere,
        },
        Below::Path(path) => {
            let (mut found, mut in_image) = ((!base.is_empty()).then_some(ROOT), Some(Vec::new()));
            for name in path.split(|byte| *byte == b'/').skip(1) {
                let joined = |path: Option<Name>, name| Some([&path?[..], b"/", name].concat());
                let below;
                (found, below) = step(found, name);
                in_image = match &below {
                    Below::SameName => joined(in_image, name),
                    Below::Nothing => None,
                    Below::Sibling(name) => joined(in_image, name),
                    Below::Path(path) => Some(path.clone()),
                };
            }
            (found, in_image.map_or(Below::Nothing, Below::Path))
        }
    }
}

/// Leaves out what has no name any more, and the whiteouts that are sure to hide nothing.
fn reachable(Tree { inodes, mut sources }: Tree) -> Tree {
    let is_whiteout: Vec<_> = inodes.iter().map(|inode| inode.kind == Kind::WHITEOUT).collect();
    let mut tree = Tree::default();
    let (mut unvisited, mut numbers): (Vec<_>, _) =
        (inodes.into_iter().map(Some).collect(), HashMap::from([(ROOT, ROOT)]));
    let mut queue = VecDeque::from([(ROOT, true)]);
    while let Some((old, parent_shows_image)) = queue.pop_front() {
        let Some(mut inode) = unvisited[old].take() else { continue };
        let shows_image = match Below::of(&inode) {
            Below::SameName | Below::Sibling(_) => parent_shows_image,
            Below::Nothing => false,
            Below::Path(_) => true,
        };
        inode.children.retain(|(_, child)| shows_image || !is_whiteout[*child]);
        if inode.children.iter().any(|(_, child)| is_whiteout[*child]) {
            inode.attributes.xattrs.insert(MAY_HOLD_WHITEOUTS.into(), Vec::new());
        }
        inode.children.sort_unstable();
        for (_, child) in &mut inode.children {
            let next = numbers.len();
            *child = *numbers.entry(*child).or_insert_with(|| {
                queue.push_back((*child, shows_image));
                next
            });
        }
        tree.sources.extend(sources.remove(&old).map(|source| (tree.inodes.len(), source)));
        tree.inodes.push(inode);
    }
    tree
}
