//! What `doctor` finds.

use serde::Serialize;

use crate::base::{Result, printable};

/// One finding of [`Store::doctor`](crate::Store::doctor).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// What was checked, in one word.
    pub name: &'static str,
    /// Whether it is a problem.
    pub verdict: Verdict,
    /// What was found, and for a problem its remedy. It is safe to print.
    pub detail: String,
}

/// How serious the finding of a [`Check`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    /// Nothing needs doing.
    Ok,
    /// Sandboxes run, but less well than they could.
    Warning,
    /// No sandbox runs until it is mended.
    Failure,
}

impl Check {
    pub(crate) fn new(name: &'static str, if_not: Verdict, result: Result<String>) -> Self {
        match result {
            Ok(detail) => Self { name, verdict: Verdict::Ok, detail: printable(detail.as_bytes()) },
            Err(error) => Self { name, verdict: if_not, detail: error.to_string() },
        }
    }
}
