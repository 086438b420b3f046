//! OCI image layouts.

use std::collections::{HashMap, VecDeque};

use serde::Deserialize;

use super::config::Platform;
use super::{Bundle, Candidate, Checksum, Member};
use crate::{Result, limits};

const TAG_ANNOTATIONS: [&str; 2] =
    ["org.opencontainers.image.ref.name", "io.containerd.image.name"];
const CONFIG_TYPES: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];

/// An index, which has `manifests`, or a manifest, which has the rest.
#[derive(Deserialize)]
struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    media_type: Option<String>,
    digest: Checksum,
    #[serde(default)]
    size: u64,
    platform: Option<Platform>,
    annotations: Option<HashMap<String, String>>,
}

impl Descriptor {
    fn member(&self) -> Member {
        Member {
            path: self.digest.blob_path(),
            checksum: Some(self.digest.clone()),
            size: self.size,
        }
    }

    fn tags(&self) -> impl Iterator<Item = String> {
        TAG_ANNOTATIONS.iter().filter_map(|key| self.annotations.as_ref()?.get(*key).cloned())
    }

    /// Signatures and other artifacts have manifests too.
    fn is_image_config(&self) -> bool {
        self.media_type.as_deref().is_none_or(|media_type| CONFIG_TYPES.contains(&media_type))
    }
}

pub(super) fn is_present(bundle: Bundle) -> Result<bool> {
    bundle.has("oci-layout")
}

/// The images that may be for our platform, and the platforms of those that are not.
pub(super) fn candidates(bundle: Bundle, index: Member) -> Result<(Vec<Candidate>, Vec<String>)> {
    let (mut candidates, mut other_platforms) = (Vec::new(), Vec::new());
    let mut pending = VecDeque::from([(index, Vec::new())]);
    let mut seen = 0;
    while let Some((member, tags)) = pending.pop_front() {
        let document: Document = bundle.read_manifest(&member)?;
        let children = document.manifests.unwrap_or_default();
        let has_baseline =
            children.iter().flat_map(|child| &child.platform).any(Platform::is_baseline);
        for child in &children {
            match &child.platform {
                Some(platform) if platform.is_unknown() => {}
                Some(platform) if !platform.is_ours() => other_platforms.push(platform.to_string()),
                Some(platform) if has_baseline && !platform.is_baseline() => {}
                _ => {
                    seen += 1;
                    limits::check(seen, limits::MANIFESTS, "manifests in a layout")?;
                    // Only the outermost index names images.
                    let tags = if tags.is_empty() { child.tags().collect() } else { tags.clone() };
                    pending.push_back((child.member(), tags));
                }
            }
        }
        if let Some(config) = document.config.filter(Descriptor::is_image_config) {
            let layers = document.layers.iter().flatten().map(Descriptor::member).collect();
            candidates.push(Candidate { tags, config: config.member(), layers });
        }
    }
    Ok((candidates, other_platforms))
}
