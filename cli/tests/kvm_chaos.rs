//! The Python SDK's chaos test, on microVMs.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

#[path = "support/python.rs"]
mod python;

#[test]
fn rollouts_survive_the_deaths_of_their_trainer_and_their_daemon() {
    python::pytest("microvm", "tests/test_chaos.py");
}
