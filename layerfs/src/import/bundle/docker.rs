//! The archives of `docker save`.

use std::io::Read;

use serde::Deserialize;

use super::{Bundle, Candidate, Checksum, Member};
use crate::error::unreadable;
use crate::{Result, limits};

const MANIFEST: &str = "manifest.json";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listing {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

/// A project may have a `manifest.json` of its own. The test is loose, so that Docker's is still
/// known, and reported, when it is damaged.
pub(super) fn is_present(bundle: Bundle) -> Result<bool> {
    let Some(manifest) = bundle.find(MANIFEST)? else { return Ok(false) };
    let mut start = Vec::new();
    manifest.take(64 << 10).read_to_end(&mut start).map_err(unreadable)?;
    let start = String::from_utf8_lossy(&start);
    Ok(start.trim_start().starts_with('[') && start.contains("\"Config\""))
}

pub(super) fn candidates(bundle: Bundle) -> Result<Vec<Candidate>> {
    let listings: Vec<Listing> = bundle.read_json(&Member::unchecked(MANIFEST))?;
    limits::check(listings.len(), limits::MANIFESTS, "images in an archive")?;
    let candidate = |listing: Listing| Candidate {
        tags: listing.repo_tags.unwrap_or_default(),
        config: member(listing.config),
        layers: listing.layers.unwrap_or_default().into_iter().map(member).collect(),
    };
    Ok(listings.into_iter().map(candidate).collect())
}

/// Since Docker 25 every file is named by its digest. Before that, only the configuration was.
fn member(path: String) -> Member {
    let checksum = match path.strip_prefix("blobs/").and_then(|rest| rest.split_once('/')) {
        Some((algorithm, hex)) => Checksum::new(algorithm, hex),
        None => path.strip_suffix(".json").and_then(|hex| Checksum::new("sha256", hex)),
    };
    Member { path, checksum, size: 0 }
}
