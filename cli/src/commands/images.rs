//! `dsec image`.

use dsec_protocol::api::Image;
use dsec_protocol::{Error, Result};

use super::report_each;
use crate::arguments::ImageCommand;
use crate::connect::connect;
use crate::output;

pub async fn run(command: ImageCommand) -> Result<u8> {
    let client = connect().await?;
    match command {
        ImageCommand::Import { source, name } => {
            // The daemon has another directory and other descriptors, so /dev/stdin is not ours.
            let resolved = std::fs::canonicalize(&source).map_err(|error| {
                Error::invalid(format!(
                    "cannot import {source:?}: {error}; name a file or a directory"
                ))
            })?;
            let image = client.import_image(&resolved, &name).await?;
            let layers = if image.layers == 1 { "layer" } else { "layers" };
            output::line(format!("{}: {} in {} {layers}", image.name, image.size, image.layers))?;
        }
        ImageCommand::Ls(format) if format.json => output::json(&client.images().await?)?,
        ImageCommand::Ls(_) => {
            let header = ["NAME", "DIGEST", "LAYERS", "SIZE", "AGE"].map(String::from);
            let row = |Image { name, digest, layers, size, created_ms }| {
                [
                    name,
                    format!("{digest:.12}"),
                    format!("{layers}"),
                    format!("{size}"),
                    output::age(created_ms),
                ]
            };
            output::table([header].into_iter().chain(client.images().await?.into_iter().map(row)))?;
        }
        ImageCommand::Rm { names } => {
            let mut results = Vec::new();
            for name in &names {
                results.push(client.remove_image(name).await);
            }
            return Ok(report_each(results));
        }
    }
    Ok(0)
}
