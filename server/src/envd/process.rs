//! The process service, but for [input](super::input).

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cinderbox_sandbox::{
    Command, Error, Follower, Job, JobEvent, JobInfo, NetworkDenial, Report, Sandbox, TerminalSize,
};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Caller;
use super::connect::Timing;
use super::health::Pausing;
use super::stream::{self, Next, Source};
use crate::http::{Body, Failure, Result, blocking};
use crate::log;

/// A longer label leaves out the arguments and variables.
const MAX_LABEL: usize = 64 << 10;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

/// What the guest keeps for us with each job.
#[derive(Default, Deserialize, Serialize)]
struct Label {
    config: Config,
    tag: Option<String>,
    has_terminal: bool,
    /// In milliseconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    started_at: Option<u64>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: Size,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u16,
    rows: u16,
}

#[derive(Deserialize)]
pub struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Deserialize)]
pub struct Selection {
    pub process: Selector,
}

#[derive(Deserialize)]
pub struct Update {
    process: Selector,
    pty: Option<Pty>,
}

#[derive(Deserialize)]
pub struct SendSignal {
    process: Selector,
    /// An enum comes as its name or its number.
    signal: Value,
}

/// The deadline kills the command, whether or not the client is still there.
pub async fn start(caller: Caller, start: Start, timing: Timing) -> Result<Body> {
    let Start { process: config, pty, tag, stdin } = start;
    let (running, user) = (&caller.running, caller.user());
    let mut command = Command::new([&config.cmd].into_iter().chain(&config.args));
    let login = user.into_iter().flat_map(|user| ["USER", "LOGNAME"].map(|name| (name.into(), user.into())));
    let given = running.env.iter().chain(&config.envs).map(|(name, value)| (name.into(), value.into()));
    command.env = login.chain(given).collect();
    command.user = user.map(String::from);
    command.workdir = config.cwd.as_deref().filter(|cwd| !cwd.is_empty()).or(running.workdir_of(user)).map(Into::into);
    command.terminal = pty.map(Pty::size);
    command.stdin = stdin.unwrap_or(true) || pty.is_some();
    command.timeout = timing.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));

    let (sandbox, operators_limit) = (running.sandbox.clone(), running.command_timeout);
    let label = Label { config, tag, has_terminal: pty.is_some(), started_at: log::now().try_into().ok() }.encode();
    // A client's own deadline must not cost it the whole sandbox, if a kill is slow.
    let spawn = move || match operators_limit {
        Some(limit) => sandbox.spawn_within(&command, &label, limit),
        None => sandbox.spawn(&command, &label),
    };
    // A missing program is a bad argument: to the SDKs, "not found" would speak of a process.
    let follower = caller.state().calls.run(spawn).await.map_err(|failure| {
        if failure.status.is_client_error() { Failure::invalid(failure.message) } else { failure }
    })?;
    follow(&caller, follower, timing)
}

/// The deadline only ends the stream.
pub async fn connect(caller: Caller, Selection { process }: Selection, timing: Timing) -> Result<Body> {
    let job = process.find(&caller).await?;
    let follower = caller.state().calls.run(move || job.follow()).await?;
    follow(&caller, follower, timing)
}

pub async fn list(caller: Caller, _: IgnoredAny) -> Result<Value> {
    let describe = |JobInfo { pid, label, .. }| {
        let Label { config, tag, .. } = Label::decode(&label);
        json!({ "pid": pid, "config": config, "tag": tag })
    };
    Ok(json!({ "processes": jobs(&caller).await?.into_iter().map(describe).collect::<Value>() }))
}

pub async fn update(caller: Caller, Update { process, pty }: Update) -> Result<Value> {
    let job = process.find(&caller).await?;
    caller.state().calls.run(move || pty.map_or(Ok(()), |pty| job.resize(pty.size()))).await?;
    Ok(json!({}))
}

pub async fn signal(caller: Caller, SendSignal { process, signal }: SendSignal) -> Result<Value> {
    let known = [("SIGNAL_SIGKILL", 9), ("SIGNAL_SIGTERM", 15)];
    let found = known.into_iter().find(|&(name, number)| signal == name || signal == number);
    let (_, number) = found.ok_or_else(|| Failure::invalid("the signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM"))?;
    let job = process.find(&caller).await?;
    caller.state().calls.run(move || job.signal(number)).await?;
    Ok(json!({}))
}

async fn jobs(caller: &Caller) -> Result<Vec<JobInfo>> {
    let sandbox = caller.running.sandbox.clone();
    caller.state().calls.run(move || sandbox.jobs()).await
}

impl Selector {
    pub(super) async fn find(self, caller: &Caller) -> Result<Job> {
        let pid = match self {
            Self::Pid(pid) => pid,
            Self::Tag(tag) => {
                let has_tag = |job: &JobInfo| Label::decode(&job.label).tag.as_ref() == Some(&tag);
                let found = jobs(caller).await?.into_iter().rfind(has_tag);
                found.ok_or_else(|| Failure::not_found(format!("no command has the tag {tag:.100}")))?.pid
            }
        };
        Ok(caller.running.sandbox.job(pid))
    }
}

impl Label {
    fn encode(mut self) -> String {
        let whole = json!(self).to_string();
        if whole.len() <= MAX_LABEL {
            return whole;
        }
        (self.config.args, self.config.envs) = Default::default();
        json!(self).to_string()
    }

