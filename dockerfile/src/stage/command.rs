//! Commands as argument lists.

use crate::Result;
use crate::error::fail;
use crate::syntax::Command;

const DEFAULT_SHELL: [&str; 2] = ["/bin/sh", "-c"];

/// Saves `$1` in a file, gives that to the interpreter in the other arguments, and removes it.
/// Standard input would not do, as the script's own commands could eat it. The file is in memory if
/// possible, where a script that cleans or lists /tmp does not meet it.
const SCRIPT_RUNNER: &str = r#"dsec_script=$(mktemp /dev/shm/script.XXXXXX 2>/dev/null || mktemp) || exit
trap 'rm -f "$dsec_script"' EXIT
printf %s "$1" >"$dsec_script" && shift && "$@" "$dsec_script""#;

pub fn argv(command: &Command, shell: &[String]) -> Result<Vec<String>> {
    let words: Vec<&str> = match command {
        Command::Exec(argv) => return Ok(argv.clone()),
        Command::Shell(text) if shell.is_empty() => [&DEFAULT_SHELL[..], &[text]].concat(),
        Command::Shell(text) => shell.iter().chain([text]).map(String::as_str).collect(),
        Command::Script(script) => {
            [&DEFAULT_SHELL[..], &[SCRIPT_RUNNER, "sh", script], &interpreter(script)?].concat()
        }
    };
    Ok(words.into_iter().map(String::from).collect())
}

/// Reads a `#!` line as Linux does: a program, and at most one argument. Calling the program
/// directly works even where the file may not be executed.
fn interpreter(script: &str) -> Result<Vec<&str>> {
    let line = script.lines().next().unwrap_or_default().trim_start_matches("#!").trim();
    if line.is_empty() {
        fail!("the #! line names no program; write it as #!/bin/sh");
    }
    Ok(line.splitn(2, [' ', '\t']).map(str::trim).collect())
}
