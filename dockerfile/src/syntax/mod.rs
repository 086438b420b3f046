//! A Dockerfile's syntax, as BuildKit reads it.
//!
//! The `parse-dockerfile` crate would do most of this, but as of 0.1.9 it takes the body of
//! `RUN cat <<EOF` for instructions, and refuses `ENTRYPOINT []`.

mod flags;
mod here_document;
mod instruction;
mod split;
mod statement;
mod transfer;
pub mod values;

pub use instruction::{Command, Declaration, FromArguments, Instruction};
pub use transfer::{CopyArguments, CopyItem};

use crate::error::excerpt;
use crate::{Result, limits};

/// Something, and the place in the Dockerfile that says it.
#[derive(Clone, Debug)]
pub struct Located<T> {
    pub line: usize,
    /// One short line, for the log.
    pub text: String,
    pub value: T,
}

/// `FROM` starts a stage, and every other instruction belongs to one.
pub enum Entry {
    From(FromArguments),
    Instruction(Instruction),
}

pub fn parse(file: &[u8]) -> Result<Vec<Located<Entry>>> {
    let mut reader = statement::Reader::new(file)?;
    let mut entries = Vec::new();
    while let Some(statement) = reader.next_statement()? {
        let line = statement.line;
        limits::check(entries.len() + 1, limits::INSTRUCTIONS, "instructions")
            .map_err(|error| error.at(line))?;
        let value = instruction::parse(&statement).map_err(|error| error.at(line))?;
        // `RUN <<EOF` alone would say nothing in a log.
        let body = statement.here_documents.first().map_or("", |document| &document.body);
        let text = excerpt(&format!("{} {} {body}", statement.keyword, statement.arguments));
        entries.push(Located { line, text, value });
    }
    Ok(entries)
}
