//! What a run copies out of its guest, and what it reports of that.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use cinderbox_protocol::tree::abridge;

use super::last_name;
use super::output::{Fetched, Output};
use crate::agent::Transport;
use crate::base::{Context, Error, Result, lock, one_line};
use crate::types::{Ending, OutputOutcome, OutputReport, Report, Transfer};

#[derive(Default)]
pub struct Outputs {
    outputs: Vec<Output>,
    /// The command's working folder.
    workdir: PathBuf,
    is_fetching: Mutex<bool>,
    fetched: Condvar,
}

impl Outputs {
    /// Creates the destinations' parents, and refuses a destination that cannot be written to.
    pub fn prepare(transfers: &[Transfer]) -> Result<Self> {
        let outputs: Vec<_> = transfers.iter().map(Output::prepare).collect::<Result<_>>()?;
        let mut places = BTreeSet::new();
        // The contents of several folders may be merged on purpose.
        for output in outputs.iter().filter(|output| last_name(&output.transfer.source).is_some()) {
            if let Some(taken) = places.replace(output.place_of_file()) {
                let problem = format!("two outputs would both be copied to {}", abridge(&taken));
                return Err(Error::invalid(problem, "give each its own destination, or merge folders with SRC/."));
            }
        }
        Ok(Self { outputs, ..Self::default() })
    }

    pub fn is_empty(&self) -> bool {
        self.outputs.is_empty()
    }

    /// The command is about to start in `workdir`, so this removes the files that could be taken for its results.
    /// One stays if it was `copied_in` to be changed and come back, since it may be the user's only copy.
    pub fn expect<'a>(&mut self, workdir: PathBuf, copied_in: impl Iterator<Item = &'a Path>) -> Result<()> {
        let copied_in: Vec<_> = copied_in.collect();
        for output in &self.outputs {
            let (place, source) = (output.place(), workdir.join(&output.transfer.source));
            let comes_back = |input: &&Path| place.strip_prefix(input).is_ok_and(|rest| source.ends_with(rest));
            if place.is_file() && !copied_in.iter().any(comes_back) {
                fs::remove_file(&place).on("replace the output", &place)?;
            }
        }
        self.workdir = workdir;
        Ok(())
    }

    /// Copies them after the command of `report`, and adds to that. Each may take `limit` bytes of the host's disk.
    pub fn fetch(&self, transport: &Arc<dyn Transport>, limit: u64, report: &mut Report) {
        *lock(&self.is_fetching) = true;
        report.outputs =
            self.outputs.iter().map(|output| self.fetch_one(output, transport, limit, report.ending)).collect();
        *lock(&self.is_fetching) = false;
        self.fetched.notify_all();

        if report.status == 0 && report.outputs.iter().any(|output| output.outcome == OutputOutcome::Failed) {
            (report.status, report.ending) = (125, Ending::Failure);
            report.message = Some("the command succeeded, but not all of its outputs were copied".into());
        }
    }

    /// Waits up to `time` for the copies to end, and says whether they are still going on.
    pub fn is_fetching_after(&self, time: Duration) -> bool {
        let waited = self.fetched.wait_timeout_while(lock(&self.is_fetching), time, |is_fetching| *is_fetching);
        *waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn fetch_one(&self, output: &Output, transport: &Arc<dyn Transport>, limit: u64, ending: Ending) -> OutputReport {
        let source = self.workdir.join(&output.transfer.source);
        let (mut bytes, mut skipped, mut is_one_file) = (0, 0, false);
        let (outcome, news) = match why_lost(ending) {
            Some(why) => (OutputOutcome::Lost, Some(format!("is lost: {why}"))),
            None => match output.fetch(transport, &source, limit) {
                Ok(Some(Fetched { copied, is_folder })) => {
                    (bytes, skipped, is_one_file) = (copied.bytes, copied.skipped, !is_folder);
                    (OutputOutcome::Copied, copied.describe_skipped().as_deref().map(one_line))
                }
                Ok(None) => (OutputOutcome::Missing, Some("is missing: the guest has no such file or folder".into())),
                Err(error) => (OutputOutcome::Failed, Some(format!("was not copied: {error}"))),
            },
        };
        let older = if is_one_file { None } else { output.older_file() };
        let stale = older.as_deref().map(|path| {
            format!("has older files in its place, which are not from this run, such as {}", one_line(&abridge(path)))
        });
        let sentences: Vec<_> = [news, stale].into_iter().flatten().collect();
        let name = one_line(&abridge(&source));
        OutputReport {
            source: source.to_string_lossy().into(),
            destination: output.transfer.destination.to_string_lossy().into(),
            outcome,
            bytes,
            skipped,
            has_older_files: older.is_some(),
            message: (!sentences.is_empty()).then(|| format!("the output {name} {}", sentences.join("\n  it "))),
        }
    }
}

/// Why there is no guest to ask after this `ending`.
fn why_lost(ending: Ending) -> Option<&'static str> {
    match ending {
        Ending::CpuTimeLimit => Some("--cpu-time ends the whole guest, while --timeout ends only the command"),
        Ending::GuestCrash => Some("the guest crashed"),
        Ending::GuestShutdown => Some("the guest shut down"),
        _ => None,
    }
}
