//! Images from a registry. Thousands of them may stand on the same few layers, which are fetched once.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;

use dsec_remote::{Reference, Repository};

use super::bundle::{Bundle, LayerSource};
use super::not_an_image;
use super::tar::{self, Ending};
use crate::build::{Cancel, ImageBuilder};
use crate::image::Descent;
use crate::view::View;
use crate::{Digest, Image, ImageName, OpenImage, Progress, Result, Store};

impl Store {
    /// As [`Store::import`], for the image that `repository` has as `reference`.
    pub fn pull(
        &self,
        (repository, reference): (&Repository, &Reference),
        name: &ImageName,
        cancel: &AtomicBool,
        progress: Progress,
    ) -> Result<Image> {
        let pulled =
            self.fetch_image(Bundle::Registry(repository, reference), name, cancel, progress);
        pulled.map_err(|error| error.during(format_args!("pull {reference}")))
    }

    fn fetch_image(
        &self,
        registry: Bundle,
        name: &ImageName,
        cancel: &AtomicBool,
        progress: Progress,
    ) -> Result<Image> {
        name.check_is_free()?;
        let recipe = registry.recipe(name)?.ok_or_else(|| not_an_image("it has no manifest"))?;
        let sources = chain(&recipe.layers);
        let relative = self.nearest_relative(&sources)?;
        let (known, base, descents) = match &relative {
            Some((known, image, position)) => {
                let descents = &image.descents[..=*position];
                (*known, &image.layers[..descents[*position].layers], descents)
            }
            None => Default::default(),
        };

        let missing = &recipe.layers[known..];
        let (done, total) =
            (Cell::new(0), missing.iter().map(LayerSource::size).fold(0, u64::saturating_add));
        let count = |bytes| {
            done.update(|done| done + bytes);
            progress(done.get(), total);
        };
        count(0);
        let view = View::of(self, base)?;
        let mut image = ImageBuilder::on(self, base, &view, Cancel(cancel))?;
        image.inherit(descents.to_vec());
        for (layer, source) in missing.iter().zip(&sources[known..]) {
            let stream = registry.open_layer(layer, &count)?;
            image.add_layer(|layer| tar::unpack(stream, Ending::Verified, layer))?;
            image.descend_from(*source);
        }
        let image = image.commit(name, recipe.config)?;
        for Descent { source, .. } in &image.descents {
            // Without it, a later pull fetches the layers again.
            let _ = self.set_note(source, name.as_str().as_bytes());
        }
        Ok(Image::clone(&image))
    }

    /// The image that starts with the most of `sources`: how many, the image, and which of its
    /// descents says so.
    fn nearest_relative(&self, sources: &[Digest]) -> Result<Option<(usize, OpenImage, usize)>> {
        for (index, source) in sources.iter().enumerate().rev() {
            let name =
                self.note(source).and_then(|name| String::from_utf8(name).ok()?.parse().ok());
            let Some(image) = name.and_then(|name| self.open_image(&name).ok()) else { continue };
            let Some(position) = image.descents.iter().position(|it| it.source == *source) else {
                continue;
            };
            let layers = image.layers.iter().take(image.descents[position].layers);
            let sound =
                layers.map(|layer| self.is_sound(&layer.digest)).collect::<Result<Vec<_>>>()?;
            if !sound.contains(&false) {
                return Ok(Some((index + 1, image, position)));
            }
        }
        Ok(None)
    }
}

/// A name for each layer together with those below it, on which its meaning depends.
fn chain(layers: &[LayerSource]) -> Vec<Digest> {
    let extend = |below: &mut String, layer: &LayerSource| {
        below.push_str(&layer.identity());
        Some(Digest::of(below.as_bytes()))
    };
    layers.iter().scan(String::new(), extend).collect()
}
