//! The list that `dsec image pull --from-file` takes: `REF [NAME]` on each line.

use std::collections::HashMap;

/// An image that the list asks for.
#[derive(Debug, PartialEq, Eq)]
pub struct Wanted {
    pub line: usize,
    pub reference: String,
    pub name: Option<String>,
}

#[derive(Debug, Default)]
pub struct List {
    /// In the file's order, each once.
    pub images: Vec<Wanted>,
    /// Each one's number, and what is wrong with it.
    pub bad_lines: Vec<(usize, String)>,
}

pub fn parse(bytes: &[u8]) -> List {
    // This heeds a byte order mark, as on the UTF-16 that PowerShell writes.
    let text = encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n");
    let (mut list, mut first_uses) = (List::default(), HashMap::new());
    for (line, text) in (1..).zip(text.split(['\n', '\r'])) {
        let (reference, name) = match parse_line(text) {
            Ok(Some(words)) => words,
            Ok(None) => continue,
            Err(why) => {
                list.bad_lines.push((line, why));
                continue;
            }
        };
        let stored_as = name.unwrap_or(reference);
        let (first_line, first) = *first_uses.entry(plain(stored_as)).or_insert((line, reference));
        if first_line == line {
            let (reference, name) = (reference.to_owned(), name.map(str::to_owned));
            list.images.push(Wanted { line, reference, name });
        } else if plain(first) != plain(reference) {
            // It would be skipped as present, and the name would stand for the wrong image.
            let why =
                format!("line {first_line} gives the name {stored_as} to {first}; use another");
            list.bad_lines.push((line, why));
        }
    }
    list
}

fn parse_line(text: &str) -> Result<Option<(&str, Option<&str>)>, String> {
    // Files that were joined with `cat` have a byte order mark in the middle.
    let words = text.trim_start_matches('\u{feff}').split_whitespace();
    let words: Vec<_> = words.take_while(|word| !word.starts_with('#')).collect();
    if words.iter().any(|word| word.contains(|c: char| c.is_control() || c == '\u{fffd}')) {
        return Err("this is not text; save the list as UTF-8".to_owned());
    }
    match words[..] {
        [] => Ok(None),
        [reference] => Ok(Some((reference, None))),
        [reference, name] => Ok(Some((reference, Some(name)))),
        _ => Err(format!("it has {} words; write REF or REF NAME, or # before it", words.len())),
    }
}

/// `python` and `python:latest` are one image.
fn plain(name: &str) -> &str {
    name.strip_suffix(":latest").unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIST: &str = "# tasks\npython:3\n\n  ghcr.io/a/b:1\tb  # the second\n";

    #[test]
    fn a_list_reads_the_same_however_it_was_saved() {
        let expected = [
            Wanted { line: 2, reference: "python:3".into(), name: None },
            Wanted { line: 4, reference: "ghcr.io/a/b:1".into(), name: Some("b".into()) },
        ];
        let windows = format!("\u{feff}{}", LIST.replace('\n', "\r\n"));
        let files = [
            LIST.into(),
            LIST.replace('\n', "\r").into(),
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            windows.into_bytes(),
        ];
        for list in files.map(|bytes: Vec<u8>| parse(&bytes)) {
            assert_eq!(list.images, expected);
            assert_eq!(list.bad_lines, []);
        }
    }

    #[test]
    fn an_image_is_pulled_once_and_a_name_is_given_once() {
        let list = parse(b"a\na:latest\na x\nb x:latest\na x\n");
        assert_eq!(list.images.iter().map(|it| it.line).collect::<Vec<_>>(), [1, 3]);
        let why = "line 3 gives the name x:latest to a; use another";
        assert_eq!(list.bad_lines, [(4, why.to_owned())]);
    }

    #[test]
    fn a_bad_line_does_not_hide_those_after_it() {
        let list = parse(b"a b c\n\xff\nd\0\ne # caf\xe9");
        assert_eq!(list.bad_lines.iter().map(|it| it.0).collect::<Vec<_>>(), [1, 2, 3]);
        assert_eq!(list.images, [Wanted { line: 4, reference: "e".into(), name: None }]);
    }
}
