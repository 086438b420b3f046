//! `COPY`, `ADD` and `WORKDIR`.

use std::io;

use dsec_dockerfile::{Item, Transfer, Wildcard};

use super::owner::{self, DefaultGroup};
use super::{BuildContext, Derivation};
use crate::build::LayerBuilder;
use crate::error::unreadable;
use crate::import::tar;
use crate::inode::{Attributes, Inode, Kind, Name, quoted};
use crate::tree::Graft;
use crate::tree::path::{clean, join};
use crate::view::{Change, Node, Scope, View};
use crate::{Digest, Error, Layer, OpenImage, Result};

/// Where a `COPY` takes its files from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// The build's context.
    Context(&'a BuildContext),
    /// Layers that the caller retains.
    Layers(&'a [Layer]),
}

impl BuildContext {
    /// A hash of all that `transfer` would take, apart from the times.
    pub fn fingerprint(&self, transfer: &Transfer) -> Result<Digest> {
        let (view, mut hash) = (&self.0, blake3::Hasher::new());
        let patterns = transfer.items.iter().filter_map(|item| match item {
            Item::Path(pattern) => Some(pattern),
            Item::Text { .. } => None,
        });
        for (name, node) in
            patterns.map(|it| select(view, it)).collect::<Result<Vec<_>>>()?.concat()
        {
            view.walk(node, Scope::Everything, |path, change| {
                let mut content = blake3::Hasher::new();
                match change {
                    Change::Add(place) => {
                        let Inode { kind, attributes, .. } = view.at(place);
                        let Attributes { permissions, xattrs, .. } = attributes;
                        let other = Some(kind).filter(|kind| !matches!(kind, Kind::File(_)));
                        content.update(format!("{permissions} {xattrs:?} {other:?}").as_bytes());
                        if other.is_none() {
                            io::copy(&mut view.open(place)?, &mut content).map_err(unreadable)?;
                        }
                    }
                    Change::Link(_, target) => _ = content.update(target),
                    Change::Remove | Change::Clear => {}
                }
                hash.update(&join(&name, path)).update(&[0]).update(content.finalize().as_bytes());
                Ok(true)
            })?;
        }
        Ok(Digest::from_bytes(hash.finalize().into()))
    }
}

impl Derivation<'_> {
    /// Makes the image with the directory `path`. Those that it has to make belong to `user`.
    pub fn make_directory(self, path: &str, user: Option<&str>) -> Result<OpenImage> {
        self.add_layer(|layer, base| {
            if layer.tree().is_directory(path.as_bytes()) {
                return Ok(());
            }
            let owner = user.map(|user| owner::resolve(base, user, DefaultGroup::Primary));
            let attributes = directory_of(owner.transpose()?);
            layer.tree().make_directory(path.as_bytes(), &attributes, &attributes)
        })
    }

    /// Makes the image with the files of `transfer`.
    pub fn copy(self, transfer: &Transfer, source: Source) -> Result<OpenImage> {
        let stage;
        let view = match source {
            Source::Context(context) => &context.0,
            Source::Layers(layers) => {
                stage = View::of(self.store, layers)?;
                &stage
            }
        };
        self.add_layer(|layer, base| {
            let owner = transfer.owner.as_ref();
            let owner = owner.map(|it| owner::resolve(base, it, DefaultGroup::SameNumber));
            let permissions = transfer.mode.map(|mode| Attributes::with_mode(mode).permissions);
            layer.graft = Graft { root: None, owner: owner.transpose()?, permissions };
            let mut copier = Copier { layer, view, transfer, files: 0 };
            transfer.items.iter().try_for_each(|item| copier.copy(item))
        })
    }
}

struct Copier<'c, 'i, 'a> {
    layer: &'c mut LayerBuilder<'i, 'a>,
    view: &'c View,
    transfer: &'c Transfer,
    /// How many have been given the destination as their own name.
    files: usize,
}

