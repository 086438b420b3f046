//! Ignore rules and wildcards.

use dsec_dockerfile::{Ignore, Wildcard};

use crate::IGNORE;

#[test]
fn a_rule_matches_as_in_docker() {
    for (rule, excluded, kept) in [
        ("a", "a a/b/c", "ab b/a"),
        ("/a/./x/../b/", "a/b a/b/c", "a a/x"),
        ("*.log", "a.log .log a.log/b", "a/b.log a.logs"),
        ("*/temp*", "a/temp a/temp.txt/b", "temp a/b/temp"),
        ("temp?", "tempa tempé", "temp temp/a tempab"),
        ("**", "a a/b", ""),
        ("**/a", "a b/a b/c/a/d", "ba b/ca"),
        ("a/**", "a/b a/b/c", "a ab"),
        ("a/**/b", "a/b a/x/y/b", "a/xb ab"),
        ("**/*.go", "a.go a/b/c.go", "a.goo"),
        ("**.go", "a.go a/b/c.go", "a.goo"),
        ("a**", "a ab/c", "ba"),
        ("[a-cé]x", "bx éx", "dx"),
        ("[^a]x", "bx", "ax"),
        ("[!a]x", "!x ax", "bx"),
        (r"\*", "*", "a"),
        ("{a,b}+(c)", "{a,b}+(c)", "a"),
        (" #a ", "#a", "a"),
        ("#a", "", "#a"),
        (".", "", "a .a"),
    ] {
        let ignore = Ignore::parse(rule.as_bytes()).unwrap();
        for (paths, expected) in [(excluded, true), (kept, false)] {
            for path in paths.split_whitespace() {
                assert_eq!(ignore.excludes(path.as_bytes()), expected, "{rule} on {path}");
            }
        }
        assert!(!ignore.excludes(b""));
    }
}

#[test]
fn the_last_rule_that_matches_wins_however_the_file_was_saved() {
    for file in [IGNORE.into(), format!("\u{feff}{}", IGNORE.replace('\n', " \r\n"))] {
        let ignore = Ignore::parse(file.as_bytes()).unwrap();
        for path in ["a/b.pyc", "target/x", "NEWS.md", "README-secret.md", "docs/café/a.png"] {
            assert!(ignore.excludes(path.as_bytes()), "{path}");
        }
        for path in ["a/b.py", "a/target", "README.md", "docs/café/a.txt"] {
            assert!(!ignore.excludes(path.as_bytes()), "{path}");
        }
    }
}

#[test]
fn a_directory_is_read_only_if_an_exception_could_match_inside() {
    let ignore = Ignore::parse(IGNORE.as_bytes()).unwrap();
    for (directory, expected) in
        [("docs", true), ("docs/café", true), ("docs/caf", false), ("target", false), ("src", true)]
    {
        assert_eq!(ignore.may_include_below(directory.as_bytes()), expected, "{directory}");
    }
    let overruled = Ignore::from_patterns(["*", "!**/*.rs", "target"]).unwrap();
    assert!(overruled.may_include_below(b"src") && !overruled.may_include_below(b"target"));
}

#[test]
fn a_bad_rule_is_an_error_with_its_line() {
    for rule in ["!", "[", "[]", "[a-]", "a\\"] {
        assert_eq!(Ignore::parse(format!("a\n\n{rule}").as_bytes()).unwrap_err().line, Some(3));
    }
}

#[test]
fn a_wildcard_matches_a_whole_name_in_any_encoding() {
    let matches = |glob, name: &[u8]| Wildcard::new(glob).unwrap().unwrap().matches(name);
    assert!(Wildcard::new("a.txt").unwrap().is_none());
    assert!(matches("*", b".hidden") && matches("a**b", b"axb") && matches("a[[]0]", b"a[0]"));
    assert!(matches("caf?", b"caf\xe9") && matches("caf?", "café".as_bytes()));
    assert!(!matches("caf??", "café".as_bytes()) && !matches("*.c", b"a.cc"));
}

#[test]
fn many_stars_do_not_take_exponential_time() {
    let ignore = Ignore::from_patterns([&*("**/*a".repeat(200) + "[b]")]).unwrap();
    assert!(!ignore.excludes("aaaaaaa/".repeat(500).as_bytes()));
}
