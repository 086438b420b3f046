//! Reads a [`Word`] by Docker's rules, which are a small part of the shell's.

use std::iter::Peekable;
use std::str::Chars;

use super::{Modifier, Part, Word};
use crate::error::{excerpt, fail};
use crate::{Error, Result, limits};

impl Word {
    pub fn parse(text: &str, escape: char) -> Result<Self> {
        Parser { rest: text.chars().peekable(), escape, has_quotes: true, depth: 0 }
            .until(None, Escapes::Remove)
            .map_err(|error| Error::new(format!("in `{}`, {error}", excerpt(text))))
    }

    /// In a here-document, quotes are plain text and the escape directive does not apply.
    pub fn parse_here_document(text: &str) -> Result<Self> {
        Parser { rest: text.chars().peekable(), escape: '\\', has_quotes: false, depth: 0 }
            .until(None, Escapes::Remove)
            .map_err(|error| {
                Error::new(format!(
                    "in the here-document, {error}, or quote its name, as in <<'EOF', to copy it as it is"
                ))
            })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Escapes {
    Remove,
    /// A pattern has to tell `\*` from `*` later.
    Keep,
}

struct Parser<'a> {
    rest: Peekable<Chars<'a>>,
    escape: char,
    has_quotes: bool,
    depth: usize,
}

impl Parser<'_> {
    fn until(&mut self, end: Option<char>, escapes: Escapes) -> Result<Word> {
        let mut word = Word::default();
        while let Some(character) = self.rest.next() {
            match character {
                _ if Some(character) == end => return Ok(word),
                '$' => self.variable(&mut word)?,
                '\'' if self.has_quotes => self.single_quoted(&mut word)?,
                '"' if self.has_quotes => self.double_quoted(&mut word)?,
                _ if character == self.escape => {
                    if escapes == Escapes::Keep {
                        word.push('\\');
                    }
                    if let Some(escaped) = self.rest.next() {
                        word.push(escaped);
                    }
                }
                plain => word.push(plain),
            }
        }
        match end {
            Some(end) => fail!("a ${{ lacks its {end}; add it"),
            None => Ok(word),
        }
    }

    fn single_quoted(&mut self, word: &mut Word) -> Result<()> {
        loop {
            match self.rest.next() {
                Some('\'') => return Ok(()),
                Some(plain) => word.push(plain),
                None => fail!("a ' is not closed; close it, or write {}'", self.escape),
            }
        }
    }

    fn double_quoted(&mut self, word: &mut Word) -> Result<()> {
        let escape = self.escape;
        loop {
            match self.rest.next() {
                Some('"') => return Ok(()),
                Some('$') => self.variable(word)?,
                Some(character) if character == escape => {
                    let escaped = self.rest.next_if(|next| ['"', '$', escape].contains(next));
                    word.push(escaped.unwrap_or(escape));
                }
                Some(plain) => word.push(plain),
                None => fail!("a \" is not closed; close it, or write {escape}\""),
            }
        }
    }

    /// Reads what follows a `$`.
    fn variable(&mut self, word: &mut Word) -> Result<()> {
        let is_braced = self.take('{');
        let name = self.name();
        match (name.is_empty(), is_braced) {
            (true, true) => fail!("a ${{ has no name after it; write ${{NAME}}"),
            (true, false) => word.push('$'),
            (false, _) => {
                let is_modified = is_braced && !self.take('}');
                let modifier = if is_modified { Some(Box::new(self.modifier()?)) } else { None };
                word.0.push(Part::Variable { name, modifier });
            }
        }
        Ok(())
    }

    fn name(&mut self) -> String {
        // The shell's own parameters are never set here, so they expand to nothing.
        if let Some(special) = self.rest.next_if(|&next| "@*#?-$!".contains(next)) {
            return special.into();
        }
        let is_number = self.rest.peek().is_some_and(char::is_ascii_digit);
        let belongs = |next: &char| {
            if is_number { next.is_ascii_digit() } else { next.is_alphanumeric() || *next == '_' }
        };
        std::iter::from_fn(|| self.rest.next_if(belongs)).collect()
    }

    /// Reads from the end of a name through the closing brace.
    fn modifier(&mut self) -> Result<Modifier> {
        let colon = self.take(':');
        Ok(match self.rest.next() {
            Some('-') => Modifier::Default { colon, word: self.nested('}', Escapes::Remove)? },
            Some('+') => Modifier::Alternative { colon, word: self.nested('}', Escapes::Remove)? },
            Some('?') => Modifier::Required { colon, message: self.nested('}', Escapes::Remove)? },
            Some('#') if !colon => Modifier::TrimStart {
                longest: self.take('#'),
                pattern: self.nested('}', Escapes::Keep)?,
            },
            Some('%') if !colon => Modifier::TrimEnd {
                longest: self.take('%'),
                pattern: self.nested('}', Escapes::Keep)?,
            },
            Some('/') if !colon => Modifier::Replace {
                all: self.take('/'),
                pattern: self.nested('/', Escapes::Keep)?,
                replacement: self.nested('}', Escapes::Remove)?,
            },
            Some(other) => fail!(
                "the modifier `{}{}` is not supported; use one of :- - :+ + :? ? # ## % %% / //",
                if colon { ":" } else { "" },
                other.escape_debug()
            ),
            None => fail!("a ${{ lacks its }}; add it"),
        })
    }

    fn nested(&mut self, end: char, escapes: Escapes) -> Result<Word> {
        self.depth += 1;
        limits::check(self.depth, limits::NESTING, "levels of nested variables")?;
        let word = self.until(Some(end), escapes);
        self.depth -= 1;
        word
    }

    fn take(&mut self, wanted: char) -> bool {
        self.rest.next_if_eq(&wanted).is_some()
    }
}
