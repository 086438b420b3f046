//! The patterns in `${V#x}`, `${V%x}` and `${V/x/y}`, which know only `*`, `?` and `\`.

use std::ops::Range;

use super::pattern::{Pattern, Token};

pub struct Substring(Pattern);

impl Substring {
    pub fn new(text: &str) -> Self {
        let mut pattern = Pattern::default();
        let mut rest = text.chars();
        while let Some(character) = rest.next() {
            match character {
                '*' => pattern.tokens.push(Token::Anything),
                '?' => pattern.tokens.push(Token::AnyCharacter),
                '\\' => pattern.push_character(rest.next().unwrap_or('\\')),
                plain => pattern.push_character(plain),
            }
        }
        Self(pattern)
    }

    /// A bound on the comparisons that it takes to try every start in `value`.
    pub fn cost(&self, value: &str) -> usize {
        let length = |token: &Token| match token {
            Token::Literal(literal) => literal.len(),
            _ => 1,
        };
        let places = if self.0.tokens.contains(&Token::Anything) { value.len() } else { 1 };
        let per_place: usize = self.0.tokens.iter().map(length).sum();
        value.len().saturating_mul(places).saturating_mul(per_place)
    }

    pub fn trim_start<'a>(&self, value: &'a str, longest: bool) -> &'a str {
        let ends = self.0.ends(value.as_bytes());
        let end = if longest { ends.last() } else { ends.first() };
        end.map_or(value, |&end| &value[end..])
    }

    pub fn trim_end<'a>(&self, value: &'a str, longest: bool) -> &'a str {
        let mut starts = (0..=value.len()).filter(|&start| {
            value.is_char_boundary(start) && self.longest_at(value, start) == Some(value.len())
        });
        let start = if longest { starts.next() } else { starts.next_back() };
        start.map_or(value, |start| &value[..start])
    }

    /// The leftmost, longest match that starts at `from` or later and is not empty.
    pub fn find(&self, value: &str, from: usize) -> Option<Range<usize>> {
        (from..value.len())
            .filter(|&start| value.is_char_boundary(start))
            .filter_map(|start| Some(start..self.longest_at(value, start)?))
            .find(|found| !found.is_empty())
    }

    fn longest_at(&self, value: &str, start: usize) -> Option<usize> {
        self.0.ends(&value.as_bytes()[start..]).last().map(|length| start + length)
    }
}
