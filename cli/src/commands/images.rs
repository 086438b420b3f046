//! `dsec image`.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::AsRawFd;
use std::path::Path;

use dsec_protocol::api::Image;
use dsec_protocol::{Client, Error, Result};

use super::report_each;
use crate::arguments::ImageCommand;
use crate::connect::connect;
use crate::output;

pub async fn run(command: ImageCommand) -> Result<u8> {
    let client = connect().await?;
    match command {
        ImageCommand::Import { source, name } => {
            let image = import(&client, &source, &name).await?;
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

async fn import(client: &Client, source: &Path, name: &str) -> Result<Image> {
    let source = if source == Path::new("-") { Path::new("/dev/stdin") } else { source };
    let cannot = |cure: &'static str| {
        move |error: io::Error| Error::invalid(format!("cannot import {source:?}: {error}; {cure}"))
    };
    // The daemon has another directory and other descriptors.
    if let Some(path) = fs::canonicalize(source).ok().filter(|it| it.is_file() || it.is_dir()) {
        return client.import_image(&path, name).await;
    }
    let mut stream = File::open(source)
        .and_then(
            |it| if it.is_terminal() { Err(io::Error::other("it is a terminal")) } else { Ok(it) },
        )
        .map_err(cannot("name a file or a directory, or pipe an archive to `-`"))?;
    // Only this process can read its pipe. The copy has no name, so nothing can leave it behind.
    let copy = tempfile::tempfile()
        .and_then(|mut copy| io::copy(&mut stream, &mut copy).map(|_| copy))
        .map_err(cannot("a pipe is first copied to TMPDIR, which needs room for it"))?;
    let path = format!("/proc/{}/fd/{}", std::process::id(), copy.as_raw_fd());
    client.import_image(Path::new(&path), name).await.map_err(|mut error| {
        error.message = error.message.replace(&path, &source.to_string_lossy());
        error
    })
}
