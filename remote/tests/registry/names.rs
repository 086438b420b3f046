//! The grammar of references.

use dsec_remote::{Error, Reference};

use crate::digest_of;
use crate::support::assert_fails;

#[test]
fn a_name_gets_dockers_defaults() {
    for (text, default, full) in [
        ("python", "docker.io", "docker.io/library/python:latest"),
        ("python:3.13", "docker.io", "docker.io/library/python:3.13"),
        ("docker://team/a__b.c--d:_V1", "docker.io", "docker.io/team/a__b.c--d:_V1"),
        ("index.docker.io/python", "", "docker.io/library/python:latest"),
        ("python", "mirror:5000", "mirror:5000/python:latest"),
        ("python", "mirror.example/hub/", "mirror.example/hub/python:latest"),
        ("localhost/a", "docker.io", "localhost/a:latest"),
        ("localhost:5000", "docker.io", "docker.io/library/localhost:5000"),
        ("[::1]:5000/a/b:c", "", "[::1]:5000/a/b:c"),
    ] {
        assert_eq!(Reference::parse(text, default).unwrap().to_string(), full);
    }
}

#[test]
fn a_digest_comes_before_a_tag() {
    let digest = digest_of(b"");
    for text in [format!("a.example/b@{digest}"), format!("a.example/b:c@{digest}")] {
        let reference = Reference::parse(&text, "").unwrap();
        assert_eq!((reference.version(), reference.digest()), (&*digest, Some(&*digest)));
        assert_eq!(reference.to_string(), text);
    }
    let tagged = Reference::parse("a.example/b:c", "").unwrap();
    assert_eq!((tagged.version(), tagged.digest()), ("c", None));
}

#[test]
fn a_host_has_a_dot_or_a_port_or_is_localhost() {
    for text in ["a.example/b", "a:1/b", "localhost/b", "docker://a.example/b"] {
        assert!(Reference::names_registry(text), "{text}");
    }
    for text in ["python:3.13", "team/a.b", "a.example", "./image.tar", "../image", "/srv/image"] {
        assert!(!Reference::names_registry(text), "{text}");
    }
}

#[test]
fn a_bad_name_is_refused_with_an_example() {
    let long = "a".repeat(256);
    for text in [
        "",
        "Python",
        "a/",
        "a//b",
        "a/../b",
        "a___b",
        "a.-b",
        "-a",
        "a:",
        "a:-b",
        "a:b:c",
        "a b",
        "a?b",
        "é",
        "a@sha256:12",
        "a@",
        "a.example:70000/b",
        "https://a.example/b",
        "user:sesame@a.example/b",
        &long,
    ] {
        assert_fails(
            Reference::parse(text, "docker.io"),
            Error::Invalid,
            &["registry.example.com/"],
        );
    }
    assert_fails(Reference::parse("python", ""), Error::Invalid, &["names no registry"]);
}
