//! From a request to the module that answers it.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use dsec_guest::Factory;
use dsec_protocol::api::{Host, Kind, Request, Response};
use dsec_protocol::mux::{Callee, Channels, Incoming, Replier};
use dsec_protocol::{ByteSize, Error, ErrorCode, Result};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::images::Images;
use crate::relay;
use crate::sandboxes::Sandboxes;

/// A client's request to stop, which is answered last of all.
pub struct Shutdown {
    pub destroy: bool,
    pub replier: Replier<Response>,
}

/// What all connections share.
pub struct Service {
    pub factory: Arc<Factory>,
    pub sandboxes: Arc<Sandboxes>,
    pub images: Images,
    pub default_kind: Option<Kind>,
    pub memory_budget: ByteSize,
    pub shutdown: mpsc::UnboundedSender<Shutdown>,
}

impl Service {
    pub async fn serve(self: Arc<Self>, connection: UnixStream) {
        let disconnected = CancellationToken::new();
        let _on_return = disconnected.drop_guard_ref();
        let (reader, writer) = connection.into_split();
        let mut callee = Callee::new(reader, writer);
        loop {
            match callee.accept().await {
                Ok(Incoming { request: Request::Shutdown { destroy }, replier, .. }) => {
                    let _ = self.shutdown.send(Shutdown { destroy, replier });
                }
                Ok(Incoming { request, channels, mut replier }) => {
                    let (service, disconnected) = (self.clone(), disconnected.clone());
                    tokio::spawn(async move {
                        // The work goes on when the client leaves, since it has to clean up.
                        let abandoned = CancellationToken::new();
                        let mut answer =
                            pin!(service.answer(request, channels, &abandoned, disconnected));
                        let result = tokio::select! {
                            biased;
                            () = replier.abandoned() => {
                                abandoned.cancel();
                                answer.await
                            }
                            result = &mut answer => result,
                        };
                        replier.reply(result).await;
                    });
                }
                Err(error) => {
                    if error.kind() == io::ErrorKind::InvalidData {
                        tracing::warn!(error = ?error.to_string(), "dropped a client");
                    }
                    return;
                }
            }
        }
    }

    async fn answer(
        &self,
        request: Request,
        channels: Channels,
        abandoned: &CancellationToken,
        disconnected: CancellationToken,
    ) -> Result<Response> {
        let done = |()| Response::Done {};
        let sandboxes = &self.sandboxes;
        match request {
            Request::Create(spec) => {
                let kind = self.default_kind.unwrap_or(Kind::MicroVm);
                let created = sandboxes.create(spec, kind, abandoned, disconnected).await?;
                Ok(Response::Sandbox(Box::new(created)))
            }
            Request::List {} => Ok(Response::Sandboxes(sandboxes.list())),
            Request::Inspect { id } => {
                Ok(Response::Sandbox(Box::new(sandboxes.get(&id)?.inspect().await?)))
            }
            Request::Remove { id } => sandboxes.remove(&id).map(done),
            Request::Exec { id, command } => {
                relay::exec(&sandboxes.wake(&id).await?, command, channels)
                    .await
                    .map(Response::Exit)
            }
            Request::Upload { id, path, name } => {
                relay::upload(&sandboxes.wake(&id).await?, path, name, channels).await.map(done)
            }
            Request::Download { id, path } => {
                relay::download(&sandboxes.wake(&id).await?, path, channels).await.map(done)
            }
            Request::Snapshot { id } => sandboxes.snapshot(&id).await.map(Response::Snapshot),
            Request::ListSnapshots {} => Ok(Response::Snapshots(sandboxes.list_snapshots())),
            Request::RemoveSnapshot { snapshot } => sandboxes.remove_snapshot(&snapshot).map(done),
            Request::Fork { id, count, files_only } => {
                sandboxes.fork(&id, count, files_only, abandoned).await.map(Response::Sandboxes)
            }
            Request::Rollback { id, snapshot, files_only } => {
                sandboxes.roll_back(&id, &snapshot, files_only).await.map(done)
            }
            Request::Pause { id } => sandboxes.pause(&id).await.map(done),
            Request::Resume { id } => sandboxes.wake(&id).await.map(|_| Response::Done {}),
            Request::ImportImage { source, name } => {
                self.images.import(&source, &name, abandoned.cancelled()).await.map(Response::Image)
            }
            Request::ListImages {} => self.images.list().await.map(Response::Images),
            Request::RemoveImage { name } => self.images.remove(&name).await.map(done),
            Request::Host {} => Ok(Response::Host(Host {
                version: env!("CARGO_PKG_VERSION").to_owned(),
                pid: std::process::id(),
                default_kind: self.default_kind,
                unavailable: self.factory.unavailable(),
                memory_budget: self.memory_budget,
                boots: self.factory.boots(),
                page_faults: self.factory.page_faults(),
            })),
            _ => Err(Error::new(ErrorCode::Unsupported, "this daemon cannot do that; upgrade it")),
        }
    }
}
