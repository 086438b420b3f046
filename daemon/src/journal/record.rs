//! What a journal's two logs hold. Every later version must read this.

use dsec_protocol::api::{Key, Request, Response};
use dsec_protocol::mux::Stream;
use dsec_protocol::{Result, SandboxId};
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;

/// A frame of the log of calls, as MessagePack.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record<B = Begin, E = End> {
    /// The first.
    Version(u32),
    Begin(B),
    End(E),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Begin {
    pub number: u64,
    /// Later than that of the call before, so with `sandbox` it names the call in any journal.
    pub started_us: u64,
    pub sandbox: SandboxId,
    pub key: Option<Key>,
    pub request: Request,
    /// Where the log of data ended.
    pub data_from: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct End {
    pub number: u64,
    pub ended_us: u64,
    pub result: Result<Response>,
    /// If not, the call is as good as not made, and its key is free.
    pub keeps_key: bool,
    pub input_bytes: u64,
    pub input_closed: bool,
    pub output_bytes: u64,
    pub data_to: u64,
}

/// What comes before the bytes in a frame of the log of data.
#[derive(Clone, Copy)]
pub struct Label {
    pub number: u64,
    /// In the call's input, or in its output, of which both streams count together.
    pub offset: u64,
    /// `None` for the end of the input.
    pub stream: Option<Stream>,
}

impl Label {
    pub const SIZE: usize = 17;
    const STREAMS: [Option<Stream>; 4] =
        [Some(Stream::Stdin), Some(Stream::Stdout), Some(Stream::Stderr), None];

    pub fn encode(self) -> Vec<u8> {
        let stream =
            (0..).zip(Self::STREAMS).find(|(_, it)| *it == self.stream).map_or(0, |it| it.0);
        [&self.number.to_le_bytes()[..], &self.offset.to_le_bytes(), &[stream]].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let number = |at| Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        let stream = *Self::STREAMS.get(usize::from(*bytes.get(16)?))?;
        Some(Self { number: number(0)?, offset: number(8)?, stream })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As version 1 wrote them, but in JSON, which has the same shape.
    const FIRST: [&str; 2] = [
        r#"{"begin":{"number":2,"started_us":3,"sandbox":"ab","key":{"name":"k"},"data_from":0,
            "request":{"exec":{"id":"ab","command":{"program":{"script":"true"}}}}}}"#,
        r#"{"end":{"number":2,"ended_us":4,"keeps_key":true,"input_bytes":0,"input_closed":false,
            "output_bytes":0,"data_to":0,"result":{"Ok":{"exit":{"outcome":"exited","exit_code":0,
            "truncated":{"stdout":0,"stderr":0},"duration_us":1,"stalled_us":0}}}}}"#,
    ];

    #[test]
    fn the_first_format_is_read() {
        let [begin, end] = FIRST.map(|json| serde_json::from_str::<Record>(json).unwrap());
        assert!(matches!(begin, Record::Begin(Begin { request: Request::Exec { .. }, .. })));
        assert!(matches!(end, Record::End(End { result: Ok(Response::Exit(_)), .. })));
    }
}
