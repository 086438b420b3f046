//! The calls on images. Each stops if its client gives it up, and can simply be made again.

use dsec_guest::blocking;
use dsec_protocol::Result;
use dsec_protocol::api::{Kind, Request, Response};
use dsec_protocol::mux::Outlet;

use super::{Caller, Service, unsupported};
use crate::images::{Reporter, describe};
use crate::sandboxes::gone;

impl Service {
    pub(super) async fn answer_for_images(
        &self,
        request: Request,
        output: &Outlet,
        Caller { abandoned, .. }: &Caller,
    ) -> Result<Response> {
        let (images, reporter) = (&self.images, Reporter(Some(output)));
        // It has sandboxes to clean up, and so stops by itself.
        if let Request::BuildImage(build) = &request {
            let kind = self.default_kind.unwrap_or(Kind::MicroVm);
            return self.builds.build(build, kind, reporter, abandoned).await.map(Response::Image);
        }
        let exported = |manifest| Response::Exported { manifest };
        let answer = async {
            match request {
                Request::ImportImage { source, name } => {
                    images.import(&source, &name).await.map(Response::Image)
                }
                Request::PullImage(pull) => {
                    Ok(Response::Image(describe(&images.pull(&pull, reporter).await?)))
                }
                Request::PushImage(push) => images.push(&push, reporter).await.map(exported),
                Request::ExportImage { name, destination } => {
                    images.export(&name, &destination, reporter).await.map(exported)
                }
                Request::ListImages {} => images.list().await.map(Response::Images),
                Request::CollectGarbage {} => {
                    // This drops the copies of snapshots that other hosts have removed.
                    let sandboxes = self.sandboxes.clone();
                    blocking(move || sandboxes.list_all_snapshots()).await?;
                    self.sandboxes.sweep().await;
                    images.collect_garbage().await.map(|freed| Response::Collected { freed })
                }
                _ => Err(unsupported()),
            }
        };
        abandoned.run_until_cancelled(answer).await.ok_or_else(gone)?
    }
}
