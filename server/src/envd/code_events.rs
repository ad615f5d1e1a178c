//! What a cell of code does, as the lines of JSON that the SDKs read. A client that goes away interrupts the cell.

use std::io;
use std::time::{Duration, SystemTime};

use cinderbox_sandbox::{CodeError, CodeEvent, CodeExecution, CodeResult, Sandbox};
use serde::Serialize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::health::Pausing;
use super::stream::{self, PIECE, Step};
use crate::http::{Body, Result, blocking};
use crate::log;
use crate::running::RunningSandbox;

/// Proxies close a connection that is silent for long.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Line {
    NumberOfExecutions { execution_count: u64 },
    Stdout { text: String, timestamp: i64 },
    Stderr { text: String, timestamp: i64 },
    Result(Box<CodeResult>),
    Error(CodeError),
    Keepalive,
    EndOfExecution,
}

struct Events {
    execution: AsyncFd<CodeExecution>,
    sandbox: Sandbox,
    pausing: Pausing,
    began: SystemTime,
    _place: OwnedSemaphorePermit,
}

pub fn body(
    execution: CodeExecution,
    running: &RunningSandbox,
    began: SystemTime,
    place: OwnedSemaphorePermit,
) -> Result<Body> {
    // SAFETY: an execution owns its descriptor, and keeps that same one until it is dropped, which `AsyncFd` does last.
    let execution = unsafe { AsyncFd::register_with_interest(execution, Interest::READABLE) };
    let execution = execution.map_err(|error| stream::cannot_wait(error.into()))?;
    let (sandbox, pausing) = (running.sandbox.clone(), running.envd.pausing.clone());
    Ok(stream::unfold(Events { execution, sandbox, pausing, began, _place: place }, Events::step))
}

impl Events {
    /// A lost guest cuts the connection. The SDKs then ask whether the sandbox is still there.
    async fn step(mut self) -> Step<Self> {
        let (mut piece, silent_until) = (Vec::new(), Instant::now() + KEEP_ALIVE);
        while piece.len() < PIECE {
            let event = match self.execution.get_mut().try_next() {
                // Its client would otherwise ask `/health`, and so might resume the sandbox.
                Err(_) if self.pausing.is_on() => return Ok(([piece, end_by_pause()].concat(), None)),
                event => event.map_err(io::Error::other)?,
            };
            let line = match event {
                Some(event) => self.describe(event).await,
                None if !piece.is_empty() => break,
                None if Instant::now() >= silent_until => Line::Keepalive,
                None => {
                    if let Ok(ready) = tokio::time::timeout_at(silent_until, self.execution.readable()).await {
                        ready?.clear_ready();
                    }
                    continue;
                }
            };
            piece.extend(line.encode().as_bytes());
            if matches!(line, Line::EndOfExecution) {
                return Ok((piece, None));
            }
        }
        Ok((piece, Some(self)))
    }

    async fn describe(&self, event: CodeEvent) -> Line {
        // The SDKs' types say that it is in nanoseconds.
        let timestamp = log::now().saturating_mul(1_000_000);
        match event {
            CodeEvent::Started(execution_count) => Line::NumberOfExecutions { execution_count },
            CodeEvent::Stdout(text) => Line::Stdout { text, timestamp },
            CodeEvent::Stderr(text) => Line::Stderr { text, timestamp },
            CodeEvent::Result(result) => Line::Result(result),
            CodeEvent::Error(mut error) => {
                let (sandbox, began) = (self.sandbox.clone(), self.began);
                for denial in blocking(move || sandbox.denials_since(began)).await.unwrap_or_default() {
                    error.traceback = format!("{}\n{denial}\n", error.traceback.trim_end());
                }
                Line::Error(error)
            }
            CodeEvent::Ended => Line::EndOfExecution,
        }
    }
}

fn end_by_pause() -> Vec<u8> {
    let value = "the sandbox was paused, and the code is interrupted when it resumes".into();
    let error = Line::Error(CodeError { name: "SandboxPaused".into(), value, traceback: String::new() });
    (error.encode() + &Line::EndOfExecution.encode()).into()
}

impl Line {
    /// Python's client also ends a line at the last three of these. A result's JSON is the guest's own text, which may
    /// have the first two between its values.
    fn encode(&self) -> String {
        let mut line = serde_json::to_string(self).expect("a line has only text keys");
        for (end, spelling) in
            [('\n', " "), ('\r', " "), ('\u{85}', "\\u0085"), ('\u{2028}', "\\u2028"), ('\u{2029}', "\\u2029")]
        {
            if line.contains(end) {
                line = line.replace(end, spelling);
            }
        }
        line + "\n"
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn nothing_of_the_guests_breaks_a_line() {
        let result = "{\"text\":\"a\\n\u{85}\u{2028}\u{2029}\",\"json\":[1,\r\n\n2]}";
        let line = Line::Result(serde_json::from_str(result).unwrap()).encode();
        assert_eq!(line.find(['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}']), Some(line.len() - 1));
        let whole =
            json!({ "type": "result", "is_main_result": false, "text": "a\n\u{85}\u{2028}\u{2029}", "json": [1, 2] });
        assert_eq!(serde_json::from_str::<Value>(&line).unwrap(), whole);
    }
}
