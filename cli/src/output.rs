//! Tables, JSON and messages.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use dsec_protocol::{Error, Result};
use serde::Serialize;

/// Says something on standard error.
pub fn note(message: impl Display) {
    let _ = io::stderr().write_all(format!("dsec: {message}\n").as_bytes());
}

/// Prints a line. A reader that has had enough, such as `head`, is no error.
pub fn line(text: impl Display) -> Result<()> {
    match io::stdout().write_all(format!("{text}\n").as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(cannot_write(&error)),
        _ => Ok(()),
    }
}

pub fn cannot_write(error: &io::Error) -> Error {
    Error::platform(format!("cannot write the output: {error}"))
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string_pretty(value).map_err(Error::platform)?)
}

/// Prints `rows` in aligned columns.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let rows: Vec<_> = rows.into_iter().collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    rows.iter().try_for_each(|row| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        line(cells.join("  ").trim_end())
    })
}

/// How long ago a moment was, in its largest unit.
pub fn age(millis_since_1970: u64) -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    match now.saturating_sub(millis_since_1970 / 1000) {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m", seconds / 60),
        seconds @ 3600..86_400 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// In the largest unit that gives it exactly.
pub fn duration(time: Duration) -> String {
    let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s")];
    let unit = units.into_iter().find(|(millis, _)| time.as_millis().is_multiple_of(*millis));
    let (millis, name) = unit.unwrap_or((1, "ms"));
    format!("{}{name}", time.as_millis() / millis)
}
