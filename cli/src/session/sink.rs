//! Where a command's output goes.

use std::io::{self, Write};

use dsec_protocol::mux::Stream;

/// A line that grows past this is passed on unfinished.
const MAX_LINE: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// As it comes.
    Streamed,
    /// In whole lines, because other commands write to the same streams.
    Lines,
    /// Not at all: it is kept for the JSON report.
    Collected,
}

/// Standard output and standard error.
pub type Streams = [Vec<u8>; 2];

pub struct Sink {
    delivery: Delivery,
    held: Streams,
}

impl Sink {
    pub fn new(delivery: Delivery) -> Self {
        Self { delivery, held: Streams::default() }
    }

    pub async fn write(&mut self, stream: Stream, bytes: Vec<u8>) -> io::Result<()> {
        let held = &mut self.held[usize::from(stream == Stream::Stderr)];
        if self.delivery == Delivery::Streamed {
            return emit(stream, bytes).await;
        }
        let complete = bytes.iter().rposition(|byte| *byte == b'\n').map(|at| held.len() + at + 1);
        held.extend(bytes);
        match complete.or((held.len() > MAX_LINE).then_some(held.len())) {
            Some(length) if self.delivery == Delivery::Lines => {
                emit(stream, held.drain(..length).collect()).await
            }
            _ => Ok(()),
        }
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        if self.delivery == Delivery::Lines {
            let [stdout, stderr] = std::mem::take(&mut self.held);
            emit(Stream::Stdout, stdout).await?;
            emit(Stream::Stderr, stderr).await?;
        }
        Ok(())
    }

    pub fn into_collected(self) -> Option<Streams> {
        (self.delivery == Delivery::Collected).then_some(self.held)
    }
}

/// On another thread, so that signals are still passed on while a reader keeps this waiting.
async fn emit(stream: Stream, bytes: Vec<u8>) -> io::Result<()> {
    let write = move || match stream {
        Stream::Stderr => io::stderr().write_all(&bytes),
        _ => {
            let mut stdout = io::stdout().lock();
            stdout.write_all(&bytes).and_then(|()| stdout.flush())
        }
    };
    tokio::task::spawn_blocking(write).await?
}
