//! Groups instructions into stages, links the stages, and keeps those that the target needs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::error::{excerpt, fail};
use crate::limits::{self, Budget};
use crate::stage::{Arguments, Bequest};
use crate::syntax::{self, Declaration, Entry, FromArguments, Instruction, Located};
use crate::{Result, Source, Stage};

/// How to build a Dockerfile's target.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The stages that the target needs, each after those it uses, and the target last.
    pub stages: Vec<Stage>,
    /// What was accepted but has no effect.
    pub warnings: Vec<String>,
}

/// Parses and checks the whole file, so that what is unknown or unsupported fails before anything
/// runs. `target` is a stage's name or number; without it, the last stage is built.
pub fn plan(
    dockerfile: &[u8],
    arguments: &BTreeMap<String, String>,
    target: Option<&str>,
) -> Result<Plan> {
    let entries = syntax::parse(dockerfile)?;
    let warnings = warnings(&entries, arguments);
    let mut outline = Outline {
        drafts: Vec::new(),
        arguments: Arguments::new(arguments)?,
        budget: Budget::default(),
    };
    for entry in entries {
        let line = entry.line;
        outline.add(entry).map_err(|error| error.at(line))?;
    }
    let target = outline.target(target)?;
    Ok(Plan { stages: outline.into_stages(target)?, warnings })
}

/// Every stage in the file.
struct Outline {
    drafts: Vec<Draft>,
    arguments: Arguments,
    budget: Budget,
}

/// A stage whose sources are numbered as in the file.
struct Draft {
    from: Located<FromArguments>,
    base: Source,
    instructions: Vec<Located<Instruction>>,
}

impl Outline {
    fn add(&mut self, Located { line, text, value }: Located<Entry>) -> Result<()> {
        match (value, self.drafts.last_mut()) {
            (Entry::From(value), _) => self.start_stage(Located { line, text, value })?,
            (Entry::Instruction(value), Some(draft)) => {
                draft.instructions.push(Located { line, text, value });
            }
            (Entry::Instruction(Instruction::Arg(declarations)), None) => {
                declarations.iter().try_for_each(|declaration| self.declare(declaration))?;
            }
            (Entry::Instruction(_), None) => {
                fail!("only ARG may come before the first FROM; move this below it")
            }
        }
        Ok(())
    }

    fn declare(&mut self, declaration: &Declaration) -> Result<()> {
        match self.arguments.value(declaration, &self.arguments.global, &mut self.budget)? {
            Some(value) => self.arguments.global.set_argument(&declaration.name, &value),
            None => Ok(()),
        }
    }

    fn start_stage(&mut self, from: Located<FromArguments>) -> Result<()> {
        limits::check(self.drafts.len() + 1, limits::STAGES, "stages")?;
        let image = from.value.image.expand(&self.arguments.global, &mut self.budget)?;
        if image.is_empty() {
            fail!(
                "FROM names no image; declare its variable with ARG before the first FROM, and give it a value"
            );
        }
        let base = named(&self.drafts, &image).map_or_else(|| outside(image), Source::Stage);
        self.drafts.push(Draft { from, base, instructions: Vec::new() });
        Ok(())
    }

    fn target(&self, target: Option<&str>) -> Result<usize> {
        let Some(last) = self.drafts.len().checked_sub(1) else {
            fail!("the Dockerfile has no FROM; start it with one, such as FROM scratch");
        };
        let Some(target) = target.filter(|name| !name.is_empty()) else { return Ok(last) };
        if let Some(index) = named(&self.drafts, target).or(target.parse().ok())
            && index <= last
        {
            return Ok(index);
        }
        let names: Vec<_> = (self.drafts.iter().enumerate())
            .map(|(index, draft)| draft.from.value.name.clone().unwrap_or(index.to_string()))
            .collect();
        fail!(
            "there is no stage `{}`; choose one of {}",
            excerpt(target),
            excerpt(&names.join(", "))
        )
    }

