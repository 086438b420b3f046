//! Images in and out.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use dsec_layerfs::{Export, Image, ImageName, Progress};
use dsec_protocol::api::{self, Pull, Push, Report, Transfer};
use dsec_protocol::mux::Outlet;
use dsec_protocol::{Error, ErrorCode, Result};
use dsec_remote::{Access, Reference, Repository};
use serde_bytes::ByteBuf;
use tokio::sync::watch;

use super::{Images, describe, host_path, parse, parse_new};
use crate::calls::send_item;

const REPORT_EVERY: Duration = Duration::from_millis(100);

/// Where a call's news goes. The default is nowhere.
#[derive(Clone, Copy, Default)]
pub struct Reporter<'a>(pub Option<&'a Outlet>);

impl Reporter<'_> {
    /// A client that has gone is noticed elsewhere.
    pub async fn tell(self, fill: impl FnOnce(&mut Report)) {
        let (Some(output), mut report) = (self.0, Report::default()) else { return };
        fill(&mut report);
        let _ = send_item(output, &report).await;
    }
}

impl Images {
    pub async fn import(self: &Arc<Self>, source: &[u8], name: &str) -> Result<api::Image> {
        let (source, name) = (host_path(source)?, parse(name)?);
        self.run(move |images, cancel| {
            images.retire(&name, || images.store.import(&source, &name, cancel))
        })
        .await
        .map(|image| describe(&image))
    }

    pub async fn pull(self: &Arc<Self>, pull: &Pull, reporter: Reporter<'_>) -> Result<Image> {
        let text = pull.reference.strip_prefix("docker://").unwrap_or(&pull.reference);
        let name = parse(pull.name.as_deref().unwrap_or(text))?;
        if !pull.if_missing {
            return self.fetch(pull, name, reporter).await;
        }
        let unless_there = async {
            let wanted = name.clone();
            let absent = match self.run(move |images, _| images.store.image(&wanted)).await {
                Err(error) if error.code == ErrorCode::NotFound => error,
                found => return found,
            };
            if self.default_registry.is_empty() && !Reference::names_registry(text) {
                return Err(absent);
            }
            self.fetch(pull, name.clone(), reporter).await.map_err(|mut error| {
                error.message = format!("image \"{name}\" is not in the store, and {error}");
                error
            })
        };
        self.pulls.run(name.clone(), unless_there).await
    }

    async fn fetch(
        self: &Arc<Self>,
        pull: &Pull,
        name: ImageName,
        reporter: Reporter<'_>,
    ) -> Result<Image> {
        let name = parse_new(name.as_str())?;
        let (repository, reference) =
            self.locate(&pull.reference, Access::Pull, &pull.docker_config)?;
        self.run_reporting(reporter, move |images, cancel, progress| {
            images.retire(&name, || {
                images.store.pull((&repository, &reference), &name, cancel, progress)
            })
        })
        .await
    }

    /// Returns the digest of the manifest.
    pub async fn push(self: &Arc<Self>, push: &Push, reporter: Reporter<'_>) -> Result<String> {
        let (name, to) = (parse(&push.name)?, push.reference.as_ref().unwrap_or(&push.name));
        let (repository, reference) = self.locate(to, Access::Push, &push.docker_config)?;
        if reference.digest().is_some() {
            return Err(Error::invalid(format!("cannot push to the digest in {to:?}; give a tag")));
        }
        self.export_with(name, reporter, move |export| export.push(&repository, &reference)).await
    }

    /// Returns the digest of the manifest.
    pub async fn export(
        self: &Arc<Self>,
        name: &str,
        to: &[u8],
        reporter: Reporter<'_>,
    ) -> Result<String> {
        let to = host_path(to)?;
        self.export_with(parse(name)?, reporter, move |export| export.write(&to)).await
    }

    async fn export_with(
        self: &Arc<Self>,
        name: ImageName,
        reporter: Reporter<'_>,
        send: impl FnOnce(Export) -> dsec_layerfs::Result<String> + Send + 'static,
    ) -> Result<String> {
        self.run_reporting(reporter, move |Self { store, .. }, cancel, progress| {
            send(Export { store, image: &store.open_image(&name)?, cancel, progress })
        })
        .await
    }

    fn locate(
        &self,
        text: &str,
        access: Access,
        docker_config: &Option<ByteBuf>,
    ) -> Result<(Repository, Reference)> {
        let reference = Reference::parse(text, &self.default_registry).map_err(Error::invalid)?;
        let docker_config = docker_config.as_ref().map(|path| host_path(path)).transpose()?;
        Ok((self.registries.repository(&reference, access, docker_config.as_deref()), reference))
    }

    /// As [`Self::run`]. The work never waits for the client to read its progress.
    async fn run_reporting<T: Send + 'static>(
        self: &Arc<Self>,
        reporter: Reporter<'_>,
        work: impl FnOnce(&Self, &AtomicBool, Progress) -> dsec_layerfs::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, mut latest) = watch::channel(None);
        let progress = move |done, total| _ = sender.send_replace(Some(Transfer { done, total }));
        let report = async {
            while latest.changed().await.is_ok() {
                let transfer = *latest.borrow_and_update();
                reporter.tell(|report| report.transfer = transfer).await;
                tokio::time::sleep(REPORT_EVERY).await;
            }
        };
        // Both end, since a report that is dropped in the middle would tear the stream.
        tokio::join!(self.run(move |images, cancel| work(images, cancel, &progress)), report).0
    }
}
