//! Commands as argument lists.

use crate::syntax::Command;

const DEFAULT_SHELL: [&str; 2] = ["/bin/sh", "-c"];

/// Saves `$1` in a file, gives that to the interpreter in the other arguments, and removes it.
/// Standard input would not do, as the script's own commands could eat it. The file is in memory if
/// possible, where a script that cleans or lists /tmp does not meet it. It is not executed
/// itself, since /dev/shm may forbid that.
const SCRIPT_RUNNER: &str = r#"dsec_script=$(mktemp /dev/shm/script.XXXXXX 2>/dev/null || mktemp) || exit
trap 'rm -f "$dsec_script"' EXIT
printf %s "$1" >"$dsec_script" && shift && "$@" "$dsec_script""#;

pub fn argv(command: &Command, shell: &[String]) -> Vec<String> {
    let words: Vec<&str> = match command {
        Command::Exec(argv) => return argv.clone(),
        Command::Shell(text) if shell.is_empty() => [&DEFAULT_SHELL[..], &[text]].concat(),
        Command::Shell(text) => shell.iter().chain([text]).map(String::as_str).collect(),
        Command::Script { interpreter, text } => {
            let runner = DEFAULT_SHELL.into_iter().chain([SCRIPT_RUNNER, "sh", text]);
            runner.chain(interpreter.iter().map(String::as_str)).collect()
        }
    };
    words.into_iter().map(String::from).collect()
}
