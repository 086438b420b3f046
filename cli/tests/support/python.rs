//! The SDK's tests, which pytest runs.

use std::process::Command;

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Runs those in `path`, on sandboxes of `kind`. They copy the store that `DSEC_TEST_STORE` names.
pub fn pytest(kind: &str, path: &str) {
    let [python, _] = ["DSEC_TEST_PYTHON", "DSEC_TEST_STORE"]
        .map(|name| std::env::var_os(name).expect("run this with ./dev test"));
    let mut pytest = Command::new(python);
    pytest.args(["-B", "-m", "pytest", "--durations=3", path]).env("DSEC_TEST_KIND", kind);
    assert!(pytest.current_dir(format!("{REPOSITORY}/sdk/python")).status().unwrap().success());
}
