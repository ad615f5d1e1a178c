//! Runs a template's start command, and waits until its ready command succeeds.

use std::io::Write;
use std::time::{Duration, Instant};

use cinderbox_sandbox::steps::shell_command;
use cinderbox_sandbox::{BuildOptions, Detached, JobOutput, JobRecord, Sandbox, printable};

use super::catalog::Startup;
use super::queue::Place;
use crate::fleet::error::{FleetError, Result};

/// These two are E2B's.
const READY_LIMIT: Duration = Duration::from_secs(600);
const WITHOUT_READY: &str = "sleep 20";
/// The pause between two looks at the guest doubles from the first to the second.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A command that nobody follows, so that it can never stall on its output in a sandbox from the snapshot.
struct Job<'a> {
    sandbox: &'a Sandbox,
    id: u64,
    /// How many bytes of its output have been logged or lost.
    shown: u64,
}

pub fn run(sandbox: &Sandbox, startup: &Startup, options: &BuildOptions, place: &Place) -> Result<()> {
    let launch = |text: &str| Job::start(sandbox, text, startup);
    let title = |what: &str, text: &str| {
        place.log.info(&format!("[finalize] {what} {:.1000}", printable(text.as_bytes()).replace('\n', "\\n")));
    };
    startup.start.iter().for_each(|text| title("start", text));
    let mut start = startup.start.as_deref().map(launch).transpose()?;
    let ready_text = startup.ready.as_deref().unwrap_or(WITHOUT_READY);
    title("wait for", ready_text);
    let (mut ready, began, mut pause) = (launch(ready_text)?, Instant::now(), SHORTEST_PAUSE);
    let (mut start_output, mut ready_output) = (options.output(), options.output());
    loop {
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(2 * pause);
        place.check()?;
        let records = sandbox.job_records()?;
        if let Some(start) = &mut start {
            start.show(&mut start_output);
            if let Some(status @ 1..) = start.status(&records) {
                return Err(FleetError::Invalid(format!("the start command failed with status {status}")));
            }
        }
        ready.show(&mut ready_output);
        match ready.status(&records) {
            Some(0) => return Ok(()),
            _ if began.elapsed() > READY_LIMIT => {
                let minutes = READY_LIMIT.as_secs() / 60;
                return Err(FleetError::Invalid(format!("the ready command did not succeed within {minutes} minutes")));
            }
            Some(_) => ready = launch(ready_text)?,
            None => {}
        }
    }
}

impl<'a> Job<'a> {
    fn start(sandbox: &'a Sandbox, text: &str, Startup { user, workdir, .. }: &Startup) -> Result<Self> {
        match sandbox.exec_detached(&shell_command(text, user.as_deref(), workdir.as_deref())) {
            Ok(Detached::Started(id)) => Ok(Self { sandbox, id, shown: 0 }),
            Ok(Detached::Failed(_)) => Err(FleetError::Invalid("the image has no /bin/sh to run the command".into())),
            Err(error) => Err(FleetError::Invalid(format!("cannot run the command: {}", error.message()))),
        }
    }

    fn status(&self, records: &[JobRecord]) -> Option<u8> {
        records.iter().find(|record| record.id == self.id)?.status
    }

    /// Logs what it has written since the last call.
    fn show(&mut self, output: &mut impl Write) {
        // The guest forgets a job that has ended, once some hundred others have.
        let Ok(pieces) = self.sandbox.job_log(self.id, false) else { return };
        let mut position = 0_u64;
        for piece in pieces.map_while(std::result::Result::ok) {
            let bytes = match piece {
                JobOutput::Stdout(bytes) | JobOutput::Stderr(bytes) => bytes,
                JobOutput::Dropped(count) => {
                    position = position.saturating_add(count);
                    continue;
                }
                _ => continue,
            };
            let old = usize::try_from(self.shown.saturating_sub(position)).unwrap_or(usize::MAX);
            let _ = output.write_all(bytes.get(old..).unwrap_or_default());
            position = position.saturating_add(bytes.len() as u64);
        }
        self.shown = self.shown.max(position);
    }
}
