//! The matcher. It carries the set of places that the tokens so far can reach, so its time is at
//! most the pattern's length times the text's.

use std::ops::RangeInclusive;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Token {
    Literal(String),
    /// One character of a name.
    Class {
        negated: bool,
        ranges: Vec<RangeInclusive<char>>,
    },
    /// One character, even a `/`.
    AnyCharacter,
    /// Any text without a `/`.
    WithinName,
    /// Any text.
    Anything,
    /// Nothing, or any text that ends in `/`.
    Directories,
}

#[derive(Clone, Debug, Default)]
pub struct Pattern {
    pub tokens: Vec<Token>,
}

impl Pattern {
    pub fn push_character(&mut self, character: char) {
        match self.tokens.last_mut() {
            Some(Token::Literal(literal)) => literal.push(character),
            _ => self.tokens.push(Token::Literal(character.into())),
        }
    }

    /// The lengths of the starts of `text` that match, in ascending order.
    pub fn ends(&self, text: &[u8]) -> Vec<usize> {
        let mut places = vec![0];
        for token in &self.tokens {
            if places.is_empty() {
                break;
            }
            places = token.advance(text, &places);
        }
        places
    }

    /// Whether something longer that starts with `text` could match.
    pub fn may_match_beyond(&self, text: &[u8]) -> bool {
        let mut places = vec![0];
        for token in &self.tokens {
            let runs_past_the_end = |&place: &usize| match token {
                Token::Literal(literal) => literal.as_bytes().starts_with(&text[place..]),
                Token::Anything | Token::Directories => true,
                _ => place == text.len(),
            };
            if places.iter().any(runs_past_the_end) {
                return true;
            }
            places = token.advance(text, &places);
        }
        false
    }
}

impl Token {
    /// Where this token can end if it starts at one of `places`. Both lists ascend.
    fn advance(&self, text: &[u8], places: &[usize]) -> Vec<usize> {
        let one_character = |accepts: &dyn Fn(char) -> bool| {
            let step = |&place: &usize| {
                let (character, bytes) = first_character(&text[place..])?;
                accepts(character).then_some(place + bytes)
            };
            places.iter().filter_map(step).collect()
        };
        match self {
            Self::Literal(literal) => places
                .iter()
                .filter(|&&place| text[place..].starts_with(literal.as_bytes()))
                .map(|place| place + literal.len())
                .collect(),
            Self::Class { negated, ranges } => one_character(&|character| {
                character != '/'
                    && ranges.iter().any(|range| range.contains(&character)) != *negated
            }),
            Self::AnyCharacter => one_character(&|_| true),
            Self::WithinName => spread(text, places, |character| character != '/'),
            Self::Anything => spread(text, places, |_| true),
            Self::Directories => {
                let mut reached = spread(text, places, |_| true);
                reached.retain(|&end| {
                    text[..end].ends_with(b"/") || places.binary_search(&end).is_ok()
                });
                reached
            }
        }
    }
}

/// Every place that a run of accepted characters reaches from one of `places`.
fn spread(text: &[u8], places: &[usize], accepts: impl Fn(char) -> bool) -> Vec<usize> {
    let mut reached = Vec::new();
    for mut place in places.iter().copied() {
        if reached.last().is_some_and(|&last| place <= last) {
            continue;
        }
        reached.push(place);
        while let Some((character, bytes)) = first_character(&text[place..])
            && accepts(character)
        {
            place += bytes;
            reached.push(place);
        }
    }
    reached
}

/// A character and its length. As in Go, a byte that is not UTF-8 counts as one character.
fn first_character(text: &[u8]) -> Option<(char, usize)> {
    let first = *text.first()?;
    if first.is_ascii() {
        return Some((first.into(), 1));
    }
    let valid = text[..text.len().min(4)].utf8_chunks().next()?.valid();
    Some(valid.chars().next().map_or((char::REPLACEMENT_CHARACTER, 1), |c| (c, c.len_utf8())))
}
