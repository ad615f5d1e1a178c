//! Which stages a build needs, and what the names in FROM and `--from` stand for.

use std::collections::HashMap;

use super::scope::Scope;
use super::syntax::{Dockerfile, Instruction, Kind, Section};
use super::{expand, mounts};
use crate::base::{Error, Result, one_line};
use crate::build::plan::Files;

/// A stage that the build needs. Its `Files` count stages as the plan does.
pub struct Node<'a> {
    pub section: &'a Section,
    pub base: Files,
    /// By the text after `from=`.
    pub origins: HashMap<&'a str, Files>,
}

/// The index of the stage to build.
pub fn target(file: &Dockerfile, name: Option<&str>) -> Result<usize> {
    let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(file.stages.len() - 1) };
    let lower = name.to_ascii_lowercase();
    file.stages.iter().rposition(|stage| stage.name.as_ref() == Some(&lower)).ok_or_else(|| {
        let names: Vec<_> = file.stages.iter().filter_map(|stage| stage.name.as_deref()).collect();
        let remedy = match names[..] {
            [] => "name one with FROM IMAGE AS NAME, or leave out --target".into(),
            _ => format!("give --target one of {}", one_line(&names.join(", "))),
        };
        Error::invalid(format!("no stage is called {}", one_line(name)), remedy)
    })
}

/// `target` and all that it needs. A stage may name only earlier ones, so the file's order is one to build them in.
pub fn needed<'a>(file: &'a Dockerfile, target: usize, global: &Scope) -> Result<Vec<Node<'a>>> {
    let names = Names::new(file);
    let mut is_needed = vec![false; target + 1];
    is_needed[target] = true;
    let mut nodes = Vec::new();
    for (index, section) in file.stages[..=target].iter().enumerate().rev() {
        if !is_needed[index] {
            continue;
        }
        let base = names.base(section, index, global).map_err(|error| error.prefixed(&section.place))?;
        let mut origins = HashMap::new();
        for instruction in &section.instructions {
            for name in origins_of(instruction) {
                let files = names.origin(name, index).map_err(|error| error.prefixed(&instruction.line.place))?;
                origins.insert(name, files);
            }
        }
        for files in origins.values().chain([&base]) {
            if let Files::Stage(earlier) = files {
                is_needed[*earlier] = true;
            }
        }
        nodes.push(Node { section, base, origins });
    }
    nodes.reverse();
    let kept: Vec<_> = (0..=target).filter(|index| is_needed[*index]).collect();
    for files in nodes.iter_mut().flat_map(|node| node.origins.values_mut().chain([&mut node.base])) {
        if let Files::Stage(index) = files {
            *index = kept.partition_point(|other| other < index);
        }
    }
    Ok(nodes)
}

/// The stages and images that `instruction` reads from, as it names them.
pub fn origins_of(instruction: &Instruction) -> Vec<&str> {
    let mut names: Vec<_> = match instruction.kind {
        Kind::Copy(_) => instruction.flags.all("from").collect(),
        Kind::Run(_) => instruction.flags.all("mount").filter_map(mounts::origin).collect(),
        _ => Vec::new(),
    };
    names.retain(|name| !name.is_empty());
    names
}

struct Names<'a> {
    /// Docker lets stages share a name.
    indexes: HashMap<&'a str, Vec<usize>>,
    count: usize,
}

impl<'a> Names<'a> {
    fn new(file: &'a Dockerfile) -> Self {
        let mut indexes: HashMap<_, Vec<_>> = HashMap::new();
        for (index, stage) in file.stages.iter().enumerate() {
            if let Some(name) = &stage.name {
                indexes.entry(name.as_str()).or_default().push(index);
            }
        }
        Self { indexes, count: file.stages.len() }
    }

    /// The last stage of that name before `current`, or else the first.
    fn find(&self, name: &str, current: usize) -> Option<usize> {
        let indexes = self.indexes.get(name.to_ascii_lowercase().as_str())?;
        Some(indexes[indexes.partition_point(|index| *index < current).saturating_sub(1)])
    }

    fn base(&self, section: &Section, current: usize, global: &Scope) -> Result<Files> {
        if let Some(platform) = &section.platform {
            check_platform(&expand::word(platform, global)?)?;
        }
        let name = expand::word(&section.base, global)?;
        if name.is_empty() {
            let message = format!("FROM {} names no image", one_line(&section.base));
            return Err(Error::invalid(message, "give its variable a value with an ARG before the first FROM"));
        }
        Ok(self.find(&name, current).filter(|index| *index < current).map_or_else(|| image(&name), Files::Stage))
    }

    fn origin(&self, name: &str, current: usize) -> Result<Files> {
        let refuse =
            |fault: &str, remedy: &str| Err(Error::invalid(format!("from={} {fault}", one_line(name)), remedy));
        if name.contains('$') {
            return refuse("cannot have a variable", "add a stage such as FROM $IMAGE AS source, and name that");
        }
        let is_number = name.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
        let index = if is_number { Some(name.parse().unwrap_or(usize::MAX)) } else { self.find(name, current) };
        match index {
            None => Ok(image(name)),
            Some(index) if index < current => Ok(Files::Stage(index)),
            Some(index) if index == current => refuse("names its own stage", "name an earlier stage"),
            Some(index) if index < self.count => refuse("names a later stage", "move that stage above this one"),
            Some(_) => refuse("names no stage", "stages are counted from 0"),
        }
    }
}

fn image(name: &str) -> Files {
    if name == "scratch" { Files::Empty } else { Files::Image(name.into()) }
}

fn check_platform(platform: &str) -> Result<()> {
    let lower = platform.to_ascii_lowercase();
    let machine = lower.strip_prefix("linux/").unwrap_or(&lower);
    if matches!(machine.trim_end_matches('/'), "" | "linux" | "amd64" | "amd64/v1" | "x86_64" | "x86-64") {
        return Ok(());
    }
    let message = format!("FROM --platform={} is not supported", one_line(platform));
    Err(Error::invalid(message, "use linux/amd64, or remove the flag"))
}
