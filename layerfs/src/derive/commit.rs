//! A sandbox's changes as a layer.

use dsec_dockerfile::Ignore;

use super::Derivation;
use crate::build::{Cancel, ImageBuilder, LayerBuilder};
use crate::inode::{Attributes, Kind, Name};
use crate::overlay::Changes;
use crate::tree::path::split;
use crate::view::{Change, Place, Scope, View};
use crate::{OpenImage, Result};

/// What every sandbox is given at its start.
const SUPPLIED: [&[u8]; 7] =
    [b"dev", b"proc", b"sys", b"etc/hostname", b"etc/hosts", b"etc/mtab", b"etc/resolv.conf"];

const TEMPORARY: [&str; 2] = ["tmp/*", "var/tmp/*"];

/// In any directory, since any may be a home.
const HISTORIES: &str = "\
    .ash_history .bash_history .history .lesshst .mysql_history .node_repl_history .psql_history \
    .python_history .sh_history .sqlite_history .viminfo .zsh_history fish_history";

/// The changes to leave out of a commit. The default is none.
#[derive(Default)]
pub struct Exclusions {
    additions: Ignore,
    /// Removing a temporary file of the image is a change worth keeping.
    removals: Ignore,
    drops_histories: bool,
}

enum Verdict {
    Keep,
    Drop,
    /// For a directory: only if something in it is kept.
    KeepIfNeeded,
}

impl Exclusions {
    /// `patterns` are as in a `.dockerignore` for the root. Unless `keep_temporary` is set, they
    /// follow those for temporary files, and shell histories are left out too.
    pub fn new(patterns: &[String], keep_temporary: bool) -> Result<Self> {
        let patterns = patterns.iter().map(String::as_str);
        let temporary = TEMPORARY.into_iter().filter(|_| !keep_temporary);
        Ok(Self {
            removals: Ignore::from_patterns(patterns.clone())?,
            additions: Ignore::from_patterns(temporary.chain(patterns))?,
            drops_histories: !keep_temporary,
        })
    }

    /// Whether all that was written below the absolute path `directory` is left out.
    pub fn covers(&self, directory: &str) -> bool {
        let path = directory.trim_matches('/').as_bytes();
        self.additions.excludes(path) && !self.additions.may_include_below(path)
    }

    fn judge(&self, view: &View, path: &[u8], change: &Change) -> Verdict {
        let is_dropped = match change {
            _ if SUPPLIED.contains(&path) => true,
            Change::Add(place) if view.at(*place).kind == Kind::Directory => {
                return self.judge_directory(path, &view.at(*place).attributes);
            }
            Change::Add(_) | Change::Link(..) => {
                let name = split(path).next_back().unwrap_or_default();
                let is_history = || HISTORIES.split(' ').any(|history| history.as_bytes() == name);
                self.drops_histories && is_history() || self.additions.excludes(path)
            }
            Change::Remove | Change::Clear => self.removals.excludes(path),
        };
        if is_dropped { Verdict::Drop } else { Verdict::Keep }
    }

    fn judge_directory(&self, path: &[u8], attributes: &Attributes) -> Verdict {
        let Attributes { permissions, uid, gid, .. } = *attributes;
        match self.additions.excludes(path) {
            true if self.additions.may_include_below(path) => Verdict::KeepIfNeeded,
            true => Verdict::Drop,
            // As it was made to hold the files that are supplied.
            false if path == b"etc" && (permissions, uid, gid) == (0o755, 0, 0) => {
                Verdict::KeepIfNeeded
            }
            false => Verdict::Keep,
        }
    }
}

impl Derivation<'_> {
    /// Makes the image with a layer of the `changes` that a sandbox has made to the base.
    pub fn commit(self, changes: Changes, exclusions: &Exclusions) -> Result<OpenImage> {
        let mut view = View::of(self.store, self.base)?;
        view.push(changes.0);
        let mut image = ImageBuilder::on(self.store, self.base, &view, Cancel(self.cancel))?;
        image.add_layer(|layer| add_changes(layer, &view, exclusions))?;
        image.commit(self.name, self.config)
    }
}

fn add_changes(layer: &mut LayerBuilder, view: &View, exclusions: &Exclusions) -> Result<()> {
    let mut held_back: Vec<(Name, Place)> = Vec::new();
    view.walk_all(Scope::TopLayer, |path, change| {
        // The root's attributes are the sandbox's own.
        if path.is_empty() {
            return Ok(true);
        }
        held_back.retain(|(it, _)| {
            path.strip_prefix(&it[..]).is_some_and(|it| matches!(it, [] | [b'/', ..]))
        });
        match (exclusions.judge(view, path, &change), change) {
            (Verdict::Drop, _) => return Ok(false),
            (Verdict::KeepIfNeeded, Change::Add(place)) => held_back.push((path.to_vec(), place)),
            (_, change) => {
                for (parent, place) in held_back.drain(..) {
                    layer.apply(view, &parent, Change::Add(place))?;
                }
                layer.apply(view, path, change)?;
            }
        }
        Ok(true)
    })
}
