//! Wildcards in the sources of `COPY` and `ADD`.

use super::glob::{self, DoubleStar};
use super::pattern::Pattern;
use crate::Result;

/// One component of a source path, matched as by Go's `filepath.Match`.
#[derive(Clone, Debug)]
pub struct Wildcard(Pattern);

impl Wildcard {
    /// `None` if `component` is a plain name, to be looked up as it is.
    pub fn new(component: &str) -> Result<Option<Self>> {
        if !component.contains(['*', '?', '[']) {
            return Ok(None);
        }
        Ok(Some(Self(glob::compile(component, DoubleStar::IsAStar)?)))
    }

    /// Whether all of `name` matches. A leading dot is nothing special.
    pub fn matches(&self, name: &[u8]) -> bool {
        self.0.ends(name).last() == Some(&name.len())
    }
}
