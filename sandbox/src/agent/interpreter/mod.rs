//! The client of the code interpreter: a program in the guest that runs cells of code in contexts, as a notebook does.

mod execution;
mod install;
mod trust;
mod wire;

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use cinderbox_protocol::{Request, Start};

pub use self::execution::{CodeEvent, CodeExecution};
pub use self::install::SOURCES;
use self::wire::{Answer, Call, Line};
pub use self::wire::{CodeContext, CodeError, CodeResult};
use super::{Connection, Transport, unexpected};
use crate::base::{Error, ErrorKind, Result};
use crate::types::Command;

/// The interpreter of one sandbox. The first call starts it, unless the sandbox's template had it loaded.
///
/// The error kind `NotFound` always speaks of a context.
#[derive(Clone)]
pub struct Interpreter {
    pub(crate) transport: Arc<dyn Transport>,
    /// Its user, folder and variables are those of the code.
    pub(crate) start: Start,
    /// A context reseeds its random generators when this has changed.
    pub(crate) sandbox_id: u64,
}

/// Code to run.
#[derive(Clone, Debug, Default)]
pub struct Cell {
    pub code: String,
    /// A context's id. If unset, the default context of `language`, which is Python if that is unset too.
    pub context: Option<String>,
    pub language: Option<String>,
    /// Variables for this cell alone.
    pub env: BTreeMap<String, String>,
    /// The guest interrupts the code this long after the call, and kills its context's process if it goes on.
    pub timeout: Option<Duration>,
}

impl Interpreter {
    /// The cell waits for those that its context has before it. Dropping the execution interrupts it.
    pub(crate) fn execute(&self, cell: &Cell, is_rehearsal: bool) -> Result<CodeExecution> {
        if cell.context.is_some() && cell.language.is_some() {
            return Err(Error::invalid("a context has a language of its own", "give the context or the language"));
        }
        let env = cell.env.iter().map(|(name, value)| (name.into(), value.into())).collect();
        Command { env, ..Command::default() }.check()?;
        let call = Call::Execute {
            code: &cell.code,
            context: cell.context.as_deref(),
            language: cell.language.as_deref(),
            env: &cell.env,
            time_limit: cell.timeout.map(|limit| limit.as_secs_f64()),
            is_rehearsal,
        };
        match self.call(call)? {
            (Answer::Queued, connection) => Ok(CodeExecution::new(connection, cell.timeout, self.transport.timeout())),
            (_, connection) => Err(out_of_turn(&connection)),
        }
    }

    /// Oldest first, with the default ones.
    pub fn contexts(&self) -> Result<Vec<CodeContext>> {
        match self.call(Call::List(()))? {
            (Answer::Contexts(contexts), _) => Ok(contexts),
            (_, connection) => Err(out_of_turn(&connection)),
        }
    }

    pub fn create_context(&self, language: Option<&str>, cwd: Option<&str>) -> Result<CodeContext> {
        self.call_on_context(Call::Create { language, cwd })
    }

    /// It keeps its id, and loses its state.
    pub fn restart_context(&self, id: &str) -> Result<CodeContext> {
        self.call_on_context(Call::Restart(id))
    }

    /// The same for the context that a cell gets which names only `language`.
    pub fn restart_default_context(&self, language: Option<&str>) -> Result<CodeContext> {
        self.call_on_context(Call::RestartDefault(language))
    }

    pub fn remove_context(&self, id: &str) -> Result<CodeContext> {
        self.call_on_context(Call::Remove(id))
    }

    fn call_on_context(&self, call: Call<'_>) -> Result<CodeContext> {
        match self.call(call)? {
            (Answer::Contexts(mut contexts), _) if contexts.len() == 1 => Ok(contexts.remove(0)),
            (_, connection) => Err(out_of_turn(&connection)),
        }
    }

    fn call(&self, call: Call<'_>) -> Result<(Answer, Connection)> {
        let bundles = trust::amended(&self.transport, &self.start.env)?;
        let mut connection = match self.connect() {
            // One that is being killed still takes a connection, and then drops it.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::GuestCrash) => {
                install::install(&self.transport, &self.start.env).and_then(|()| self.connect()).map_err(|error| {
                    if error.kind() == ErrorKind::NotFound { error.with_kind(ErrorKind::GuestCrash) } else { error }
                })?
            }
            other => other?,
        };
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let variable = |entry: &[u8]| text(entry).split_once('=').map(|(name, value)| (name.into(), value.into()));
        let request = wire::Request {
            sandbox: format!("{:x}", self.sandbox_id),
            user: self.start.user.as_deref(),
            folder: self.start.workdir.as_ref().map(|folder| text(folder)),
            env: self.start.env.iter().chain(&bundles).filter_map(|entry| variable(entry)).collect(),
            call,
        };
        let mut line = serde_json::to_vec(&request).expect("a request has only text keys");
        line.push(b'\n');
        connection.write_all(&line).map_err(|symptom| connection.explain(&symptom))?;
        match wire::receive(&mut connection, &mut Line::default())? {
            Answer::Refused { message, is_not_found } => Err(Error::from_guest(
                if is_not_found { ErrorKind::NotFound } else { ErrorKind::Invalid },
                &message,
                "",
            )),
            answer => Ok((answer, connection)),
        }
    }

    fn connect(&self) -> Result<Connection> {
        let mut connection = Connection::request(&self.transport, Request::Interpreter)?;
        match wire::receive(&mut connection, &mut Line::default())? {
            Answer::Ready(1..) => Ok(connection),
            _ => Err(out_of_turn(&connection)),
        }
    }
}

fn out_of_turn(connection: &Connection) -> Error {
    connection.explain(&unexpected(&"an answer of the interpreter's"))
}

impl fmt::Debug for Interpreter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Interpreter").field("user", &self.start.user).finish_non_exhaustive()
    }
}
