//! Images in other tools' formats: a set of files, some of which describe the rest.

mod checksum;
mod config;
mod docker;
mod oci;

use std::fs::File;
use std::io::Read;
use std::path::{Component, Path};

use dsec_remote::{Reference, Repository};
use serde::de::DeserializeOwned;

use self::checksum::Checksum;
use super::compression;
use crate::build::ImageBuilder;
use crate::error::{Context, damaged, unreadable};
use crate::{Error, ImageConfig, ImageName, Result, limits};

/// Where the files are.
#[derive(Clone, Copy)]
pub enum Bundle<'a> {
    Directory(&'a Path),
    Archive(&'a ImageBuilder<'a>),
    /// Its index is the manifest that the reference names.
    Registry(&'a Repository, &'a Reference),
}

/// One file of a bundle.
#[derive(Clone, PartialEq, Eq)]
struct Member {
    path: String,
    checksum: Option<Checksum>,
    /// As its descriptor says, or 0.
    size: u64,
}

/// An image that a bundle lists.
struct Candidate {
    tags: Vec<String>,
    config: Member,
    layers: Vec<Member>,
}

/// What to build.
pub struct Recipe {
    pub layers: Vec<LayerSource>,
    pub config: ImageConfig,
}

/// A layer's tar, with a checksum of either its stored or its uncompressed bytes.
pub struct LayerSource {
    member: Member,
    uncompressed: Option<Checksum>,
}

impl LayerSource {
    /// Its stored length, or 0 if that is not known.
    pub fn size(&self) -> u64 {
        self.member.size
    }

    /// The checksum that it is verified against.
    pub fn identity(&self) -> String {
        self.member.checksum.iter().chain(&self.uncompressed).map(Checksum::to_string).collect()
    }
}

impl<'a> Bundle<'a> {
    /// Finds the image to import as `name`. `None` means that these are just files.
    pub fn recipe(self, name: &ImageName) -> Result<Option<Recipe>> {
        // Newer `docker save` archives are both. Their OCI index may list blobs that were left out.
        let (candidates, mut platforms) = if let Self::Registry(_, reference) = self {
            let checksum = reference.digest().map(|digest| Checksum::try_from(digest.to_owned()));
            let checksum = checksum.transpose().map_err(Error::Invalid)?;
            oci::candidates(self, Member { checksum, ..Member::unchecked(reference.version()) })?
        } else if docker::is_present(self)? {
            (docker::candidates(self)?, Vec::new())
        } else if oci::is_present(self)? {
            oci::candidates(self, Member::unchecked("index.json"))?
        } else {
            return Ok(None);
        };
        let mut runnable = Vec::new();
        for candidate in candidates {
            let document: config::Document = self.read_json(&candidate.config)?;
            if document.platform.is_ours() {
                runnable.push((candidate, document));
            } else {
                platforms.push(document.platform.to_string());
            }
        }
        if runnable.is_empty() {
            return Err(nothing_runnable(platforms));
        }
        let (candidate, document) = choose(runnable, name)?;
        document.into_recipe(candidate.layers).map(Some)
    }

