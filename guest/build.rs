//! Builds the agent as a static executable, for `lib.rs` to embed.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;

/// What the outer build sets for its own purposes, which would change or lint the inner one.
const OUTER_SETTINGS: [&str; 4] =
    ["RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER", "CLIPPY_ARGS", "CARGO_BUILD_BUILD_DIR"];

fn main() -> Result<(), Box<dyn Error>> {
    for input in ["../agent", "../protocol", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let (target, out) = (env::var("TARGET")?, PathBuf::from(env::var("OUT_DIR")?));
    // The agent is the same for every profile, so they share one directory beside their own.
    let build = out.ancestors().find(|path| path.ends_with("build"));
    let directory = build.and_then(|build| build.ancestors().nth(2)).unwrap_or(&out).join("agent");

    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["build", "--package", "dsec-agent", "--profile", "agent", "--target", &target]);
    cargo.arg("--target-dir").arg(&directory);
    for name in OUTER_SETTINGS {
        cargo.env_remove(name);
    }
    // At a fixed address it has no relocations to apply, so all agents share those pages too.
    let flags = ["-Ctarget-feature=+crt-static", "-Crelocation-model=static"];
    if !cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")).status()?.success() {
        return Err("the agent did not build; it needs the static C library (libc6-dev)".into());
    }
    let built = directory.join(Path::new(&target)).join("agent/dsec-agent");
    std::fs::copy(built, out.join("dsec-agent"))?;
    Ok(())
}