    /// Turns each `--from` that means a stage into its number.
    fn link_copies(&mut self) -> Result<()> {
        for index in 0..self.drafts.len() {
            let mut instructions = std::mem::take(&mut self.drafts[index].instructions);
            for Located { line, value, .. } in &mut instructions {
                if let Instruction::Copy(copy) = value
                    && let Some(Source::Image(name)) = &copy.from
                {
                    copy.from = Some(self.copy_source(name, index).map_err(|e| e.at(*line))?);
                }
            }
            self.drafts[index].instructions = instructions;
        }
        Ok(())
    }

    fn copy_source(&self, name: &str, user: usize) -> Result<Source> {
        let earlier = named(&self.drafts[..user], name);
        match earlier.or_else(|| named(&self.drafts, name)).or(name.parse().ok()) {
            Some(index) if index < user => Ok(Source::Stage(index)),
            Some(_) => fail!(
                "--from={} is not an earlier stage; a stage can copy only from those above it",
                excerpt(name)
            ),
            None => Ok(outside(name.into())),
        }
    }

    fn into_stages(mut self, target: usize) -> Result<Vec<Stage>> {
        self.link_copies()?;
        // Stages use only earlier ones, so one pass upward finds all that are needed.
        let mut needed = BTreeSet::from([target]);
        for (index, draft) in self.drafts.iter_mut().enumerate().rev() {
            if needed.contains(&index) {
                needed.extend(draft.used_stages().map(|used| *used));
            }
        }
        let arguments = Arc::new(self.arguments);
        let mut stages: Vec<Stage> = Vec::new();
        for (index, mut draft) in self.drafts.into_iter().enumerate() {
            if !needed.contains(&index) {
                continue;
            }
            draft.used_stages().for_each(|used| *used = needed.range(..*used).count());
            let Draft { from: Located { line, text, value }, base, instructions } = draft;
            // Only now, since files for many platforms have stages that this one never builds.
            (value.platform.expand(&arguments.global, &mut self.budget))
                .and_then(|platform| check_platform(&platform))
                .map_err(|error| error.at(line))?;
            let inherited = match base {
                Source::Stage(parent) => Some(stages[parent].bequest.clone()),
                _ => None,
            };
            let (arguments, bequest) = (arguments.clone(), Bequest::default());
            stages.push(Stage { base, line, text, instructions, arguments, inherited, bequest });
        }
        Ok(stages)
    }
}

impl Draft {
    fn used_stages(&mut self) -> impl Iterator<Item = &mut usize> {
        let copied = self.instructions.iter_mut().filter_map(|located| match &mut located.value {
            Instruction::Copy(copy) => copy.from.as_mut(),
            _ => None,
        });
        copied.chain([&mut self.base]).filter_map(|source| match source {
            Source::Stage(index) => Some(index),
            _ => None,
        })
    }
}

/// The last of `drafts` with this name.
fn named(drafts: &[Draft], name: &str) -> Option<usize> {
    drafts.iter().rposition(|draft| {
        draft.from.value.name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name))
    })
}

fn outside(name: String) -> Source {
    if name == "scratch" { Source::Scratch } else { Source::Image(name) }
}

fn check_platform(platform: &str) -> Result<()> {
    let lower = platform.to_ascii_lowercase();
    let machine = lower.strip_prefix("linux/").unwrap_or(&lower);
    if !matches!(machine, "" | "linux" | "amd64" | "amd64/v1" | "x86_64" | "x86-64") {
        fail!("FROM --platform={} is not supported; use linux/amd64", excerpt(platform));
    }
    Ok(())
}

fn warnings(entries: &[Located<Entry>], arguments: &BTreeMap<String, String>) -> Vec<String> {
    let mut warnings = Vec::new();
    let mut declared = BTreeSet::new();
    for Located { line, value, .. } in entries {
        match value {
            Entry::Instruction(Instruction::Arg(declarations)) => {
                declared.extend(declarations.iter().map(|declaration| &declaration.name));
            }
            Entry::Instruction(Instruction::Healthcheck { is_none: false }) => {
                warnings.push(format!("line {line}: HEALTHCHECK has no effect"));
            }
            _ => {}
        }
    }
    for name in arguments.keys() {
        if !declared.contains(name) && !Arguments::is_predefined(name) {
            let name = excerpt(name);
            warnings.push(format!("the build argument {name} is unused, as no ARG declares it"));
        }
    }
    warnings
}
