//! `RUN`, and the commands in a configuration.

use std::process::Command;

use dsec_dockerfile::Action;

use crate::{argv, config, last_action, try_build};

#[test]
fn the_shell_gets_what_is_not_a_json_array() {
    assert_eq!(argv(&last_action(r#"RUN ["echo", "$A\n"]"#)), ["echo", "$A\n"]);
    for text in ["[ -e x ] && y", "['a']", "echo \"<<A\" <<<b $(( 1 << 4 )) # it's", "echo \\\\"] {
        assert_eq!(argv(&last_action(&format!("RUN {text}\nUSER a"))), ["/bin/sh", "-c", text]);
    }
    assert_eq!(argv(&last_action("SHELL [\"bash\", \"-lc\"]\nRUN x")), ["bash", "-lc", "x"]);
}

#[test]
fn a_lone_here_document_is_the_script_and_others_go_to_the_shell() {
    assert_eq!(argv(&last_action("RUN <<-EOF\n\ta \\\n\t$b\n\tEOF"))[2], "a \\\n$b\n");
    let two = "cat <<A >a && cat 3<<\"B\"\n1\nA\n2\nB";
    assert_eq!(argv(&last_action(&format!("RUN {two}")))[2], two);
}

#[test]
fn a_script_runs_in_its_interpreter_and_leaves_no_file() {
    let action =
        last_action("RUN <<EOF\n#!/bin/sh -e\ncat\nprintf %s \"$0\"\n(exit 7)\necho no\nEOF");
    let argv = argv(&action);
    let output = Command::new(&argv[0]).args(&argv[1..]).output().unwrap();
    assert_eq!(output.status.code(), Some(7));
    let script = String::from_utf8(output.stdout).unwrap();
    assert!(script.starts_with('/') && !std::fs::exists(&script).unwrap(), "{script}");
}

#[test]
fn a_command_runs_as_the_user_and_in_the_directory_set_before_it() {
    let before = "USER a\nWORKDIR /x\nWORKDIR ../y z/";
    let made = Action::MakeDirectory { path: "/y z".into(), user: Some("a".into()) };
    assert_eq!(last_action(before), made);
    let Action::Run { user, workdir, .. } = last_action(&format!("{before}\nRUN x\nUSER b")) else {
        panic!("not a RUN");
    };
    assert_eq!((user.as_deref(), workdir.as_str()), (Some("a"), "/y z"));
}

#[test]
fn an_entrypoint_resets_only_an_inherited_cmd() {
    assert!(config("ENTRYPOINT [\"a\"]").cmd.is_empty());
    let own = config("CMD [\"b\"]\nENTRYPOINT a $B");
    assert_eq!(own.cmd, ["b"]);
    assert_eq!(own.entrypoint, ["/bin/sh", "-c", "a $B"]);
    assert!(config("ENTRYPOINT a\nENTRYPOINT [\"\"]").entrypoint.is_empty());
}

#[test]
fn a_steps_text_is_one_short_line() {
    let file = format!("FROM a\nRUN <<EOF\necho \x1b[2J\n{}EOF", "é b\n".repeat(500));
    let text = &try_build(file, &[]).unwrap().0[0].text;
    assert!(text.starts_with("RUN <<EOF echo [2J é b") && text.ends_with("..."), "{text}");
    assert!(text.chars().count() < 210);
}
