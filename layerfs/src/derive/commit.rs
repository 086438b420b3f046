//! A sandbox's changes as a layer.

use dsec_dockerfile::Ignore;

use super::Derivation;
use crate::build::{Cancel, ImageBuilder};
use crate::inode::Kind;
use crate::overlay::Changes;
use crate::view::{Change, Scope, View};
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
    /// Removing a history or a temporary file of the image is a change worth keeping.
    removals: Ignore,
}

impl Exclusions {
    /// `patterns` are as in a `.dockerignore` for the root. Unless `keep_temporary` is set, they
    /// follow those for shell histories and temporary files.
    pub fn new(patterns: &[String], keep_temporary: bool) -> Result<Self> {
        let histories = HISTORIES.split(' ').map(|name| format!("**/{name}"));
        let defaults: Vec<_> = TEMPORARY.map(String::from).into_iter().chain(histories).collect();
        let defaults = defaults.iter().filter(|_| !keep_temporary);
        Ok(Self {
            removals: Ignore::from_patterns(patterns.iter().map(String::as_str))?,
            additions: Ignore::from_patterns(defaults.chain(patterns).map(String::as_str))?,
        })
    }

    fn covers(&self, view: &View, path: &[u8], change: &Change) -> bool {
        match change {
            _ if SUPPLIED.contains(&path) => true,
            Change::Add(place) if view.at(*place).kind == Kind::Directory => {
                self.additions.excludes(path) && !self.additions.may_include_below(path)
            }
            Change::Add(_) | Change::Link(..) => self.additions.excludes(path),
            Change::Remove | Change::Clear => self.removals.excludes(path),
        }
    }
}

impl Derivation<'_> {
    /// Makes the image with a layer of the `changes` that a sandbox has made to the base.
    pub fn commit(self, changes: Changes, exclusions: &Exclusions) -> Result<OpenImage> {
        let mut view = View::of(self.store, self.base)?;
        view.push(changes.0);
        let mut image = ImageBuilder::on(self.store, self.base, &view, Cancel(self.cancel))?;
        image.add_layer(|layer| {
            view.walk_all(Scope::TopLayer, |path, change| {
                // The root's attributes are the sandbox's own.
                if path.is_empty() {
                    return Ok(true);
                }
                Ok(!exclusions.covers(&view, path, &change)
                    && layer.apply(&view, path, change).map(|()| true)?)
            })
        })?;
        image.commit(self.name, self.config)
    }
}
