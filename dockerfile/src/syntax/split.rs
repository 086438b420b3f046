//! Cuts an instruction's arguments apart, and leaves their quotes and escapes in place.

use serde_json::Value;

use crate::Result;
use crate::error::fail;

/// The first word and what follows it. Spaces that are quoted or escaped do not end a word.
pub fn first_word(text: &str, escape: char) -> Option<(&str, &str)> {
    let text = text.trim_start();
    let mut quote = None;
    let mut characters = text.char_indices();
    while let Some((index, character)) = characters.next() {
        match (quote, character) {
            (None, _) if character.is_whitespace() => {
                return Some((&text[..index], text[index..].trim_start()));
            }
            (None, '\'' | '"') => quote = Some(character),
            (Some(open), _) if character == open => quote = None,
            (None | Some('"'), _) if character == escape => drop(characters.next()),
            _ => {}
        }
    }
    (!text.is_empty()).then_some((text, ""))
}

pub fn words(mut text: &str, escape: char) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let (word, rest) = first_word(text, escape)?;
        text = rest;
        Some(word)
    })
}

/// The exec form. Anything that is not a JSON array is the shell form, such as `[ -e x ]`.
pub fn json_array(text: &str) -> Result<Option<Vec<String>>> {
    let Ok(values) = serde_json::from_str::<Vec<Value>>(text) else { return Ok(None) };
    let string = |value| match value {
        Value::String(text) if text.contains('\0') => {
            fail!("the JSON array holds a NUL character; remove it")
        }
        Value::String(text) => Ok(text),
        _ => fail!("the JSON array may hold only strings; put each element in double quotes"),
    };
    values.into_iter().map(string).collect::<Result<_>>().map(Some)
}
