//! The conformance suite on microVMs, and what holds for microVMs alone.
//!
//! A boot takes half a minute in the lab. There are four: the suite's, a large guest's, and two in
//! `templates`.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

#[macro_use]
#[path = "../conformance/mod.rs"]
mod conformance;
#[path = "../support/mod.rs"]
mod support;

mod clones;
mod jail;
mod snapshots;
mod templates;

fn main() -> std::process::ExitCode {
    let own = [clones::CASES, jail::CASES, snapshots::CASES, templates::CASES];
    conformance::run(dsec_protocol::api::Kind::MicroVm, &own)
}
