//! Images in a real registry and in a real S3 store, beside the tools that others use on them. What
//! depends on the kind of sandbox is in the conformance suite, so these run containers.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

#[path = "../../../remote/tests/support/servers.rs"]
mod servers;
#[path = "../support/mod.rs"]
mod support;

mod fidelity;
mod pulls;
mod s3;
mod stores;

use std::process::Command;

use support::home::Home;
use support::process::Drive;

impl Home {
    /// `dsec run` of a shell script in a container.
    fn run(&self, options: &str, script: &str) -> Command {
        let mut command = self.dsec(&format!("run --kind container {options} -- sh -ec"));
        command.arg(script);
        command
    }

    fn create(&self, options: &str) -> String {
        self.dsec(&format!("create --kind container {options}")).succeeds().trim().to_owned()
    }

    fn exec(&self, id: &str, options: &str, script: &str) -> Command {
        let mut command = self.dsec(&format!("exec {options} {id} -- sh -ec"));
        command.arg(script);
        command
    }

    /// Runs a script on the host, in the test's directory. Its `buildah` keeps everything there.
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let buildah = r#"buildah() { command buildah --root "$PWD/buildah" --runroot "$PWD/run" --storage-driver vfs "$@"; }"#;
        let mut command = self.command("sh");
        if !self.scratch("docker").exists() {
            self.write(&[("docker/config.json", "{}")]);
        }
        command.env("REGISTRY_AUTH_FILE", self.scratch("docker/config.json"));
        command.args(["-ec", &format!("{buildah}\n{script}")]).succeeds()
    }

    fn log_in(&self, docker_config: &std::path::Path) {
        self.write(&[("docker/config.json", &std::fs::read_to_string(docker_config).unwrap())]);
    }
}
