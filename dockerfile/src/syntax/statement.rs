//! Joins lines into statements: directives, comments, continuations and here-documents end here.

use std::iter::Peekable;
use std::vec;

use super::flags::Flags;
use super::here_document::{self, HereDocument};
use super::split;
use crate::Result;
use crate::error::{excerpt, fail};
use crate::lines::{self, Line};

/// One instruction, not yet understood.
pub struct Statement {
    pub line: usize,
    /// In capitals.
    pub keyword: String,
    /// Everything after the keyword, as one line.
    pub arguments: String,
    pub here_documents: Vec<HereDocument>,
    pub escape: char,
}

pub struct Reader<'a> {
    lines: Peekable<vec::IntoIter<Line<'a>>>,
    escape: char,
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a [u8]) -> Result<Self> {
        let mut lines = lines::split(file)?.into_iter().peekable();
        let mut escape = None;
        while let Some(line) = lines.peek()
            && let Some((name, value)) = directive(&line.lossy())
        {
            if name == "escape" {
                escape = Some(escape_character(&value, escape).map_err(|e| e.at(line.number))?);
            }
            lines.next();
        }
        Ok(Self { lines, escape: escape.unwrap_or('\\') })
    }

    pub fn next_statement(&mut self) -> Result<Option<Statement>> {
        while let Some((line, text)) = self.joined_line()? {
            let text = text.trim();
            if !text.is_empty() {
                return self.statement(line, text).map(Some).map_err(|error| error.at(line));
            }
        }
        Ok(None)
    }

    fn statement(&mut self, line: usize, text: &str) -> Result<Statement> {
        let (keyword, arguments) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        let (keyword, arguments) = (keyword.to_ascii_uppercase(), arguments.trim_start());
        let mut here_documents = Vec::new();
        if matches!(keyword.as_str(), "RUN" | "COPY" | "ADD") {
            let (_, rest) = Flags::split(arguments, self.escape)?;
            if split::json_array(rest)?.is_none() {
                for marker in here_document::markers(rest) {
                    here_documents.push(HereDocument::read(marker, &mut self.lines)?);
                }
            }
        }
        let arguments = arguments.into();
        Ok(Statement { line, keyword, arguments, here_documents, escape: self.escape })
    }

    /// Comments and blank lines do not end a continued line, even inside quotes.
    fn joined_line(&mut self) -> Result<Option<(usize, String)>> {
        let mut joined: Option<(usize, String)> = None;
        for line in self.lines.by_ref() {
            if matches!(line.lossy().trim_start().chars().next(), None | Some('#')) {
                continue;
            }
            let text = line.text()?;
            let continued = text
                .trim_end_matches([' ', '\t'])
                .strip_suffix(self.escape)
                .filter(|start| !start.ends_with(self.escape));
            let (_, so_far) = joined.get_or_insert((line.number, String::new()));
            so_far.push_str(continued.unwrap_or(text));
            if continued.is_none() {
                break;
            }
        }
        Ok(joined)
    }
}

/// `# name=value`, for the names that Docker knows. Any other line ends the directives.
fn directive(line: &str) -> Option<(String, String)> {
    let (name, value) = line.trim_start().strip_prefix('#')?.split_once('=')?;
    let name = name.trim().to_ascii_lowercase();
    matches!(name.as_str(), "escape" | "syntax" | "check").then(|| (name, value.trim().into()))
}

fn escape_character(value: &str, earlier: Option<char>) -> Result<char> {
    match value {
        _ if earlier.is_some() => fail!("this is a second escape directive; remove one"),
        "\\" => Ok('\\'),
        "`" => Ok('`'),
        _ => fail!("\"{}\" cannot be the escape character; use \\ or `", excerpt(value)),
    }
}