    /// The guest may have changed it, and a job that another program started has a label of its own.
    fn decode(label: &str) -> Self {
        serde_json::from_str(label).unwrap_or_default()
    }
}

impl Pty {
    fn size(self) -> TerminalSize {
        TerminalSize { rows: self.size.rows, columns: self.size.cols }
    }
}

struct Output {
    sandbox: Sandbox,
    pausing: Pausing,
    follower: Follower,
    has_terminal: bool,
    started_at: SystemTime,
}

fn follow(caller: &Caller, follower: Follower, timing: Timing) -> Result<Body> {
    let first = json!({ "event": { "start": { "pid": follower.pid() } } });
    let Label { has_terminal, started_at, .. } = Label::decode(follower.label());
    let started_at = started_at.and_then(|time| SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(time)));
    let started_at = started_at.unwrap_or_else(SystemTime::now);
    let (sandbox, pausing) = (caller.running.sandbox.clone(), caller.state().pausing.clone());
    stream::events(&first, Output { sandbox, pausing, follower, has_terminal, started_at }, timing)
}

impl Source for Output {
    fn descriptor(&self) -> RawFd {
        self.follower.as_fd().as_raw_fd()
    }

    fn next(&mut self) -> Result<Next> {
        let data = |name: &str, bytes| json!({ "event": { "data": { name: BASE64_STANDARD.encode(bytes) } } });
        Ok(match self.follower.try_next().map_err(|error| self.pausing.explain(error))? {
            Some(JobEvent::Stdout(bytes)) if self.has_terminal => Next::Message(data("pty", bytes)),
            Some(JobEvent::Stdout(bytes)) => Next::Message(data("stdout", bytes)),
            Some(JobEvent::Stderr(bytes)) => Next::Message(data("stderr", bytes)),
            Some(JobEvent::Ended(report)) => {
                Next::Last(Box::pin(explain_end(self.sandbox.clone(), self.started_at, report)))
            }
            _ => Next::Nothing,
        })
    }

    fn keep_alive() -> Value {
        json!({ "event": { "keepalive": {} } })
    }
}

/// Only a command that failed has an error, so only then are the denials wanted.
async fn explain_end(sandbox: Sandbox, started_at: SystemTime, report: Box<Report>) -> Value {
    let denials = match report.exit_code {
        Some(0) => Vec::new(),
        _ => blocking(move || sandbox.denials_since(started_at)).await.unwrap_or_default(),
    };
    end_event(report.exit_code, report.signal, report.error(), &denials)
}

/// The SDKs raise an exception for any code but 0, and know a signal as the code -1.
fn end_event(code: Option<u8>, signal: Option<u8>, cause: Option<&Error>, denials: &[NetworkDenial]) -> Value {
    let status = match (code, signal.unwrap_or_default()) {
        (Some(code), _) => format!("exit status {code}"),
        (None, 9) => "signal: killed".into(),
        (None, 15) => "signal: terminated".into(),
        (None, signal) => format!("signal: {signal}"),
    };
    let mut end = json!({ "exitCode": code.map_or(-1, i32::from), "exited": code.is_some(), "status": status });
    if code != Some(0) {
        let lines = [cause.map_or(status, Error::message)].into_iter().chain(denials.iter().map(ToString::to_string));
        end["error"] = lines.collect::<Vec<_>>().join("\n").into();
    }
    json!({ "event": { "end": end } })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failure_ends_with_an_error() {
        let end = |code, signal, cause: Option<&str>| {
            let parts = cause.and_then(|cause| cause.split_once("\n  "));
            let error = parts.map(|(message, remedy)| Error::new(cinderbox_sandbox::ErrorKind::Limit, message, remedy));
            end_event(code, signal, error.as_ref(), &[])["event"]["end"].take()
        };
        assert_eq!(end(Some(0), None, None), json!({ "exitCode": 0, "exited": true, "status": "exit status 0" }));
        assert_eq!(end(Some(3), None, None)["error"], "exit status 3");
        let killed = json!({ "exitCode": -1, "exited": false, "status": "signal: killed", "error": "no memory" });
        assert_eq!(end(None, Some(9), Some("no memory\n  a remedy for the command line")), killed);
    }

    /// A paused guest keeps its jobs' labels across upgrades. Never change this text.
    #[test]
    fn a_label_is_as_recorded() {
        let recorded =
            r#"{"config":{"args":["-l"],"cmd":"ls","cwd":"/app","envs":{"A":"b"}},"has_terminal":true,"tag":"t"}"#;
        let Label { config, tag, has_terminal, .. } = Label::decode(recorded);
        assert_eq!(
            json!([config.cmd, config.args, config.envs, config.cwd]),
            json!(["ls", ["-l"], { "A": "b" }, "/app"])
        );
        assert_eq!((tag.as_deref(), has_terminal), (Some("t"), true));
        assert_eq!(json!(Label::decode(recorded)), serde_json::from_str::<Value>(recorded).unwrap());
    }

    #[test]
    fn a_huge_command_keeps_its_program_and_tag() {
        let config = Config { cmd: "sh".into(), args: vec!["x".repeat(MAX_LABEL)], ..Config::default() };
        let label =
            Label::decode(&Label { config, tag: Some("t".into()), has_terminal: true, started_at: None }.encode());
        assert_eq!((&*label.config.cmd, label.config.args.len(), label.tag.as_deref()), ("sh", 0, Some("t")));
        assert!(label.has_terminal);
    }
}
