//! Running cells of code in a named sandbox. Only the server uses this.

use cinderbox_protocol::Start;

use super::Sandbox;
use super::audited::LoggedCommand;
use crate::agent::interpreter::{Cell, CodeExecution, Interpreter};
use crate::audit::Invocation;
use crate::base::{Result, to_bytes};
use crate::types::Command;

#[doc(hidden)]
impl Sandbox {
    /// Its contexts get the user, folder and variables that `defaults` would get as a job.
    pub fn interpreter(&self, defaults: &Command) -> Result<Interpreter> {
        let start = self.start_request(&Command { argv: vec!["run_code".into()], ..defaults.clone() })?;
        Ok(Interpreter { transport: self.remote.for_calls(), start, sandbox_id: self.record.id })
    }

    /// The audit log has it as the command `run_code LANGUAGE CODE`, with a context's id in place of its language.
    pub fn run_code(&self, defaults: &Command, cell: &Cell) -> Result<CodeExecution> {
        let interpreter = self.interpreter(defaults)?;
        let invocation = || {
            let place = cell.context.as_deref().or(cell.language.as_deref()).unwrap_or("python");
            let argv = ["run_code", place, &cell.code].map(to_bytes).into();
            Invocation::new(&Start { argv, ..interpreter.start.clone() }, cell.timeout)
        };
        let logged = self.log_command(invocation, false).map_err(super::remote::of_sandbox)?;
        LoggedCommand::attach(logged, interpreter.execute(cell, false), CodeExecution::on_exit)
    }
}
