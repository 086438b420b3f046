//! SandboxFusion's request, as a function call.

use std::fmt;
use std::time::Duration;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use dsec_protocol::api::FunctionCall;
use dsec_protocol::{ByteSize, Error};
use hyper::StatusCode;
use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_bytes::ByteBuf;

use super::refusal::Refusal;

const DEFAULT_TIMEOUT_SECONDS: f64 = 10.0;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// As in SandboxFusion, other fields are ignored. A null is the same as no field.
#[derive(Deserialize)]
#[serde(expecting = "an object with code and language")]
struct RunCode {
    /// Bytes, since a model may write half of a surrogate pair, which is the program's fault.
    code: ByteBuf,
    language: String,
    stdin: Option<ByteBuf>,
    compile_timeout: Option<f64>,
    run_timeout: Option<f64>,
    #[serde(rename = "memory_limit_MB")]
    memory_limit_mb: Option<i64>,
    #[serde(default, deserialize_with = "files")]
    files: Vec<(String, Option<String>)>,
    #[serde(default, deserialize_with = "paths")]
    fetch_files: Vec<String>,
}

pub fn parse(body: &[u8]) -> Result<FunctionCall, Refusal> {
    let request: RunCode = serde_json::from_slice(body).map_err(|error| {
        let (status, what) = match error.is_data() {
            true => (StatusCode::UNPROCESSABLE_ENTITY, "a request to run code"),
            false => (StatusCode::BAD_REQUEST, "JSON"),
        };
        let example = r#"{"code": "print(1)", "language": "python"}"#;
        Refusal::new(status, format!("the body is not {what}: {error}; send one such as {example}"))
    })?;
    Ok(request.into_call()?)
}

impl RunCode {
    fn into_call(self) -> Result<FunctionCall, Error> {
        let mut call = FunctionCall::default();
        (call.code, call.language, call.fetch) = (self.code, Some(self.language), self.fetch_files);
        call.inputs.extend(self.stdin);
        for (path, content) in self.files {
            if let Some(content) = content {
                let content = decode(&path, content)?;
                call.files.insert(path, content);
            }
        }
        call.limits.timeout_ms = milliseconds("run_timeout", self.run_timeout)?;
        call.limits.compile_timeout_ms = milliseconds("compile_timeout", self.compile_timeout)?;
        if let Some(mib @ 1..) = self.memory_limit_mb {
            call.limits.memory = ByteSize(mib.unsigned_abs().saturating_mul(1 << 20));
        }
        call.validate().map(|()| call)
    }
}

/// Line breaks are allowed, since `base64` and Python's `encodebytes` write them.
fn decode(path: &str, content: String) -> Result<ByteBuf, Error> {
    let mut content = content.into_bytes();
    content.retain(|byte| !byte.is_ascii_whitespace());
    BASE64.decode(content).map(ByteBuf::from).map_err(|error| {
        Error::invalid(format!(
            "the content of {path:?} in files is not base64 ({error}); use the standard alphabet"
        ))
    })
}

/// Zero is the shortest limit and no mistake: a client may give it for a step that it has no use for.
fn milliseconds(field: &str, seconds: Option<f64>) -> Result<u64, Error> {
    let seconds = seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    let time = Duration::try_from_secs_f64(seconds).ok();
    let time = time.and_then(|it| u64::try_from(it.as_millis().max(1)).ok());
    time.ok_or_else(|| {
        Error::invalid(format!("{field} is {seconds:?}; give a number of seconds, up to a day"))
    })
}

// These two count as they read: millions of empty names would take ten times the body's memory.

fn files<'de, D: Deserializer<'de>>(json: D) -> Result<Vec<(String, Option<String>)>, D::Error> {
    struct Files;
    impl<'de> Visitor<'de> for Files {
        type Value = Vec<(String, Option<String>)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("files as an object from paths to base64")
        }

        fn visit_unit<E>(self) -> Result<Self::Value, E> {
            Ok(Vec::new())
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            few("files", || map.next_entry())
        }
    }
    json.deserialize_any(Files)
}

fn paths<'de, D: Deserializer<'de>>(json: D) -> Result<Vec<String>, D::Error> {
    struct Paths;
    impl<'de> Visitor<'de> for Paths {
        type Value = Vec<String>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("fetch_files as a list of paths")
        }

        fn visit_unit<E>(self) -> Result<Self::Value, E> {
            Ok(Vec::new())
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
            few("fetch_files", || list.next_element())
        }
    }
    json.deserialize_any(Paths)
}

fn few<T, E: de::Error>(
    field: &str,
    mut next: impl FnMut() -> Result<Option<T>, E>,
) -> Result<Vec<T>, E> {
    let mut items = Vec::new();
    while let Some(item) = next()? {
        if items.len() == FunctionCall::MAX_ITEMS {
            return Err(E::custom(format!("{field} has more than {} paths", items.len())));
        }
        items.push(item);
    }
    Ok(items)
}
