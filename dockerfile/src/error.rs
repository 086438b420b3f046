//! What can go wrong, in words that name the line, the cause and the cure.

use std::fmt;

/// The result of any call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A fault in the caller's input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// Where the instruction or rule starts, counted from 1.
    pub line: Option<usize>,
    /// The cause and the cure.
    pub message: String,
}

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { line: None, message: message.into() }
    }

    /// Places an error that does not know its line yet.
    pub(crate) fn at(self, line: usize) -> Self {
        Self { line: self.line.or(Some(line)), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(formatter, "line {line}: {}", self.message),
            None => formatter.write_str(&self.message),
        }
    }
}

impl std::error::Error for Error {}

/// Returns an [`Error`] with a formatted message.
macro_rules! fail {
    ($($message:tt)*) => { return Err($crate::Error::new(format!($($message)*))) };
}
pub(crate) use fail;

/// The start of `text` as one line that is safe to show on a terminal.
pub(crate) fn excerpt(text: &str) -> String {
    const CHARACTERS: usize = 200;
    let mut characters = text
        .split(|c: char| c.is_whitespace() || c.is_control())
        .filter(|word| !word.is_empty())
        .flat_map(|word| std::iter::once(' ').chain(word.chars()))
        .skip(1);
    let start: String = characters.by_ref().take(CHARACTERS).collect();
    if characters.next().is_some() { start + "..." } else { start }
}
