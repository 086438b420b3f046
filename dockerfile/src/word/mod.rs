//! Text with quotes, escapes and variables. It is parsed with the rest of the file, so that its
//! faults show before anything runs, and expanded once the base image's variables are known.

mod expand;
mod parse;
mod variables;

pub use variables::Variables;

#[derive(Clone, Debug, Default)]
pub struct Word(Vec<Part>);

#[derive(Clone, Debug)]
enum Part {
    Text(String),
    Variable { name: String, modifier: Option<Box<Modifier>> },
}

#[derive(Clone, Debug)]
enum Modifier {
    /// `${V-word}`. In this and the next two, a `:` makes an empty value count as unset.
    Default { colon: bool, word: Word },
    /// `${V+word}`
    Alternative { colon: bool, word: Word },
    /// `${V?message}`
    Required { colon: bool, message: Word },
    /// `${V#pattern}` and `${V##pattern}`
    TrimStart { longest: bool, pattern: Word },
    /// `${V%pattern}` and `${V%%pattern}`
    TrimEnd { longest: bool, pattern: Word },
    /// `${V/pattern/replacement}` and `${V//pattern/replacement}`
    Replace { all: bool, pattern: Word, replacement: Word },
}

impl Word {
    /// A word that expands to exactly `text`.
    pub fn verbatim(text: String) -> Self {
        Self(vec![Part::Text(text)])
    }

    /// The value, if no variable has a part in it.
    pub fn constant(&self) -> Option<&str> {
        match self.0.as_slice() {
            [] => Some(""),
            [Part::Text(text)] => Some(text),
            _ => None,
        }
    }

    /// The text before the first variable.
    pub fn constant_start(&self) -> &str {
        match self.0.first() {
            Some(Part::Text(text)) => text,
            _ => "",
        }
    }

    fn push(&mut self, character: char) {
        match self.0.last_mut() {
            Some(Part::Text(text)) => text.push(character),
            _ => self.0.push(Part::Text(character.into())),
        }
    }
}
