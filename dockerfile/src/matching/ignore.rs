//! The rules of a .dockerignore file.

use memchr::memmem::Finder;

use super::glob::{self, DoubleStar};
use super::pattern::{Pattern, Token};
use crate::error::fail;
use crate::{Result, limits, lines, path};

/// Which files of a build context are left out, as Docker decides it: the last rule that matches a
/// path or one of its parents wins. Paths are relative to the context, without a leading `/`.
#[derive(Clone, Debug, Default)]
pub struct Ignore {
    rules: Vec<Rule>,
}

impl Ignore {
    /// Reads a .dockerignore file.
    pub fn parse(file: &[u8]) -> Result<Self> {
        let mut ignore = Self::default();
        for line in lines::split(file)? {
            // A `#` after a space starts a pattern, not a comment.
            if !line.lossy().starts_with('#') {
                ignore.add(line.text()?).map_err(|error| error.at(line.number))?;
            }
        }
        Ok(ignore)
    }

    /// Takes each pattern as a line of such a file, except that none is a comment.
    pub fn from_patterns<'a>(patterns: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let mut ignore = Self::default();
        patterns.into_iter().try_for_each(|pattern| ignore.add(pattern))?;
        Ok(ignore)
    }

    /// Whether `path` is left out. The context itself, the empty path, never is.
    pub fn excludes(&self, path: &[u8]) -> bool {
        let last = self.rules.iter().rev().find(|rule| rule.covers(path));
        last.is_some_and(|rule| !rule.is_exception)
    }

    /// Whether anything inside `directory` could be kept. If not, there is no need to read it.
    pub fn may_include_below(&self, directory: &[u8]) -> bool {
        let inside = [directory, b"/"].concat();
        for rule in self.rules.iter().rev() {
            if rule.covers(directory) {
                return rule.is_exception;
            }
            if rule.is_exception && rule.pattern.may_match_beyond(&inside) {
                return true;
            }
        }
        true
    }

    fn add(&mut self, line: &str) -> Result<()> {
        let (is_exception, glob) = match line.trim().strip_prefix('!') {
            Some("") => fail!("`!` has no pattern after it; name what to keep, or remove it"),
            Some(rest) => (true, rest.trim_start()),
            None => (false, line.trim()),
        };
        let glob = path::clean(glob);
        if !glob.is_empty() {
            self.rules.push(Rule::new(&glob, is_exception)?);
        }
        limits::check(self.rules.len(), limits::IGNORE_RULES, "ignore rules")
    }
}

#[derive(Clone, Debug)]
struct Rule {
    is_exception: bool,
    pattern: Pattern,
    /// The pattern's longest literal. Nearly every path lacks it, which is quick to see.
    required: Finder<'static>,
}

impl Rule {
    fn new(glob: &str, is_exception: bool) -> Result<Self> {
        let mut pattern = glob::compile(glob, DoubleStar::CrossesDirectories)?;
        // Docker reads `**.log` as "ends in .log", but only if nothing else in it is a wildcard.
        if let [first @ Token::Directories, Token::Literal(_)] = pattern.tokens.as_mut_slice()
            && !glob.starts_with("**/")
        {
            *first = Token::Anything;
        }
        let literals = pattern.tokens.iter().filter_map(|token| match token {
            Token::Literal(literal) => Some(literal.as_str()),
            _ => None,
        });
        let longest = literals.max_by_key(|literal| literal.len()).unwrap_or_default();
        let required = Finder::new(longest).into_owned();
        Ok(Self { is_exception, pattern, required })
    }

    /// Whether the rule matches `path` or one of its parents.
    fn covers(&self, path: &[u8]) -> bool {
        let is_candidate = match self.pattern.tokens.first() {
            Some(Token::Literal(start)) => path.starts_with(start.as_bytes()),
            _ => !path.is_empty() && self.required.find(path).is_some(),
        };
        let ends_a_name = |&end: &usize| matches!(path.get(end), None | Some(b'/'));
        is_candidate && self.pattern.ends(path).iter().any(ends_a_name)
    }
}
