//! A file or a tree that a run copies in or out.

use std::path::PathBuf;

use serde::Serialize;

use super::Options;

/// One copy between the host and the guest. A relative path in the guest starts at the command's working folder.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfer {
    /// A file or a folder, or a symlink to one. With `/` or `/.` at its end, it stands for the folder's contents.
    pub source: PathBuf,
    /// The path that the copy is to have, or with `/` or `.` at its end the folder to put it in. A file also goes
    /// into a folder that is there already, and a folder is merged with one. Missing parents are created.
    pub destination: PathBuf,
}

/// What became of one of a run's [`outputs`](field@Options::outputs).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct OutputReport {
    /// The absolute path in the guest.
    pub source: String,
    /// The path on the host, as it was given.
    pub destination: String,
    /// Whether it arrived.
    pub outcome: OutputOutcome,
    /// The contents of its files, without holes, if it was copied.
    pub bytes: u64,
    /// How many devices, FIFOs and sockets were left out of it.
    pub skipped: u64,
    /// Whether the destination holds a file that was there before the run, and could be taken for a part of the output.
    pub has_older_files: bool,
    /// What the user should know of it. It is safe to print.
    pub message: Option<String>,
}

/// Whether an output arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OutputOutcome {
    /// It is on the host.
    Copied,
    /// The guest has no such file or folder.
    Missing,
    /// The guest ended with the command, so nothing could be read.
    Lost,
    /// The copy failed, and only the files that were complete remain. That turns the status 0 into 125.
    Failed,
}

impl Options {
    /// Adds one of the [`inputs`](field@Self::inputs), from the host's `source` to the guest's `destination`.
    #[must_use]
    pub fn input(mut self, source: impl Into<PathBuf>, destination: impl Into<PathBuf>) -> Self {
        self.inputs.push(Transfer { source: source.into(), destination: destination.into() });
        self
    }

    /// Adds one of the [`outputs`](field@Self::outputs), from the guest's `source` to the host's `destination`.
    #[must_use]
    pub fn output(mut self, source: impl Into<PathBuf>, destination: impl Into<PathBuf>) -> Self {
        self.outputs.push(Transfer { source: source.into(), destination: destination.into() });
        self
    }
}
