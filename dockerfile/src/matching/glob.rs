//! The syntax of Go's `filepath.Match`, and the `**` that ignore files add to it.

use std::iter::Peekable;
use std::str::Chars;

use super::pattern::{Pattern, Token};
use crate::error::{excerpt, fail};
use crate::{Result, limits};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DoubleStar {
    IsAStar,
    CrossesDirectories,
}

pub fn compile(glob: &str, double_star: DoubleStar) -> Result<Pattern> {
    limits::check(glob.len(), limits::PATTERN_BYTES, "bytes in a pattern")?;
    let mut pattern = Pattern::default();
    let mut rest = glob.chars().peekable();
    while let Some(character) = rest.next() {
        match character {
            '*' if double_star == DoubleStar::CrossesDirectories
                && rest.next_if_eq(&'*').is_some() =>
            {
                rest.next_if_eq(&'/');
                let is_last = rest.peek().is_none();
                pattern.tokens.push(if is_last { Token::Anything } else { Token::Directories });
            }
            '*' => pattern.tokens.push(Token::WithinName),
            '?' => pattern.tokens.push(Token::Class { negated: true, ranges: Vec::new() }),
            '[' => match class(&mut rest) {
                Some(class) => pattern.tokens.push(class),
                None => fail!(
                    "the pattern `{}` has a malformed [class]; write one as [a-z], or a plain [ as [[]",
                    excerpt(glob)
                ),
            },
            '\\' => match rest.next() {
                Some(escaped) => pattern.push_character(escaped),
                None => fail!(
                    "the pattern `{}` ends in a backslash; separate directories with /",
                    excerpt(glob)
                ),
            },
            plain => pattern.push_character(plain),
        }
    }
    Ok(pattern)
}

/// Reads what follows a `[`. Only `^` negates: to Go, `!` is a member like any other.
fn class(rest: &mut Peekable<Chars<'_>>) -> Option<Token> {
    let member = |rest: &mut Peekable<Chars<'_>>| match rest.next()? {
        '-' | ']' => None,
        '\\' => rest.next(),
        plain => Some(plain),
    };
    let negated = rest.next_if_eq(&'^').is_some();
    let mut ranges = Vec::new();
    while ranges.is_empty() || rest.next_if_eq(&']').is_none() {
        let low = member(rest)?;
        let high = if rest.next_if_eq(&'-').is_some() { member(rest)? } else { low };
        ranges.push(low..=high);
    }
    Some(Token::Class { negated, ranges })
}