impl Copier<'_, '_, '_> {
    fn copy(&mut self, item: &Item) -> Result<()> {
        match item {
            Item::Text { name, content } => {
                let name = self.aim_at_file(name.as_bytes())?;
                let (size, attributes) = (content.len() as u64, Attributes::with_mode(0o644));
                self.layer.add_file(&name, attributes, size, content.as_bytes())
            }
            Item::Path(pattern) => (select(self.view, pattern)?.into_iter())
                .try_for_each(|(name, node)| self.copy_node(&name, node)),
        }
    }

    fn copy_node(&mut self, name: &[u8], node: Node) -> Result<()> {
        let (view, place, destination) = (self.view, node.place(), &self.transfer.destination);
        let kind = &view.at(place).kind;
        if *kind == Kind::Directory {
            self.aim_at(destination.as_bytes())?;
            return view.walk(node, Scope::Everything, |path, change| {
                self.put(path, change).map(|()| true)
            });
        }
        if self.transfer.unpacks && matches!(kind, Kind::File(_)) && tar::is_tar(view.open(place)?)
        {
            self.aim_at(destination.as_bytes())?;
            let unpacked = tar::unpack_any(view.open(place)?, self.layer);
            return unpacked.map_err(|error| error.during(format_args!("unpack {}", quoted(name))));
        }
        let name = self.aim_at_file(name)?;
        self.put(&name, Change::Add(place))
    }

    fn put(&mut self, path: &[u8], change: Change) -> Result<()> {
        let is_directory =
            matches!(change, Change::Add(it) if self.view.at(it).kind == Kind::Directory);
        let (target, tree) = (self.layer.graft.place(path)?, self.layer.tree());
        if !is_directory && tree.is_directory(&target) && !tree.is_symlink(&target) {
            let target = quoted(&[b"/", &target[..]].concat());
            return Err(Error::Invalid(format!(
                "a file would replace the directory {target}; remove that first"
            )));
        }
        self.layer.apply(self.view, path, change)
    }

    /// Makes the directory for the file `name`, and returns the name that it has there.
    fn aim_at_file(&mut self, name: &[u8]) -> Result<Name> {
        let destination = self.transfer.destination.as_bytes();
        if destination.ends_with(b"/") || self.layer.tree().is_directory(destination) {
            return self.aim_at(destination).map(|()| name.to_vec());
        }
        self.files += 1;
        if self.files > 1 {
            let destination = quoted(destination);
            return Err(Error::Invalid(format!(
                "several files cannot all become {destination}; end it in / to name a directory"
            )));
        }
        // As `cp` does, it writes through a symlink.
        let mut names = self.layer.tree().resolve(&clean(destination)?)?;
        let name = names.pop().unwrap_or_default();
        self.aim_at(&names.join(&b'/')).map(|()| name)
    }

    fn aim_at(&mut self, directory: &[u8]) -> Result<()> {
        let attributes = directory_of(self.layer.graft.owner);
        self.layer.tree().make_directory(directory, &attributes, &attributes)?;
        self.layer.graft.root = Some(clean(directory)?.join(&b'/'));
        Ok(())
    }
}

fn directory_of(owner: Option<(u32, u32)>) -> Attributes {
    let (uid, gid) = owner.unwrap_or_default();
    Attributes { uid, gid, ..Attributes::with_mode(0o755) }
}

/// What `pattern` names, each with its last name. A pattern with wildcards may name nothing.
fn select(view: &View, pattern: &str) -> Result<Vec<(Name, Node)>> {
    let (mut paths, mut has_wildcard) = (vec![Name::new()], false);
    for component in clean(pattern.as_bytes())? {
        let Some(wildcard) = Wildcard::new(&String::from_utf8_lossy(component))? else {
            paths.iter_mut().for_each(|path| *path = join(path, component));
            continue;
        };
        let matches = |path: &Name| {
            let entries = view.find(path).map(|(_, it)| view.entries(&it)).unwrap_or_default();
            let names = entries.into_iter().filter(|(name, _)| wildcard.matches(name));
            names.map(|(name, _)| join(path, name)).collect::<Vec<_>>()
        };
        (paths, has_wildcard) = (paths.iter().flat_map(matches).collect(), true);
        crate::limits::check(paths.len(), crate::limits::ENTRIES, "matches of a pattern")?;
    }
    let find = |path: Name| {
        let name = path.rsplit(|byte| *byte == b'/').next()?.to_vec();
        Some((name, view.find(&path)?.1))
    };
    let found: Vec<_> = paths.into_iter().filter_map(find).collect();
    if found.is_empty() && !has_wildcard {
        return Err(Error::NotFound(format!(
            "there is no {pattern:?} to copy; check the path, and that .dockerignore lets it through"
        )));
    }
    Ok(found)
}
