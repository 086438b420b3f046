//! What can go wrong, in words that name the place, the object and the cause.

/// The result of any call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Programs branch on the variant; people read the message.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The registry has no such repository, manifest or blob.
    #[error("{0}")]
    NotFound(String),
    /// The credentials are missing, wrong or not enough.
    #[error("{0}")]
    Denied(String),
    /// A name, a setting or a request cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// What arrived is not what was stored.
    #[error("{0}")]
    Corrupt(String),
    /// The other side cannot serve the call now, and may later.
    #[error("{0}")]
    Unavailable(String),
}

/// Makes a stranger's text fit for a terminal and a log: one short line without control characters.
pub(crate) fn printable(text: &str) -> String {
    const MAX_CHARACTERS: usize = 300;
    // These reorder or hide the text around them.
    let is_invisible = |c| matches!(c, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut characters = line.chars().filter(|&c| !c.is_control() && !is_invisible(c));
    let mut shown: String = characters.by_ref().take(MAX_CHARACTERS).collect();
    if characters.next().is_some() {
        shown.push_str("...");
    }
    shown
}
