//! A running guest of any kind.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dsec_agent::api::{Request, Response};
use dsec_protocol::api::Kind;
use dsec_protocol::mux::{Call, Caller};
use dsec_protocol::{ByteSize, Error, ErrorCode, Progress, Result, SandboxId};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use crate::backend::Body;
use crate::cell::Cell;
use crate::jail::Process;
use crate::{IntoCallError, blocking, lock};

/// How long an agent may take to enter its root: minutes, because hosts can be emulated and loaded.
pub(crate) const START_PATIENCE: Duration = Duration::from_secs(300);

/// How long a guest whose agent has gone silent gets to show how it ended.
const EXIT_PATIENCE: Duration = Duration::from_millis(500);

/// What a daemon must store in order to adopt a guest after a restart.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Handle {
    /// The guest's id.
    pub id: SandboxId,
    /// Its kind.
    pub kind: Kind,
    /// The host's id for its init or its VMM.
    pub pid: i32,
    pub(crate) origin: Option<String>,
}

/// All that a guest holds on the host. Dropping it ends the guest, and blocks.
pub(crate) struct Parts {
    pub cell: Cell,
    pub body: Box<dyn Body>,
}

/// A guest whose agent takes calls. End it with [`Guest::destroy`] or [`Guest::leave_running`].
pub struct Guest {
    handle: Handle,
    agent: Caller<Request, Response>,
    process: Arc<Process>,
    parts: Arc<Mutex<Option<Parts>>>,
    ending: OnceCell<Error>,
}

impl Guest {
    pub(crate) fn new(kind: Kind, parts: Parts, agent: UnixStream) -> Result<Self> {
        let process = parts.cell.process().or_fail()?.clone();
        let (id, origin) = (parts.cell.id.clone(), parts.body.origin());
        Ok(Self {
            handle: Handle { id, kind, pid: process.pid(), origin },
            agent: call_agent(agent)?,
            process,
            parts: Arc::new(Mutex::new(Some(parts))),
            ending: OnceCell::new(),
        })
    }

    /// Its names on the host.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Starts a call to its agent. Pass the call's error, if it gives one, to [`Self::explain`].
    pub async fn call(&self, request: &Request) -> Result<Call<Response>> {
        match self.agent.start(request).await {
            Ok(call) => Ok(call),
            Err(error) => Err(self.explain(error).await),
        }
    }

    /// The cause behind a call's `error`: the guest's end, if it has ended.
    pub async fn explain(&self, error: Error) -> Error {
        if self.agent.is_closed() { self.ended().await } else { tame(error) }
    }

    /// Waits until the guest has ended, and says why it did.
    pub async fn ended(&self) -> Error {
        let silence = self.agent.closed().await;
        let (process, parts) = (self.process.clone(), self.parts.clone());
        let diagnose = move || {
            let exit = process.await_exit(EXIT_PATIENCE);
            process.kill();
            let last_words = lock(&parts).as_mut().and_then(|parts| parts.body.last_words());
            Ok(last_words
                .or_else(|| exit.map(|exit| Error::platform(format!("its process {exit}")))))
        };
        let explain =
            async || self.lost(blocking(diagnose).await.ok().flatten().unwrap_or(silence));
        self.ending.get_or_init(explain).await.clone()
    }

    /// Ends it if the host has damaged it, since no result of its could be trusted after that.
    pub fn verify(&self) -> Result<()> {
        let checked = lock(&self.parts).as_ref().map_or(Ok(()), |parts| parts.body.check());
        checked.map_err(|cause| self.lost(cause)).inspect_err(|error| {
            let _ = self.ending.set(error.clone());
            self.process.kill();
        })
    }

    fn lost(&self, cause: Error) -> Error {
        let mut error = tame(cause);
        error.message = format!("sandbox {} is lost: {}", self.handle.id, error.message);
        error.with_progress(Progress::SandboxLost)
    }

    /// The host memory charged to it, apart from cached files. This blocks.
    pub fn memory_used(&self) -> Option<ByteSize> {
        lock(&self.parts).as_ref()?.cell.cgroup.memory_held().ok().map(ByteSize)
    }

    /// Kills it now. The returned future frees what it held.
    pub fn destroy(&self) -> impl Future<Output = ()> + use<> {
        let removed = format!("sandbox {} was removed", self.handle.id);
        let _ = self
            .ending
            .set(Error::new(ErrorCode::NotFound, removed).with_progress(Progress::SandboxLost));
        self.process.kill();
        let parts = self.parts.clone();
        async move {
            let _ = tokio::task::spawn_blocking(move || {
                let taken = lock(&parts).take();
                drop(taken);
            })
            .await;
        }
    }

    /// Gives it up without ending it, for the next daemon to adopt.
    pub fn leave_running(&self) {
        std::mem::forget(lock(&self.parts).take());
    }
}

/// Speaks to the agent at the other end of `socket`.
pub(crate) fn call_agent(socket: UnixStream) -> Result<Caller<Request, Response>> {
    socket.set_nonblocking(true).or_fail()?;
    let (reader, writer) = tokio::net::UnixStream::from_std(socket).or_fail()?.into_split();
    Ok(Caller::new(reader, writer, "the sandbox's agent"))
}

/// A guest wrote this message, and it will reach terminals and logs.
fn tame(mut error: Error) -> Error {
    const MAX_CHARS: usize = 8192;
    let printable = |c: char| if c.is_control() { ' ' } else { c };
    error.message = error.message.chars().take(MAX_CHARS).map(printable).collect();
    error
}
