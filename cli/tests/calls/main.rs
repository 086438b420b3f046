//! Function calls: what they can do, what they cannot see, and their verdicts under load.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

#[path = "../support/mod.rs"]
mod support;

mod isolation;
mod languages;
mod load;
mod pools;
