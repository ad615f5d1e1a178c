//! Ends a build from another thread.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::agent::Control;

/// Its clones stand for the same build.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    reason: Option<String>,
    /// The command of the latest step.
    command: Option<Control>,
}

impl Cancellation {
    /// Kills the command of the step that runs, and of any later one. The first reason counts.
    pub fn cancel(&self, reason: &str) {
        let mut state = self.lock();
        state.reason.get_or_insert_with(|| reason.into());
        state.command.take().inspect(Control::kill);
    }

    /// Why it was cancelled, if it was.
    pub fn reason(&self) -> Option<String> {
        self.lock().reason.clone()
    }

    pub(super) fn watch(&self, command: Control) {
        let mut state = self.lock();
        match state.reason {
            Some(_) => command.kill(),
            None => state.command = Some(command),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Cancellation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cancellation").field(&self.reason()).finish()
    }
}
