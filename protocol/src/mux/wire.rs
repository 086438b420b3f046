//! The frames of a connection, and the task that writes them.

use std::io;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::{Control, Error, frame};

/// The protocol version that this library speaks.
pub const VERSION: u32 = 1;

/// Frames that may wait for the socket before senders have to wait too.
const OUTBOX_FRAMES: usize = 32;

/// Small frames that are ready together leave in one write, up to this size.
const BATCH_BYTES: usize = 16 << 10;

/// Each side's first frame: the oldest and newest versions that it speaks.
#[derive(Serialize, Deserialize)]
struct Hello {
    oldest: u32,
    newest: u32,
}

/// Which of a call's streams some bytes belong to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    /// From the caller.
    Stdin,
    /// From the callee.
    Stdout,
    /// From the callee.
    Stderr,
}

/// Every later frame. The caller numbers the calls; `M` is a request one way and a response the other.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Frame<M = ()> {
    Call { call: u64, request: M },
    Data { call: u64, stream: Stream, bytes: serde_bytes::ByteBuf },
    Credit { call: u64, bytes: u32 },
    CloseInput { call: u64 },
    Control { call: u64, control: Control },
    Abandon { call: u64 },
    Reply { call: u64, response: M },
    Fail { call: u64, error: Error },
}

pub(super) fn violation(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the peer broke the protocol: {what}"))
}

pub(super) async fn read_hello(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
    let Hello { oldest, newest } = frame::decode(&frame::read(stream).await?)?;
    if !(oldest..=newest).contains(&VERSION) {
        return Err(io::Error::other(format!(
            "the peer speaks protocol versions {oldest} to {newest} and this side {VERSION}; \
             upgrade the older one"
        )));
    }
    Ok(())
}

/// The queue of encoded frames for one connection. The writing half closes with its last clone.
#[derive(Clone)]
pub(super) struct Outbox(mpsc::Sender<Vec<u8>>);

impl Outbox {
    /// Sends the hello without waiting for the peer's, which saves every connection a round trip.
    pub fn spawn(mut stream: impl AsyncWrite + Unpin + Send + 'static) -> Self {
        let (sender, mut frames) = mpsc::channel::<Vec<u8>>(OUTBOX_FRAMES);
        tokio::spawn(async move {
            let mut next = frame::encode(&Hello { oldest: VERSION, newest: VERSION }).ok();
            while let Some(mut batch) = next {
                while batch.len() < BATCH_BYTES
                    && let Ok(frame) = frames.try_recv()
                {
                    batch.extend(frame);
                }
                // The reading half reports a broken connection.
                if stream.write_all(&batch).await.is_err() {
                    return;
                }
                drop(batch);
                next = frames.recv().await;
            }
        });
        Self(sender)
    }

    /// Queues `frame`. If this is cancelled, nothing was queued.
    pub async fn send<M: Serialize>(&self, frame: &Frame<M>) -> io::Result<()> {
        self.0.send(frame::encode(frame)?).await.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    /// Queues `frame` from a destructor.
    pub fn send_soon(&self, frame: &Frame) {
        let Ok(encoded) = frame::encode(frame) else { return };
        if let Err(mpsc::error::TrySendError::Full(encoded)) = self.0.try_send(encoded)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let sender = self.0.clone();
            runtime.spawn(async move { sender.send(encoded).await });
        }
    }
}
