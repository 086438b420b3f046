//! This process's own terminal.

use dsec_protocol::WindowSize;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

/// Its size, or the usual one if there is none.
pub fn size() -> WindowSize {
    let sizes =
        [stdout(), stdin(), stderr()].into_iter().filter_map(|stream| tcgetwinsize(stream).ok());
    let mut sizes = sizes.map(|size| WindowSize { rows: size.ws_row, columns: size.ws_col });
    sizes
        .find(|size| size.rows > 0 && size.columns > 0)
        .unwrap_or(WindowSize { rows: 24, columns: 80 })
}

/// While this lives, every key goes to the sandbox's terminal, Ctrl-C included.
pub struct RawMode(Termios);

impl RawMode {
    /// Does nothing if standard input is not a terminal.
    pub fn enter() -> Option<Self> {
        let usual = tcgetattr(stdin()).ok()?;
        let mut raw = usual.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Self(usual))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}
