//! A file that an upper layer deletes is out of a sandbox's reach, but whoever gets the image's
//! layers can read it. This rewrites layers without such files.

use std::collections::HashSet;
use std::io::Read;

use super::Derivation;
use crate::build::{Cancel, store_layer};
use crate::erofs::Writer;
use crate::error::unreadable;
use crate::image::put_on_top;
use crate::inode::{Kind, Name};
use crate::tree::path::join;
use crate::view::{Change, Place, Scope, Sheet, View};
use crate::{Image, OpenImage, Result};

impl Derivation<'_> {
    /// Makes the image of the base alone. Each layer that holds a hidden file below one of
    /// `directories`, or in any git repository, loses all its hidden files.
    pub fn purge(self, directories: &[String]) -> Result<OpenImage> {
        let (view, cancel) = (View::of(self.store, self.base)?, Cancel(self.cancel));
        let real = |path: &String| Some(view.find(path.as_bytes())?.0);
        let directories: Vec<_> = directories.iter().filter_map(real).collect();
        let mut shown = HashSet::new();
        view.walk_all(Scope::Everything, |_, change| {
            if let Change::Add(place) = change {
                shown.insert(place);
            }
            Ok(true)
        })?;

        let (writer, mut layers) = (self.store.writer()?, Vec::new());
        for (layer, sheet) in view.sheets().iter().enumerate() {
            let is_hidden = |index: usize| {
                matches!(sheet.inodes[index].kind, Kind::File(_))
                    && !shown.contains(&Place { layer, index })
            };
            if !holds_any(sheet, &directories, is_hidden) {
                put_on_top(&mut layers, self.base[layer]);
                continue;
            }
            let mut output = Writer::create(writer.scratch_dir().join(format!("layer-{layer}")))?;
            let mut inodes = sheet.inodes.clone();
            for (index, inode) in inodes.iter_mut().enumerate() {
                inode.children.retain(|(_, child)| !is_hidden(*child));
                let Kind::File(span) = &mut inode.kind else { continue };
                let mut content = sheet.open(*span)?;
                *span = output.append(if is_hidden(index) { 0 } else { span.size }, |piece| {
                    cancel.check()?;
                    content.read_exact(piece).map_err(unreadable)
                })?;
            }
            put_on_top(&mut layers, store_layer(&writer, &output.finish(&inodes)?, cancel)?);
        }
        writer.commit_image(Image::new(self.name.clone(), layers, self.config), cancel)
    }
}

fn holds_any(sheet: &Sheet, directories: &[Name], is_hidden: impl Fn(usize) -> bool) -> bool {
    let mut pending = vec![(0, Name::new(), false)];
    while let Some((index, path, is_inside)) = pending.pop() {
        let has = |name: &[u8]| sheet.inodes[index].child(name).is_some();
        let is_inside = is_inside || directories.contains(&path) || has(b"objects") && has(b"refs");
        if is_inside && is_hidden(index) {
            return true;
        }
        let children = sheet.inodes[index].children.iter();
        pending.extend(
            children.map(|(name, it)| (*it, join(&path, name), is_inside || name == b".git")),
        );
    }
    false
}
