//! Paths as text. Links are the builder's business.

use crate::{Result, limits};

/// Go's `path.Clean`, but without the leading `/`, and empty in place of `.`.
pub fn clean(path: &str) -> String {
    let mut kept = Vec::new();
    for component in path.split('/') {
        match component {
            "" | "." => {}
            ".." if path.starts_with('/') || kept.last().is_some_and(|last| *last != "..") => {
                kept.pop();
            }
            name => kept.push(name),
        }
    }
    kept.join("/")
}

/// `path` as seen from `directory`, absolute and cleaned.
pub fn resolve(directory: &str, path: &str) -> Result<String> {
    let start = if path.starts_with('/') { "" } else { directory };
    let resolved = format!("/{}", clean(&format!("/{start}/{path}")));
    limits::check(resolved.len(), limits::PATH_BYTES, "bytes in a path")?;
    Ok(resolved)
}