    /// The layer as a plain tar. Reading to its end fails if the checksum does not match. `count` is
    /// told of the stored bytes that are read.
    pub fn open_layer(
        self,
        layer: &LayerSource,
        count: &'a dyn Fn(u64),
    ) -> Result<Box<dyn Read + 'a>> {
        let stream = compression::decode(Counted(self.open(&layer.member)?, count))?;
        Ok(checksum::verify(stream, layer.uncompressed.as_ref(), &layer.member.path))
    }

    fn read_json<T: DeserializeOwned>(self, member: &Member) -> Result<T> {
        parse(self.open(member)?, member)
    }

    /// A registry keeps these apart from its other files.
    fn read_manifest<T: DeserializeOwned>(self, member: &Member) -> Result<T> {
        let Self::Registry(repository, _) = self else { return self.read_json(member) };
        let text = repository.manifest(&member.name_in_registry()).map_err(Error::of_registry)?;
        parse(checksum::verify(Box::new(&text[..]), member.checksum.as_ref(), &member.path), member)
    }

    fn open(self, member @ Member { path, checksum, size }: &Member) -> Result<Box<dyn Read + 'a>> {
        let file = match self {
            Self::Registry(repository, _) => {
                let blob =
                    repository.blob(&member.name_in_registry()).map_err(Error::of_registry)?;
                // Else a registry could send without end.
                Box::new(blob.take(*size))
            }
            _ => self.find(path)?.ok_or_else(|| damaged(format!("{path:?} is missing")))?,
        };
        Ok(checksum::verify(file, checksum.as_ref(), path))
    }

    fn has(self, path: &str) -> Result<bool> {
        Ok(self.find(path)?.is_some())
    }

    fn find(self, path: &str) -> Result<Option<Box<dyn Read + 'a>>> {
        match self {
            Self::Registry(..) => Ok(None),
            Self::Archive(files) => Ok(files.open(path).map(|file| Box::new(file) as _)),
            Self::Directory(dir) => {
                let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
                let full = dir.join(path);
                if !Path::new(path).components().all(descends) || !full.is_file() {
                    return Ok(None);
                }
                Ok(Some(Box::new(File::open(&full).context("open", &full)?)))
            }
        }
    }
}

impl Member {
    fn unchecked(path: &str) -> Self {
        Self { path: path.to_owned(), checksum: None, size: 0 }
    }

    fn name_in_registry(&self) -> String {
        self.checksum.as_ref().map_or_else(|| self.path.clone(), Checksum::to_string)
    }
}

struct Counted<'a, R>(R, &'a dyn Fn(u64));

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer).inspect(|len| self.1(*len as u64))
    }
}

fn parse<T: DeserializeOwned>(file: impl Read, member: &Member) -> Result<T> {
    let mut text = Vec::new();
    file.take(limits::MANIFEST_BYTES + 1).read_to_end(&mut text).map_err(unreadable)?;
    limits::check(text.len(), limits::MANIFEST_BYTES, "bytes in a manifest")?;
    serde_json::from_slice(&text).map_err(|error| damaged(format!("{}: {error}", member.path)))
}

/// Takes the image that is tagged as `name`, or else the only one.
fn choose<T>(mut images: Vec<(Candidate, T)>, name: &ImageName) -> Result<(Candidate, T)> {
    let mut tags: Vec<_> = images.iter().flat_map(|(image, _)| image.tags.clone()).collect();
    tags.dedup();
    let reference =
        if name.key().contains(':') { name.to_string() } else { format!("{}:latest", name.key()) };
    let matchers: [&dyn Fn(&str) -> bool; 3] = [
        &|tag| tag == name.key() || tag == reference,
        // Tools put a registry in front of short names.
        &|tag| tag.ends_with(&format!("/{reference}")),
        // An OCI layout often keeps only what follows the colon.
        &|tag| reference.ends_with(&format!(":{tag}")),
    ];
    for matches in matchers {
        let is_tagged = |(image, _): &(Candidate, T)| image.tags.iter().any(|tag| matches(tag));
        if images.iter().any(is_tagged) {
            images.retain(is_tagged);
            break;
        }
    }
    images.dedup_by(|(a, _), (b, _)| a.config == b.config);
    match <[_; 1]>::try_from(images) {
        Ok([only]) => Ok(only),
        Err(several) => Err(Error::Invalid(format!(
            "it holds {} images, tagged {tags:?}; import it under one of those names, \
             or export one image alone",
            several.len()
        ))),
    }
}

fn nothing_runnable(mut platforms: Vec<String>) -> Error {
    platforms.sort();
    platforms.dedup();
    Error::Invalid(if platforms.is_empty() {
        "it lists no image; export one into it".to_owned()
    } else {
        format!(
            "it is built for {}, and sandboxes run linux/amd64; \
             pull or build it with `--platform linux/amd64`",
            platforms.join(", ")
        )
    })
}
