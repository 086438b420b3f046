//! Which stages run, and what passes between them.

use dsec_dockerfile::{Action, Config, Plan, Source, plan};

use crate::{env, evaluate, map, try_build};

const STAGES: &str = "\
FROM --platform=linux/arm64 a AS build-arm64
FROM --platform=$BUILDPLATFORM b AS build-amd64
FROM c AS other
FROM BUILD-$TARGETARCH AS test
FROM scratch
COPY --from=3 x y
";

fn bases(target: Option<&str>) -> Vec<Source> {
    let plan = plan(STAGES.as_bytes(), &map(&[]), target).unwrap();
    plan.stages.into_iter().map(|stage| stage.base).collect()
}

#[test]
fn only_needed_stages_are_kept_and_they_are_numbered_anew() {
    assert_eq!(bases(None), [Source::Image("b".into()), Source::Stage(0), Source::Scratch]);
    let (steps, _) = try_build(STAGES, &[]).unwrap();
    assert!(matches!(&steps[0].action, Action::Copy(copy) if copy.from == Some(Source::Stage(1))));
}

#[test]
fn a_target_is_a_name_in_any_case_or_a_number() {
    assert_eq!(bases(Some("OTHER")), [Source::Image("c".into())]);
    assert_eq!(bases(Some("3")), bases(Some("test")));
    let error = |target| plan(STAGES.as_bytes(), &map(&[]), Some(target)).unwrap_err().to_string();
    assert!(error("tset").ends_with("choose one of build-arm64, build-amd64, other, test, 4"));
    assert!(error("5").starts_with("there is no stage `5`"));
    assert!(
        error("build-arm64").starts_with("line 1: FROM --platform=linux/arm64 is not supported")
    );
}

#[test]
fn a_stage_may_have_the_name_of_its_image() {
    let plan = plan(b"FROM node AS node\nFROM node AS node\nFROM node", &map(&[]), None).unwrap();
    let bases: Vec<_> = plan.stages.into_iter().map(|stage| stage.base).collect();
    assert_eq!(bases, [Source::Image("node".into()), Source::Stage(0), Source::Stage(1)]);
}

#[test]
fn arguments_pass_to_the_stages_built_on_theirs() {
    let file = b"FROM a AS one\nARG OLD=$PATH\nENV PATH=/new\nFROM one AS two\nFROM two\nRUN x\n\
        FROM a\nCOPY --from=2 x y\nRUN x";
    let plan = plan(file, &map(&[]), None).unwrap();
    assert!(plan.stages[1].steps(Config::default()).unwrap_err().message.contains("in order"));
    let built = evaluate(&plan).unwrap();
    assert_eq!(env(&built[2].0[0].action)["OLD"], "/bin");
    assert!(!env(&built[3].0[1].action).contains_key("OLD"));
}

#[test]
fn an_argument_that_nothing_declares_is_a_warning() {
    let given = map(&[("USED", "1"), ("TYPO", "2"), ("NO_PROXY", "3"), ("TARGETARCH", "amd64")]);
    let plan = plan(b"FROM a\nARG USED\nHEALTHCHECK NONE", &given, None).unwrap();
    assert_eq!(plan.warnings, ["the build argument TYPO is unused, as no ARG declares it"]);
}

#[test]
fn a_plan_can_move_between_threads() {
    fn shareable<T: Send + Sync + 'static>() {}
    shareable::<Plan>();
}
