//! `<<EOF`, and the lines that it claims.

use super::split;
use crate::Result;
use crate::error::{excerpt, fail};
use crate::lines::Line;

/// The start of a here-document, as `<<EOF`, `3<<-"EOF"` or `<< EOF`.
pub struct Marker {
    pub name: String,
    /// Whether variables are expanded, which quotes in the name turn off.
    pub expands: bool,
    strips_tabs: bool,
}

impl Marker {
    /// The marker that `text` starts with, and what follows it.
    pub fn strip(text: &str) -> Option<(Self, &str)> {
        let text = text.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<")?;
        let without_dash = text.strip_prefix('-');
        let (written, rest) = split::first_word(without_dash.unwrap_or(text), '\\')?;
        let name = written.replace(['\'', '"', '\\'], "");
        let expands = !written.contains(['\'', '"']);
        // A third `<` makes it a here-string, which is the shell's business.
        (!name.is_empty() && !name.contains('<'))
            .then_some((Self { name, expands, strips_tabs: without_dash.is_some() }, rest))
    }
}

/// The markers in a command. As in Docker, only the start of a word can be one.
pub fn markers(mut command: &str) -> Vec<Marker> {
    let mut markers = Vec::new();
    // In `$(( 1 << 4 ))` it is a shift.
    let mut in_arithmetic = false;
    while let Some((word, rest)) = split::first_word(command, '\\') {
        let marker = if in_arithmetic { None } else { Marker::strip(command) };
        command = marker.as_ref().map_or(rest, |(_, after_marker)| after_marker);
        markers.extend(marker.map(|(marker, _)| marker));
        let opens = word.contains("$((") && !word.contains(['\'', '"']);
        in_arithmetic = (in_arithmetic || opens) && !word.contains("))");
    }
    markers
}

pub struct HereDocument {
    pub marker: Marker,
    /// Whole lines, without the tabs that `<<-` strips.
    pub body: String,
}

impl HereDocument {
    pub fn read<'a>(marker: Marker, lines: impl Iterator<Item = Line<'a>>) -> Result<Self> {
        let mut body = String::new();
        for line in lines {
            let text = line.text()?;
            let text = if marker.strips_tabs { text.trim_start_matches('\t') } else { text };
            if text == marker.name {
                return Ok(Self { marker, body });
            }
            body.extend([text, "\n"]);
        }
        fail!(
            "the here-document never ends; end it with a line that holds only `{}`, with no spaces around it",
            excerpt(&marker.name)
        )
    }
}
