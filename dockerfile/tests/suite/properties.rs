//! What holds for any input, tried on seeded random ones.

use dsec_dockerfile::{Action, Ignore, Wildcard};
use fastrand::Rng;

use crate::{IGNORE, SWE, TERMINAL, try_build};

fn mutated(rng: &mut Rng, sample: &str) -> Vec<u8> {
    let pieces: Vec<_> =
        "\n|\\\n|\r| |\u{a0}|é|\"|'|\\|$|${|}|${PYTHON|%*|#?|//|:-|<<|<<-E|[|]|--|=|*|..|!|FROM "
            .split('|')
            .collect();
    let mut file = sample.as_bytes().to_vec();
    for _ in 0..rng.usize(1..5) {
        let start = rng.usize(..=file.len());
        let end = (start + rng.usize(..4)).min(file.len());
        file.splice(start..end, rng.choice(&pieces).unwrap().bytes());
    }
    file
}

fn joined(rng: &mut Rng, pieces: &[&str], most: usize) -> String {
    (0..rng.usize(1..=most)).map(|_| *rng.choice(pieces).unwrap()).collect()
}

#[test]
fn a_damaged_dockerfile_gives_sound_steps_or_an_error_with_a_line() {
    let mut rng = Rng::with_seed(1);
    for sample in [SWE, TERMINAL].repeat(5000) {
        match try_build(mutated(&mut rng, sample), &[]) {
            Err(error) => assert!(error.line.is_some() || error.message.contains("no FROM")),
            Ok((steps, _)) => {
                for step in steps {
                    assert!(!step.text.contains(char::is_control));
                    let path = match step.action {
                        Action::Run { workdir: path, .. } | Action::MakeDirectory { path, .. } => {
                            path
                        }
                        Action::Copy(transfer) => transfer.destination,
                    };
                    assert!(path.starts_with('/') && !path.split('/').any(|name| name == ".."));
                }
            }
        }
    }
}

#[test]
fn a_damaged_ignore_file_gives_rules_or_an_error_with_a_line() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..5000 {
        let path = mutated(&mut rng, "docs/café/a.txt");
        match Ignore::parse(&mutated(&mut rng, IGNORE)) {
            Ok(ignore) => drop((ignore.excludes(&path), ignore.may_include_below(&path))),
            Err(error) => assert!(error.line.is_some()),
        }
    }
}

#[test]
fn skipping_a_directory_never_loses_a_file_that_is_kept() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..20_000 {
        let mut rule =
            |start| format!("{start}{}", joined(&mut rng, &["a", "b", "/", "*", "**", "?"], 5));
        let rules = [rule(""), rule("!"), rule(""), rule("!")];
        let ignore = Ignore::from_patterns(rules.iter().map(String::as_str)).unwrap();
        let path = joined(&mut rng, &["a/", "b/", "ab/"], 3) + &joined(&mut rng, &["a", "b"], 2);
        if !ignore.excludes(path.as_bytes()) {
            for (end, _) in path.match_indices('/') {
                assert!(ignore.may_include_below(&path.as_bytes()[..end]), "{rules:?} on {path}");
            }
        }
    }
}

#[test]
fn a_wildcard_agrees_with_trying_every_way() {
    fn matches(glob: &[char], name: &[char]) -> bool {
        match (glob, name) {
            ([], _) => name.is_empty(),
            (['*', glob @ ..], _) => (0..=name.len()).any(|skip| matches(glob, &name[skip..])),
            ([wanted, glob @ ..], [found, name @ ..]) => {
                (*wanted == '?' || wanted == found) && matches(glob, name)
            }
            _ => false,
        }
    }
    let mut rng = Rng::with_seed(4);
    for _ in 0..20_000 {
        let glob = joined(&mut rng, &["a", "é", "*", "?"], 6);
        let name = joined(&mut rng, &["a", "é"], 6);
        if let Some(wildcard) = Wildcard::new(&glob).unwrap() {
            let expected = matches(&Vec::from_iter(glob.chars()), &Vec::from_iter(name.chars()));
            assert_eq!(wildcard.matches(name.as_bytes()), expected, "{glob} on {name}");
        }
    }
}
