//! What every end-to-end test stands on.
//!
//! - `home`: a state directory and its daemon, which never outlive the test.
//! - `process`: the `dsec` executable, driven as a user would.
//! - `images`, `tarball`: small images.
//! - `calls`: function calls.
//! - `census`: what a daemon holds on the host.
#![allow(dead_code, reason = "each test target uses a part")]

pub mod calls;
pub mod census;
pub mod home;
pub mod images;
pub mod process;
#[path = "../../../layerfs/tests/layerfs/support/tarball.rs"]
pub mod tarball;

use std::fmt::Debug;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};

/// Only turns a hang into a failure: it is far beyond what the slowest step takes in the lab.
pub const PATIENCE: Duration = Duration::from_secs(180);

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
    });
    RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, future).await.expect("it hangs") })
}

/// Polls, for the few states that no event announces, such as the end of a background teardown.
#[track_caller]
pub fn eventually<T: Debug>(mut observe: impl FnMut() -> T, holds: impl Fn(&T) -> bool) {
    let began = Instant::now();
    loop {
        let state = observe();
        if holds(&state) {
            return;
        }
        assert!(began.elapsed() < PATIENCE, "it stays at {state:#?}");
        std::thread::sleep(Duration::from_millis(10) + began.elapsed() / 10);
    }
}

/// Where a test's full size would take minutes, it is smaller in the lab.
pub fn in_lab() -> bool {
    std::env::var_os("DSEC_LAB").is_some()
}

/// Bytes that do not compress.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    format!("{:x}", <sha2::Sha256 as sha2::Digest>::digest(bytes))
}

/// Boots a lab of its own, to run the command that is added.
pub fn lab() -> std::process::Command {
    let mut lab = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../lab/run"));
    lab.env_remove("DSEC_HOME").env_remove("DSEC_HOST");
    lab
}
