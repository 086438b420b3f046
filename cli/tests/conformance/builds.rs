//! Dockerfiles.

use std::process::Command;

use super::Suite;
use crate::support::process::Drive;

cases![
    a_build_runs_its_stages_and_repeats_only_what_has_changed,
    a_build_that_fails_names_its_line
];

const DOCKERFILE: &str = r#"
ARG BASE=busybox
FROM $BASE AS maker
ARG WORD=plain
COPY src/ /src/
RUN cat /src/*.txt >/made && echo $WORD >>/made && rm /bin/vi

FROM busybox
ENV GREETING="hello there"
USER app
WORKDIR /home/app/work
COPY --from=maker --chown=app:staff --chmod=640 /made result
COPY . /context
RUN echo "$GREETING from $(id -un)" >note
"#;

fn build(suite: &Suite, options: &str) -> Command {
    suite.dsec("image build", options)
}

fn a_build_runs_its_stages_and_repeats_only_what_has_changed(suite: &Suite) {
    let home = &suite.home;
    home.write(&[
        ("recipe/Dockerfile", DOCKERFILE),
        ("recipe/.dockerignore", "Dockerfile\n.dockerignore\n**/*.key\n"),
        ("recipe/src/a.txt", "a\n"),
        ("recipe/src/secret.key", ""),
    ]);
    let cached = |options: &str| {
        let log = build(suite, &format!("recipe -t built {options}")).finish().exits_with(0).stderr;
        log.matches("cached").count()
    };
    assert_eq!(cached("--build-arg WORD=given"), 0);
    let look = "pwd; cat result note; stat -c '%a %U:%G' result .; find /context -type f; ls /bin/vi; ls /src";
    let seen = suite.run("--image built", look).finish().exits_with(1).says(&["/src"]).text();
    let expected = "/home/app/work\na\ngiven\nhello there from app\n640 app:staff\n755 app:users\n\
                    /context/src/a.txt\n/bin/vi\n";
    assert_eq!(seen, expected);

    home.write(&[("recipe/src/secret.key", "changed"), ("recipe/src/a.txt", "a\n")]);
    assert_eq!(cached("--build-arg WORD=given"), 6);
    home.write(&[("recipe/extra", "")]);
    assert_eq!(cached("--build-arg WORD=given"), 4);
    assert!(!home.dsec("image ls").succeeds().contains("step"));
    home.dsec("image gc").succeeds();
    assert_eq!(cached("--target maker"), 0);
    assert_eq!(
        suite.run("--image built", "cat /made; ls /bin/vi || true").succeeds(),
        "a\nplain\n"
    );
}

fn a_build_that_fails_names_its_line(suite: &Suite) {
    let home = &suite.home;
    let fails = |text: &str, phrases: &[&str]| {
        home.write(&[("failing/Dockerfile", &format!("FROM busybox\n\n{text}\n"))]);
        build(suite, "failing -t unbuilt").finish().exits_with(125).says(&["line 3"]).says(phrases);
    };
    fails("RUN echo it broke; exit 7", &["exit 7", "it broke"]);
    fails("ONBUILD RUN true", &["ONBUILD"]);
    fails("RUN --mount=type=ssh true", &["--mount"]);
    home.write(&[("failing/home", "")]);
    fails("COPY . /", &["replace the directory", "/home"]);
    fails("COPY absent /", &["absent"]);
    fails("COPY --chown=nobody Dockerfile /", &["nobody", "/etc/passwd"]);
    std::os::unix::fs::symlink("/etc/passwd", home.scratch("failing/outside")).unwrap();
    fails("COPY outside ../../etc/passwd /stolen/", &["outside"]);
    assert!(!home.dsec("image ls").succeeds().contains("unbuilt"));
}
