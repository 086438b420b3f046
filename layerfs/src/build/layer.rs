//! Takes the entries of one layer, with the meaning that they have in an OCI layer.

use std::io::Read;

use super::{Cancel, ImageBuilder};
use crate::erofs::Writer;
use crate::error::unreadable;
use crate::inode::{Attributes, Kind, Span, quoted};
use crate::tree::path::split;
use crate::tree::{Graft, Tree, WHITEOUT_PREFIX};
use crate::view::{Change, SpanReader, View};
use crate::{Error, Result, limits};

pub struct LayerBuilder<'i, 'a> {
    image: &'i mut ImageBuilder<'a>,
    writer: Writer,
    /// How the entries that follow are placed.
    pub graft: Graft,
}

impl<'i, 'a> LayerBuilder<'i, 'a> {
    pub(super) fn new(image: &'i mut ImageBuilder<'a>, writer: Writer) -> Self {
        Self { image, writer, graft: Graft::default() }
    }

    pub(super) fn into_writer(self) -> Writer {
        self.writer
    }

    /// The image so far.
    pub fn tree(&mut self) -> &mut Tree {
        &mut self.image.tree
    }

    /// Adds anything but a hard link, or a regular file whose content is yet to be written.
    pub fn add(&mut self, path: &[u8], kind: Kind, attributes: Attributes) -> Result<()> {
        self.cancel().check()?;
        self.graft.add(&mut self.image.tree, path, kind, attributes)
    }

    pub fn add_file(
        &mut self,
        path: &[u8],
        attributes: Attributes,
        size: u64,
        content: impl Read,
    ) -> Result<()> {
        let ImageBuilder { content_bytes, cancel, .. } = self.image;
        let span = append(&mut self.writer, (content_bytes, *cancel), size, content)?;
        self.add(path, Kind::File(span), attributes)
    }

    pub fn add_hard_link(&mut self, path: &[u8], target: &[u8]) -> Result<()> {
        let ImageBuilder { tree, base, layers, content_bytes, cancel, .. } = &mut *self.image;
        cancel.check()?;
        tree.link(&self.graft.place(path)?, &self.graft.place(target)?, |lower, span| {
            let content = match base {
                (old, Some(view)) if lower < old.len() => view.sheets()[lower].open(span)?,
                (old, _) => Box::new(SpanReader::new(&layers[lower - old.len()].output.file, span)),
            };
            append(&mut self.writer, (content_bytes, *cancel), span.size, content)
        })
    }

    /// Adds an entry from a walk of `view`.
    pub fn apply(&mut self, view: &View, path: &[u8], change: Change) -> Result<()> {
        if split(path).next_back().is_some_and(|name| name.starts_with(WHITEOUT_PREFIX)) {
            return Err(Error::Invalid(format!(
                "in a layer, the name of {} would mean a deletion; rename or exclude it",
                quoted(path)
            )));
        }
        match change {
            Change::Add(place) => {
                let attributes = view.at(place).attributes.clone();
                match &view.at(place).kind {
                    Kind::File(span) => {
                        self.add_file(path, attributes, span.size, view.open(place)?)
                    }
                    kind => self.add(path, kind.clone(), attributes),
                }
            }
            Change::Link(_, target) => self.add_hard_link(path, target),
            Change::Remove => self.add(path, Kind::WHITEOUT, Attributes::default()),
            Change::Clear => self.graft.clear(&mut self.image.tree, path),
        }
    }

    pub fn cancel(&self) -> Cancel<'a> {
        self.image.cancel
    }
}

fn append(
    writer: &mut Writer,
    (total, cancel): (&mut u64, Cancel),
    size: u64,
    mut content: impl Read,
) -> Result<Span> {
    *total = total.saturating_add(size);
    limits::check(*total, limits::CONTENT_BYTES, "bytes in an image")?;
    writer.append(size, |piece| {
        cancel.check()?;
        content.read_exact(piece).map_err(unreadable)
    })
}
