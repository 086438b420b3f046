//! Languages, batches, files and bad input.

use dsec_protocol::api::FunctionCall;
use dsec_protocol::{ByteSize, Outcome};

use crate::support::calls::{home, program, python};
use crate::support::process::Drive;

#[test]
fn bash_and_an_operators_language_run_with_files_in_and_out() {
    let home = home("[languages.awk]\nfile = 'main.awk'\nrun = ['awk', '-f', 'main.awk']");
    let mut script =
        program("bash", "mkdir out; tac - 'in put' >out/all; echo $PWD $HOME >/dev/stdout; exit 3");
    script.files.insert("in put".into(), b"\xff\n".to_vec().into());
    (script.inputs, script.fetch) = (vec![b"a\nb\n".to_vec().into()], vec!["out/all".into()]);
    let run = home.call(script);
    assert_eq!(
        (run.outcome, &run.stdout[..]),
        (Outcome::Exited { exit_code: 3 }, &b"/tmp/work /tmp\n"[..])
    );
    assert_eq!(run.files["out/all"], b"b\na\n\xff\n");
    assert!(run.peak_memory > ByteSize(0) && run.cpu_us > 0 && run.duration_us > 0);
    assert_eq!(home.output(program("awk", "BEGIN { print 6 * 7 }")), "42\n");
}

#[test]
fn a_call_that_cannot_be_run_is_refused() {
    let home = home("memory_budget = '2G'");
    let changed = |change: &dyn Fn(&mut FunctionCall)| {
        let mut call = python("");
        change(&mut call);
        call
    };
    home.refuses(program("cobol", ""), "bash, c, cpp, pytest, python");
    for path in ["../a", "/etc/a", "a/../../b", "", "a/", "a\0"] {
        home.refuses(
            changed(&|call| _ = call.files.insert(path.into(), Default::default())),
            "inside the call",
        );
        home.refuses(changed(&|call| call.fetch.push(path.into())), "inside the call");
    }
    home.refuses(
        changed(&|call| _ = call.files.insert("main.py/a".into(), Default::default())),
        "directory",
    );
    home.refuses(changed(&|call| call.inputs.push(vec![0; 29 << 20].into())), "at most 28M");
    home.refuses(changed(&|call| call.preload.push("absent".into())), "No module named 'absent'");
    home.refuses(changed(&|call| call.preload.push("os; import sys".into())), "not a module");
    home.refuses(changed(&|call| call.image = Some("absent".into())), "not in the store");
    home.refuses(changed(&|call| call.limits.timeout_ms = 0), "out of range");
    home.refuses(changed(&|call| call.limits.memory = ByteSize::gib(3)), "budget");
    home.refuses(program("cpp", ""), "\"g++\": command not found");
    home.import("bare", &[], &serde_json::json!({}));
    home.refuses(
        changed(&|call| call.image = Some("bare".into())),
        "\"python3\": command not found",
    );

    home.configure("[languages.x]\nfile = '../x'\nrun = ['x']");
    home.dsec("ls").is_refused(&["language \"x\"", "plain name"]);
}
