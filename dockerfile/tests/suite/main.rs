//! The crate as its callers use it.

// Clippy's allowance for tests does not reach their helpers.
#![allow(clippy::unwrap_used)]

mod commands;
mod errors;
mod files;
mod matching;
mod properties;
mod stages;
mod variables;

use std::collections::BTreeMap;

use dsec_dockerfile::{Action, Config, Plan, Result, Source, Step, plan};

const SWE: &str = include_str!("samples/swe.Dockerfile");
const TERMINAL: &str = include_str!("samples/terminal.Dockerfile");
const IGNORE: &str = include_str!("samples/dockerignore");

fn map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

/// Goes through the stages as a builder does, with the same configuration for every image.
fn evaluate(plan: &Plan) -> Result<Vec<(Vec<Step>, Config)>> {
    let mut built: Vec<(Vec<Step>, Config)> = Vec::new();
    for stage in &plan.stages {
        let base = match stage.base {
            Source::Scratch => Config::default(),
            Source::Image(_) => Config {
                env: vec!["PATH=/bin".into(), "LANG=C".into()],
                cmd: vec!["bash".into()],
                ..Config::default()
            },
            Source::Stage(index) => built[index].1.clone(),
        };
        built.push(stage.steps(base)?);
    }
    Ok(built)
}

/// The last stage's steps and configuration.
fn try_build(file: impl AsRef<[u8]>, arguments: &[(&str, &str)]) -> Result<(Vec<Step>, Config)> {
    Ok(evaluate(&plan(file.as_ref(), &map(arguments), None)?)?.pop().unwrap())
}

fn config(instructions: &str) -> Config {
    try_build(format!("FROM image\n{instructions}"), &[]).unwrap().1
}

fn last_action(instructions: &str) -> Action {
    try_build(format!("FROM image\n{instructions}"), &[]).unwrap().0.pop().unwrap().action
}

fn argv(action: &Action) -> &[String] {
    let Action::Run { argv, .. } = action else { panic!("not a RUN: {action:?}") };
    argv
}

fn env(action: &Action) -> &BTreeMap<String, String> {
    let Action::Run { env, .. } = action else { panic!("not a RUN: {action:?}") };
    env
}
