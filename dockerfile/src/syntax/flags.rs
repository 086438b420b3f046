//! The `--name=value` words at the start of an instruction.

use std::collections::BTreeMap;

use super::split;
use crate::Result;
use crate::error::{excerpt, fail};
use crate::word::Word;

/// An instruction takes the flags that it knows. Any that are left are errors.
pub struct Flags<'a> {
    values: BTreeMap<&'a str, Option<&'a str>>,
    escape: char,
}

impl<'a> Flags<'a> {
    /// The flags, and the arguments after them.
    pub fn split(mut arguments: &'a str, escape: char) -> Result<(Self, &'a str)> {
        let mut values = BTreeMap::new();
        while let Some((word, rest)) = split::first_word(arguments, escape)
            && let Some(flag) = word.strip_prefix("--")
        {
            arguments = rest;
            if flag.is_empty() {
                break;
            }
            let (name, value) = flag.split_once('=').map_or((flag, None), |(n, v)| (n, Some(v)));
            // These two may repeat, and deserve the error that says that they are not supported.
            if values.insert(name, value).is_some() && !matches!(name, "mount" | "exclude") {
                fail!("--{} is given twice; remove one", excerpt(name));
            }
        }
        Ok((Self { values, escape }, arguments))
    }

    pub fn take(&mut self, name: &str) -> Result<Option<Word>> {
        match self.values.remove(name) {
            None => Ok(None),
            Some(None) => fail!("--{name} has no value; write it as --{name}=VALUE"),
            Some(Some(value)) => Word::parse(value, self.escape).map(Some),
        }
    }

    /// Accepts a switch that makes no difference here.
    pub fn ignore_switch(&mut self, name: &str) -> Result<()> {
        match self.values.remove(name).flatten().map(str::to_ascii_lowercase).as_deref() {
            None | Some("true" | "false") => Ok(()),
            Some(other) => fail!("--{name} cannot be `{}`; use true or false", excerpt(other)),
        }
    }

    pub fn refuse_the_rest(self, keyword: &str) -> Result<()> {
        let Some(name) = self.values.into_keys().next() else { return Ok(()) };
        let cure = match (keyword, name) {
            ("RUN", "mount") => "remove it if it is a cache, or else COPY the files in",
            ("RUN", "security") => "remove it, as every step runs in the same kind of sandbox",
            ("ADD", "from") => "use COPY --from",
            ("ADD", "checksum" | "keep-git-dir") => "fetch the source in a RUN step",
            ("ADD", "unpack") => "use ADD to unpack a local tar, and COPY to keep it whole",
            ("ADD" | "COPY", "exclude") => "list the files in .dockerignore",
            ("ADD" | "COPY", "parents") => "copy each directory to its own destination",
            ("CMD" | "ENTRYPOINT", _) => "if it is an argument, use the form [\"--flag\"]",
            _ => "check its spelling, or remove it",
        };
        fail!("{keyword} --{} is not supported; {cure}", excerpt(name))
    }
}
