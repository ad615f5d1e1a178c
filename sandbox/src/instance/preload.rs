//! Loads the code interpreter into a guest that is to be a template.

use std::sync::Arc;

use super::Instance;
use crate::agent::Transport;
use crate::agent::interpreter::{Cell, CodeEvent, Interpreter};
use crate::base::{Error, ErrorKind, Result, random};
use crate::types::Command;

/// It leaves no name behind. A collection would write to every object, and so give each clone its own copy.
const IMPORTS: &str = "
def load():
    import contextlib, gc, importlib
    for name in 'random', 'uuid', 'numpy.random', 'pandas', 'matplotlib.pyplot':
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.collect()
    gc.freeze()
load()
del load
";

/// Statements, output and a result, as most cells have.
const SMALL_CELL: &str = "print(sum([n * n for n in range(3)]))\nlen('cell') + 1";

/// Python rewrites its byte code over the first few runs.
const REHEARSALS: usize = 8;

/// Starts the interpreter for the user and folder of `defaults`, with the libraries for data that the image has.
/// False if the image cannot run code. Its sandboxes still run commands, and a first cell says what is wrong.
pub fn load(instance: &Arc<Instance>, defaults: &Command) -> Result<bool> {
    let mut cells = [IMPORTS].into_iter().chain([SMALL_CELL; REHEARSALS]);
    match cells.try_for_each(|code| run(instance, defaults, code, true)) {
        Err(error) if error.kind() == ErrorKind::Invalid => Ok(false),
        loaded => loaded.map(|()| true),
    }
}

/// Does what a clone does first.
pub fn run_first_cell(instance: &Arc<Instance>, defaults: &Command) -> Result<()> {
    run(instance, &defaults.clone().env("CINDERBOX_CLONE", "1"), SMALL_CELL, false)
}

fn run(instance: &Arc<Instance>, defaults: &Command, code: &str, is_rehearsal: bool) -> Result<()> {
    let start = Command { argv: vec!["run_code".into()], ..defaults.clone() }.request(&instance.vm.guest.image, &[])?;
    let interpreter = Interpreter { transport: instance.clone(), start, sandbox_id: u64::from_le_bytes(random()) };
    // Large libraries take many times as long as a boot.
    let timeout = instance.timeout().saturating_mul(10);
    let cell = Cell { code: code.into(), timeout: Some(timeout), ..Cell::default() };
    let mut execution = interpreter.execute(&cell, is_rehearsal)?;
    loop {
        match execution.next_within(instance.timeout())? {
            Some(CodeEvent::Ended) => return Ok(()),
            Some(CodeEvent::Error(error)) => {
                let message = format!("cannot load the interpreter: {}: {}", error.name, error.value);
                return Err(Error::from_guest(ErrorKind::Invalid, &message, "check the image's Python"));
            }
            _ => {}
        }
    }
}
