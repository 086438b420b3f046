//! Commands on a terminal.

use super::Suite;
use crate::support::home::DSEC;
use crate::support::process::{Drive, Terminal};

cases![
    only_with_t_is_there_a_terminal,
    the_end_of_piped_input_reaches_a_terminal,
    a_shell_follows_the_users_terminal_and_its_keys,
];

fn only_with_t_is_there_a_terminal(suite: &Suite) {
    let sandbox = suite.shared();
    let script = "for n in 0 1 2; do test -t $n; printf $?; done; echo ${TERM-} >&2";
    assert_eq!(sandbox.exec("", script).succeeds(), "111");
    assert_eq!(sandbox.exec("-t", script).succeeds(), "000xterm\r\n");
    let own_terminal = "stty size; echo a >/dev/tty; echo b >$(tty)";
    assert_eq!(sandbox.exec("-t -u app", own_terminal).succeeds(), "24 80\r\na\r\nb\r\n");
}

fn the_end_of_piped_input_reaches_a_terminal(suite: &Suite) {
    let mut count = suite.shared().exec("-it", "wc -c").start();
    count.send("one\ntwo");
    assert_eq!(count.finish().exits_with(0).text(), "one\r\ntwo7\r\n");
}

fn a_shell_follows_the_users_terminal_and_its_keys(suite: &Suite) {
    let terminal = Terminal::new(31, 101);
    let usual = terminal.modes().local_modes;
    let mut session = suite.home.command("setsid");
    session.args(["--ctty", DSEC, "exec", "-it", "-e", "PS1=> ", suite.shared().id.as_str(), "sh"]);
    let mut shell = session.start_on(&terminal);

    shell.expect("> ").send("stty size\r");
    shell.expect("31 101\r\n").expect("> ");
    shell.send("sh -c 'trap \"stty size\" WINCH; echo $((6*7)); while :; do sleep .1; done'\r");
    shell.expect("42\r\n");
    terminal.resize(40, 120);
    shell.expect("40 120\r\n").send("\x03");
    shell.expect("> ").send("echo code $?; exit 9\r");
    shell.expect("code 130\r\n").wait().exits_with(9);
    assert_eq!(terminal.modes().local_modes, usual);
}
