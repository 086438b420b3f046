//! Function calls in the languages that need a toolchain. Importing that would take minutes in the lab.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod support;

use dsec_protocol::Outcome;
use support::block_on;
use support::calls::{SUCCESS, home, program, runs};
use support::home::Home;
use support::process::Drive;

/// One import for both.
#[test]
fn the_languages_of_a_toolchain_run() {
    let home = home("call_image = 'toolchain'");
    let root = std::env::var("DSEC_TEST_TOOLCHAIN").expect("run this with ./dev test");
    home.dsec(&format!("image import {root} toolchain")).succeeds();
    c_and_cpp_are_compiled_once_and_run_on_each_input(&home);
    pytest_reports_its_tests(&home);
}

fn c_and_cpp_are_compiled_once_and_run_on_each_input(home: &Home) {
    let mut call = program(
        "c",
        "#include <stdio.h>\nint main() { int n; scanf(\"%d\", &n); printf(\"%d\", 84 / n); }",
    );
    call.inputs = (0..20).map(|number| number.to_string().into_bytes().into()).collect();
    let all = block_on(runs(&home.client(), call)).unwrap();
    let [compiler, by_zero, rest @ ..] = &all[..] else { panic!("{all:?}") };
    assert_eq!((compiler.compiler, compiler.outcome), (true, SUCCESS));
    assert_eq!(by_zero.outcome, Outcome::Signalled { signal: 8 });
    let printed: Vec<_> =
        rest.iter().map(|run| String::from_utf8_lossy(&run.stdout).into_owned()).collect();
    assert_eq!(printed, Vec::from_iter((1..20).map(|number| (84 / number).to_string())));

    let mut call = program(
        "cpp",
        "#include <cstdio>\n#include \"lib/n.h\"\nint main() { std::printf(\"%d\", n); }",
    );
    call.files.insert("lib/n.h".into(), b"constexpr int n = 42;".to_vec().into());
    assert_eq!(home.output(call), "42");
    let broken = home.call(program("cpp", "int main() { return undeclared; }"));
    assert!(broken.compiler && String::from_utf8_lossy(&broken.stderr).contains("undeclared"));
}

fn pytest_reports_its_tests(home: &Home) {
    let mut tests = program(
        "pytest",
        "from mine import n\ndef test_a(tmp_path): assert n == 1\ndef test_b(): assert n == 2",
    );
    tests.files.insert("mine.py".into(), b"n = 1".to_vec().into());
    let run = home.call(tests);
    assert_eq!(run.outcome, Outcome::Exited { exit_code: 1 });
    assert!(String::from_utf8_lossy(&run.stdout).contains("1 failed, 1 passed"), "{run:?}");
}
