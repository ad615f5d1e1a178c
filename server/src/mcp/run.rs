//! The tool that runs a command.

use std::io::Write;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use cinderbox_sandbox::{Command, Control, Ending, ErrorKind, NetworkDenial, Report, Result, Sandbox};
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::json;

use super::excerpt::Excerpt;
use super::invalid;
use crate::lock;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    /// A command line for bash, or for sh if the image has no bash
    command: String,
    /// Seconds until the command and all that it started are killed; 60 if not given
    timeout: Option<f64>,
    /// Text for its standard input
    stdin: Option<String>,
    /// The folder to run it in
    folder: Option<String>,
}

/// Whether the client still wants a call's result, and the command to kill if not.
#[derive(Default)]
pub struct Interest(Mutex<(bool, Option<Control>)>);

impl Interest {
    pub fn cancel(&self) {
        let control = std::mem::replace(&mut *lock(&self.0), (true, None)).1;
        if let Some(control) = control {
            control.kill();
        }
    }

    pub fn check(&self) -> Result<()> {
        if lock(&self.0).0 { Err(invalid("the call was cancelled", "")) } else { Ok(()) }
    }

    fn follow(&self, control: Control) {
        lock(&self.0).1 = Some(control);
        if self.check().is_err() {
            self.cancel();
        }
    }
}

impl Run {
    /// `limit` is the operator's, which no call can raise.
    pub fn perform(&self, sandbox: &Sandbox, limit: Option<Duration>, interest: &Interest) -> Result<CallToolResult> {
        let mut command = Command::new(["bash", "-c", &self.command]);
        command.timeout = Some(time_limit(self.timeout, limit)?);
        command.workdir = self.folder.as_ref().map(|folder| sandbox.workdir().join(folder));
        command.stdin = self.stdin.is_some();
        let began = SystemTime::now();
        let mut streams = [Excerpt::default(), Excerpt::default()];
        let mut report = self.execute(sandbox, &command, &mut streams, interest)?;
        if report.ending == Ending::NotFound {
            command.argv[0] = "/bin/sh".into();
            report = self.execute(sandbox, &command, &mut streams, interest)?;
        }

        let mut status = match (report.ending, report.error()) {
            (Ending::GuestCrash | Ending::GuestShutdown | Ending::CpuTimeLimit | Ending::Failure, Some(error)) => {
                return Err(error.clone());
            }
            (Ending::OutOfMemory, Some(error)) => {
                format!("exit status {}: {}\n  only the user can give it more", report.status, error.message())
            }
            (_, Some(error)) => format!("exit status {}: {error}", report.status),
            (_, None) => format!("exit status {}", report.status),
        };
        if report.oom_killed && report.ending != Ending::OutOfMemory {
            status += "; a process was killed because the guest ran out of memory, and only the user can give it more";
        }
        let [stdout, stderr] = streams.map(|stream| stream.into_text("to see them, send the output to a file"));
        let network = describe_denials(&sandbox.denials_since(began).unwrap_or_default());
        // Programs take all that follows the status of a quiet success for its output, so that gains no block.
        let is_quiet_success = report.status == 0 && stderr.is_empty();
        let structured = (is_quiet_success && !network.is_empty())
            .then(|| json!({ "status": status, "stdout": stdout, "network": network }));
        let network = if is_quiet_success { String::new() } else { network };
        let parts = [("stdout", stdout), ("stderr", stderr), ("network", network)];
        let shown =
            parts.into_iter().filter(|(_, text)| !text.is_empty()).map(|(name, text)| format!("{name}:\n{text}"));
        let blocks = [status].into_iter().chain(shown).map(ContentBlock::text).collect();
        let mut result = match report.ending {
            Ending::Exit | Ending::Signal => CallToolResult::success(blocks),
            _ => CallToolResult::error(blocks),
        };
        result.structured_content = structured;
        Ok(result)
    }

    fn execute(
        &self,
        sandbox: &Sandbox,
        command: &Command,
        [stdout, stderr]: &mut [Excerpt; 2],
        interest: &Interest,
    ) -> Result<Report> {
        interest.check()?;
        let mut process = sandbox.exec(command).map_err(|error| match error.kind() {
            ErrorKind::Invalid => invalid(error.message(), "check `folder`, and give binary or long data as `stdin`"),
            _ => error,
        })?;
        interest.follow(process.control());
        let input = process.take_input().zip(self.stdin.as_ref());
        Ok(std::thread::scope(|scope| {
            if let Some((mut input, text)) = input {
                // A command need not read all of it, and its end interrupts the write.
                scope.spawn(move || input.write_all(text.as_bytes()));
            }
            process.wait(stdout, stderr)
        }))
    }
}

/// A call's timeout in seconds, cut to the operator's `limit`.
pub fn time_limit(seconds: Option<f64>, limit: Option<Duration>) -> Result<Duration> {
    let timeout = match seconds.map(Duration::try_from_secs_f64) {
        None => DEFAULT_TIMEOUT,
        Some(Ok(timeout)) if !timeout.is_zero() => timeout,
        Some(_) => return Err(invalid("that is no timeout", "give a number of seconds above 0")),
    };
    Ok(limit.map_or(timeout, |limit| limit.min(timeout)))
}

pub fn describe_denials(denials: &[NetworkDenial]) -> String {
    let mut lines: Vec<_> = denials.iter().map(ToString::to_string).collect();
    if denials.iter().any(|denial| denial.by_policy) {
        lines.push("Only the user can allow more. Trying again will not help.".into());
    }
    lines.join("\n")
}
