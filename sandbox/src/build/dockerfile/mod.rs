//! From a Dockerfile to a [`Plan`].

mod args;
mod copy;
pub mod expand;
mod flags;
mod graph;
mod lines;
mod mounts;
mod run;
pub mod scope;
mod stage;
pub mod state;
mod syntax;
#[cfg(test)]
mod tests;
mod trim;
mod words;

use std::collections::HashMap;

use cinderbox_snapshot::Image;

use self::args::Args;
use self::graph::Node;
use self::scope::{Budget, Scope, UNKNOWN};
use self::state::{State, Unsplit};
use super::plan::{Files, Plan, Stage};
use crate::base::{Error, Result, one_line};
use crate::types::DEFAULT_IMAGE;

pub struct Request<'a> {
    /// What errors call the file.
    pub name: &'a str,
    pub text: &'a str,
    pub build_args: &'a [(String, String)],
    pub target: Option<&'a str>,
}

/// By the names that the Dockerfile gives them.
type Images<'a> = HashMap<&'a str, Image>;

/// Also returns warnings for the user. `settings_of` is asked about each image that the plan names, and may pull it.
pub fn plan(request: &Request, settings_of: &mut dyn FnMut(&str) -> Result<Image>) -> Result<(Plan, Vec<String>)> {
    let name = one_line(request.name);
    let text = request.text.trim_start_matches('\u{feff}');
    let file = syntax::parse(&name, text)?;
    let target = graph::target(&file, request.target).map_err(|error| error.prefixed(&name))?;
    let budget = Budget::new();
    let args = Args::new(&file, request.build_args, file.stages[target].name.as_deref().unwrap_or("default"), &budget)?;
    let nodes = graph::needed(&file, target, &args.global)?;
    let mut warnings = args.unused(&file);

    // A first pass without the images finds every fault that does not depend on them, before anything is pulled.
    stages(&nodes, &args, &Images::new(), &mut Vec::new())?;
    let images = look_up(&nodes, settings_of)?;
    let stages = stages(&nodes, &args, &images, &mut warnings)?;
    Ok((Plan { stages }, warnings))
}

fn look_up<'a>(nodes: &'a [Node], settings_of: &mut dyn FnMut(&str) -> Result<Image>) -> Result<Images<'a>> {
    let mut images = Images::new();
    for node in nodes {
        let mut uses = vec![(&node.base, &node.section.place)];
        for instruction in &node.section.instructions {
            let names = graph::origins_of(instruction).into_iter();
            uses.extend(names.map(|name| (&node.origins[name], &instruction.line.place)));
        }
        for (files, place) in uses {
            if let Files::Image(name) = files
                && !images.contains_key(name.as_str())
            {
                images.insert(name, settings_of(name).map_err(|error| error.prefixed(place))?);
            }
        }
    }
    Ok(images)
}

/// Whatever depends on an image that is not in `images` comes out as [`UNKNOWN`].
fn stages(nodes: &[Node], args: &Args, images: &Images, warnings: &mut Vec<String>) -> Result<Vec<Stage>> {
    let budget = Budget::new();
    let mut stages = Vec::new();
    let mut states: Vec<State> = Vec::new();
    for node in nodes {
        let scope = Scope::new(args.global.escape, &budget);
        let mut state = match &node.base {
            Files::Stage(index) => states[*index].clone(),
            Files::Image(name) => match images.get(name.as_str()) {
                Some(image) => State::new(name, image, scope),
                None => {
                    let image = Image { workdir: Some(UNKNOWN.into()), ..Image::default() };
                    State::new(name, &image, Scope { is_partial: true, ..scope })
                }
            },
            Files::Empty | Files::Context => State::new("scratch", &Image::default(), scope),
        };
        state.check_size().map_err(|error| error.prefixed(&node.section.place))?;
        let steps = stage::steps(node, args, &mut state)?;
        stages.push(Stage { base: node.base.clone(), steps, settings: state.settings() });
        states.push(state);
    }
    // Only the result's command is ever run.
    if let Some(Unsplit { image, replaced_at }) = states.pop().and_then(|state| state.unsplit) {
        let fault = format!("{} was stored without a note of its ENTRYPOINT", one_line(&image));
        let remedy = match image == DEFAULT_IMAGE {
            true => "run `cinderbox setup`, or set ENTRYPOINT in the Dockerfile",
            false => "pull or import it again, or set ENTRYPOINT in the Dockerfile",
        };
        match replaced_at {
            Some(place) => {
                return Err(Error::invalid(format!("{place}: CMD cannot be applied, since {fault}"), remedy));
            }
            None => warnings.push(format!("{fault}, so its whole command becomes CMD: {remedy}")),
        }
    }
    Ok(stages)
}
