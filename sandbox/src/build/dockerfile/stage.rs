//! Follows the instructions of one stage, and gives its steps.

use super::args::Args;
use super::graph::Node;
use super::state::State;
use super::syntax::{Instruction, Kind};
use super::{copy, expand, run};
use crate::base::{Error, Result, one_line};
use crate::build::plan::{Action, Step};

/// Leaves `state` as it is after the last instruction.
pub fn steps(node: &Node, args: &Args, state: &mut State) -> Result<Vec<Step>> {
    let mut walk = Walk { node, args, state, has_own_cmd: false };
    let mut steps = Vec::new();
    for instruction in &node.section.instructions {
        let line = &instruction.line;
        let at_line = |error: Error| error.prefixed(&line.place);
        if let Some(action) = walk.follow(instruction).map_err(at_line)? {
            steps.push(Step { place: line.place.clone(), summary: line.summary(), action });
        }
        walk.state.check_size().map_err(at_line)?;
    }
    Ok(steps)
}

struct Walk<'a, 'b> {
    node: &'a Node<'a>,
    args: &'a Args<'a>,
    state: &'a mut State<'b>,
    has_own_cmd: bool,
}

impl Walk<'_, '_> {
    fn follow(&mut self, instruction: &Instruction) -> Result<Option<Action>> {
        let state = &mut *self.state;
        match &instruction.kind {
            Kind::Run(command) => {
                let run = run::plan(command, &instruction.flags, self.node, &self.args.proxies, state)?;
                return Ok(Some(Action::Run(run)));
            }
            Kind::Copy(transfer) | Kind::Add(transfer) => {
                return Ok(Some(Action::Copy(copy::plan(instruction, transfer, self.node, state)?)));
            }
            Kind::Workdir(path) => {
                let path = state.resolve(&expand::word(path, &state.scope)?);
                state.workdir = Some(path.clone());
                return Ok((path != "/").then(|| Action::MakeFolder { path, owner: state.user.clone() }));
            }
            Kind::Arg(declarations) => {
                for declaration in declarations {
                    if let Some(value) = self.args.value(declaration, &state.scope)? {
                        state.scope.args.set(&declaration.name, &value);
                    }
                }
            }
            Kind::Env(pairs) => set_env(pairs, state)?,
            Kind::User(user) => state.user = Some(expand::word(user, &state.scope)?).filter(|user| !user.is_empty()),
            Kind::Shell(words) => state.shell = Some(words.clone()),
            Kind::Cmd(command) => {
                state.cmd = state.argv(command);
                self.has_own_cmd = true;
                if let Some(unsplit) = &mut state.unsplit {
                    unsplit.replaced_at = Some(instruction.line.place.clone());
                }
            }
            Kind::Entrypoint(command) => {
                state.entrypoint = state.argv(command);
                // Docker reads one empty word as none.
                if state.entrypoint == [""] {
                    state.entrypoint.clear();
                }
                if !self.has_own_cmd {
                    state.cmd.clear();
                }
                state.unsplit = None;
            }
            Kind::Metadata(words) => {
                for word in words {
                    expand::word(word, &state.scope)?;
                }
            }
            Kind::Onbuild => {
                let remedy = "put its instruction into the Dockerfiles that start from this image";
                return Err(Error::invalid("ONBUILD is not supported", remedy));
            }
            Kind::From { .. } => unreachable!("FROM starts a section of its own"),
        }
        Ok(None)
    }
}

fn set_env(pairs: &[(String, String)], state: &mut State) -> Result<()> {
    // All of a line's values see the variables as they were before it.
    let before = state.scope.clone();
    for (written, value) in pairs {
        let name = expand::word(written, &before)?;
        if name.is_empty() || name.contains('=') {
            let message = format!("{} gives no name for a variable", one_line(written));
            return Err(Error::invalid(message, "use a name that is not empty and has no ="));
        }
        state.scope.env.set(&name, &expand::word(value, &before)?);
    }
    Ok(())
}
