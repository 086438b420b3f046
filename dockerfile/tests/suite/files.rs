//! Whole files, as people write and save them.

use dsec_dockerfile::{Action, Config, Item, Source, Transfer, plan};
use serde_json::json;

use crate::{SWE, TERMINAL, argv, env, last_action, map, try_build};

#[test]
fn a_swe_bench_environment_becomes_its_steps() {
    let (steps, config) = try_build(SWE, &[]).unwrap();
    assert_eq!(steps.iter().map(|step| step.line).collect::<Vec<_>>(), [8, 16, 17, 18, 19]);
    let install = "apt update && apt install -y git build-essential && rm -rf /var/lib/apt/lists/*";
    assert_eq!(argv(&steps[0].action), ["/bin/sh", "-c", install]);
    assert_eq!(steps[0].text, format!("RUN {install}"));
    assert_eq!(env(&steps[0].action)["DEBIAN_FRONTEND"], "noninteractive");
    assert_eq!(argv(&steps[2].action)[2], r"sed -i -e 's/\r$//' /root/setup_env.sh");
    assert_eq!(steps[4].action, Action::MakeDirectory { path: "/testbed".into(), user: None });
    assert_eq!(config.env, ["PATH=/opt/miniconda3/bin:/bin", "LANG=C", "TZ=Etc/UTC"]);
    assert_eq!(config.cmd, ["bash"]);
}

#[test]
fn a_terminal_bench_task_becomes_its_steps_and_configuration() {
    let plan = plan(TERMINAL.as_bytes(), &map(&[("PYTHON", "3.12")]), None).unwrap();
    let bases: Vec<_> = plan.stages.iter().map(|stage| stage.base.clone()).collect();
    assert_eq!(bases, ["golang:1.24", "python:3.12-slim"].map(|name| Source::Image(name.into())));
    assert_eq!(plan.warnings, ["line 32: HEALTHCHECK has no effect"]);

    let (steps, config) = try_build(TERMINAL, &[]).unwrap();
    let check = Transfer {
        from: Some(Source::Stage(0)),
        items: vec![Item::Path("/out/check".into())],
        destination: "/usr/local/bin/check".into(),
        owner: None,
        mode: Some(0o755),
        unpacks: false,
    };
    assert_eq!(steps[1].action, Action::Copy(check));
    assert!(
        argv(&steps[2].action)[4]
            .ends_with("Dockerfile's.\nfrom os import environ\n\nprint(\"$HOME\")\nEOF")
    );
    assert_eq!(
        json!(steps[5].action),
        json!({"Copy": {"from": null, "items": [{"Path": "data.tar.gz"}], "destination": "/app/data",
            "owner": "agent", "mode": null, "unpacks": true}})
    );
    assert_eq!(
        json!(config),
        json!({"env": ["PATH=/bin", "LANG=C"], "user": "agent:agent", "workdir": "/app",
            "entrypoint": [], "cmd": ["python", "run.py"], "shell": ["/bin/bash", "-o", "pipefail", "-c"],
            "labels": {"org.example.task": "repair the café's log", "version": "1"},
            "ports": ["53/udp", "8000/tcp"], "volumes": ["/logs"], "stop_signal": "SIGINT"})
    );
}

#[test]
fn an_empty_configuration_leaves_out_its_optional_parts() {
    let stored = json!({"env": [], "user": null, "workdir": null, "entrypoint": [], "cmd": []});
    assert_eq!(json!(Config::default()), stored);
    assert_eq!(serde_json::from_str::<Config>("{}").unwrap(), Config::default());
}

#[test]
fn files_from_other_editors_mean_the_same() {
    for clean in [SWE, TERMINAL] {
        let expected = try_build(clean, &[]).unwrap();
        for variant in [
            clean.replace('\n', "\r\n"),
            format!("\u{feff}{clean}"),
            clean.trim_end().into(),
            clean.replace("\\\n", "\\ \t\n"),
            clean.replace("\nRUN ", "\n  run\t"),
        ] {
            assert_eq!(try_build(variant, &[]).unwrap(), expected);
        }
    }
}

#[test]
fn other_encodings_are_named_unless_only_a_comment_has_them() {
    let message = |file: &[u8]| try_build(file, &[]).unwrap_err().to_string();
    let utf16: Vec<u8> = SWE.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(message(&utf16).contains("UTF-16"));
    assert!(message(SWE.replace('\n', "\r").as_bytes()).contains("CR alone"));
    assert!(message(b"FROM a\nLABEL a=caf\xe9").starts_with("line 2: this line is not UTF-8"));
    try_build(b"# caf\xe9\nFROM a", &[]).unwrap();
}

#[test]
fn the_escape_directive_counts_only_at_the_top() {
    let body = "FROM a\nENV A=c:\\dir B=`$x\nRUN one `\n two \\";
    let (steps, config) = try_build(format!("# syntax=x\n# Escape = `\n{body}"), &[]).unwrap();
    assert_eq!(argv(&steps[0].action)[2], "one  two \\");
    assert_eq!(config.env[2..], ["A=c:\\dir", "B=$x"]);
    assert_eq!(
        try_build(format!("# a comment\n# escape=`\n{body}"), &[]).unwrap_err().line,
        Some(6)
    );
}

#[test]
fn a_destination_keeps_the_slash_that_says_it_is_a_directory() {
    for (written, expected) in [
        (".", "/app/"),
        ("lib/", "/app/lib/"),
        ("lib/.", "/app/lib/"),
        ("lib", "/app/lib"),
        ("../../etc//x", "/etc/x"),
        ("/", "/"),
        ("..", "/"),
    ] {
        let Action::Copy(copy) = last_action(&format!("WORKDIR /app\nCOPY a {written}")) else {
            panic!("not a COPY");
        };
        assert_eq!(copy.destination, expected);
    }
}

#[test]
fn copy_takes_json_paths_and_here_documents() {
    let items = |line: &str| match last_action(&format!("ARG V=1\n{line}")) {
        Action::Copy(copy) => copy.items,
        other => panic!("not a COPY: {other:?}"),
    };
    let path = |path: &str| Item::Path(path.into());
    let text =
        |name: &str, content: &str| Item::Text { name: name.into(), content: content.into() };
    assert_eq!(items(r#"COPY ["a b", "v$V", "/c d/"]"#), [path("a b"), path("v1")]);
    assert_eq!(items("COPY [ab]*.txt /"), [path("[ab]*.txt")]);
    assert_eq!(
        items("COPY <<-one x <<'two' /d/\n\t'$V' \\$V\n\tone\n\t$V \\\ntwo"),
        [text("one", "'1' $V\n"), path("x"), text("two", "\t$V \\\n")]
    );
}
