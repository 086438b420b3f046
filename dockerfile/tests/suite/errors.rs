//! Faults, their lines, and the limits.

use dsec_dockerfile::{Ignore, limits, plan};

use crate::{map, try_build};

#[test]
fn faults_are_found_before_anything_runs_even_in_a_stage_that_is_not_needed() {
    for (instruction, expected) in [
        ("ONBUILD RUN x", "ONBUILD is not supported; "),
        ("RUM x", "`RUM` is not an instruction; "),
        ("RUN --mount=type=cache,target=/a --mount=type=ssh x", "RUN --mount is not supported; "),
        ("RUN --security=insecure x", "RUN --security is not supported; "),
        ("RUN --network=host x", "RUN --network=host is not supported; "),
        ("RUN", "has no arguments"),
        ("RUN []", "runs nothing"),
        ("RUN [\"sleep\", 1]", "only strings"),
        ("RUN [\"\\u0000\"]", "NUL"),
        ("RUN <<EOF\nx\n EOF", "never ends"),
        ("RUN <<EOF\n#!\nEOF", "names no program"),
        ("ADD https://example.com/$V.tgz /", "URLs and git repositories are not supported"),
        ("ADD git@example.com:a/b.git /", "URLs and git repositories are not supported"),
        ("ADD --from=a b c", "ADD --from is not supported; "),
        ("COPY --parents a b", "COPY --parents is not supported; "),
        ("COPY --chown a b c", "--chown has no value"),
        ("COPY --chmod=1 --chmod=2 a b", "given twice"),
        ("COPY --chmod=u+x a b", "give an octal mode"),
        ("COPY --chmod=17777 a b", "give an octal mode"),
        ("COPY --link=maybe a b", "use true or false"),
        ("COPY --from=$A a b", "variables are not supported in --from"),
        ("COPY --from=last a b", "not an earlier stage"),
        ("COPY --from=0 a b", "not an earlier stage"),
        ("COPY a", "needs a source and a destination"),
        ("COPY a[ b", "malformed [class]"),
        ("COPY <<../x /\n../x", "use a plain name"),
        ("ENV --x a=b", "ENV --x is not supported; "),
        ("ENV A", "expects NAME=value"),
        ("ENV A=b c", "expects NAME=value, not `c`"),
        ("ENV A=\"b", "is not closed"),
        ("ENV A=${B", "lacks its }"),
        ("ENV A=${B:0:2}", "the modifier `:0` is not supported"),
        ("ARG A = 1", "without a name"),
        ("USER a b", "takes one word"),
        ("EXPOSE 65536", "is not a port"),
        ("STOPSIGNAL SIGNOPE", "is not a signal"),
        ("SHELL bash -c", "needs a JSON array"),
        ("HEALTHCHECK x", "is malformed"),
        ("FROM a # b c", "is malformed"),
        ("FROM a AS 1", "cannot name a stage"),
        ("FROM $UNSET", "names no image"),
    ] {
        let file = format!("FROM a\n# comment\nRUN a \\\n b\n{instruction}\nFROM b AS last");
        let error = plan(file.as_bytes(), &map(&[]), None).unwrap_err().to_string();
        assert!(
            error.starts_with("line 5: ") && error.contains(expected),
            "{instruction}: {error}"
        );
    }
}

#[test]
fn faults_in_expanded_values_have_their_lines_too() {
    for (instruction, expected) in [
        ("ENV A=\"${B:?set B first}\"", "B has no value (set B first)"),
        ("ADD $URL /", "URLs and git repositories are not supported"),
        ("COPY --chmod=$URL a b", "give an octal mode"),
        ("EXPOSE $URL", "is not a port"),
        ("VOLUME $UNSET", "empty path"),
        ("ENV $UNSET=1", "cannot name a variable"),
    ] {
        let file = format!("FROM a\nARG URL=http://example.com\n{instruction}");
        let error = try_build(file, &[]).unwrap_err();
        assert!(
            error.line == Some(3) && error.message.contains(expected),
            "{instruction}: {error}"
        );
    }
}

#[test]
fn a_file_has_to_start_with_from() {
    let error = |file| try_build(file, &[]).unwrap_err().to_string();
    assert!(error("").starts_with("the Dockerfile has no FROM"));
    assert!(error("ARG A\nRUN x\nFROM a").starts_with("line 2: only ARG may come before"));
    assert!(error("# escape=x\nFROM a").starts_with("line 1: "));
}

#[test]
fn every_limit_is_enforced() {
    let large = format!("ENV A={}\n", "a".repeat(100_000));
    let numbered = |line: &str, count| -> String {
        (0..count).map(|number: usize| line.replace('#', &number.to_string())).collect()
    };
    for (instructions, expected) in [
        ("#".repeat(limits::FILE_BYTES), "bytes in the file"),
        ("FROM a\n".repeat(limits::STAGES), "stages"),
        ("USER a\n".repeat(limits::INSTRUCTIONS), "instructions"),
        (format!("USER {}", "${A:-".repeat(100_000)), "levels of nested variables"),
        (format!("RUN {}", "a".repeat(128 << 10)), "bytes in a command"),
        (format!("ENV A=a\n{}", "ENV A=$A$A\n".repeat(64)), "bytes in a variable"),
        (large.clone() + &numbered("ENV B#=$A\n", 11), "bytes in all variables"),
        ("WORKDIR abc\n".repeat(1024), "bytes in a path"),
        (large.clone() + "USER " + &"$A".repeat(1000), "bytes in a stage"),
        (large.clone() + "USER ${A//a/$A}", "bytes in a stage"),
        (large.clone() + &"RUN x\n".repeat(1000), "bytes in a stage"),
        (large.clone() + "USER ${A%*a*b}", "comparisons"),
        (large.clone() + &numbered("LABEL b#=$A\n", 50), "bytes in a configuration"),
    ] {
        let error = try_build(format!("FROM a\n{instructions}"), &[]).unwrap_err().to_string();
        assert!(
            error.contains("over the limit") && error.contains(expected),
            "{expected}: {error}"
        );
        assert!(error.len() < 400);
    }
    assert!(Ignore::from_patterns(vec!["a"; limits::IGNORE_RULES + 1]).is_err());
    assert!(Ignore::parse(&[b'a'; limits::PATTERN_BYTES + 1]).is_err());
}
