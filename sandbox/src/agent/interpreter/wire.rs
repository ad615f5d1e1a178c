//! What the host and the interpreter say to each other, as lines of JSON.
//!
//! The interpreter sends `Ready`, the host one [`Request`], and the interpreter its answers, in frames of contents.
//! Snapshots contain an interpreter, so add only what an older one can ignore, or ask its version first.

use std::collections::BTreeMap;
use std::io;

use cinderbox_protocol::frame::Kind;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::agent::{Connection, Frame, unexpected};
use crate::base::{Result, one_line};

const MAX_ANSWER: usize = 16 << 20;

#[derive(Serialize)]
pub struct Request<'a> {
    /// It differs between clones.
    pub sandbox: String,
    pub user: Option<&'a str>,
    pub folder: Option<String>,
    pub env: BTreeMap<String, String>,
    pub call: Call<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Call<'a> {
    /// Answered with `Queued`, and then with the execution's events up to `Ended`.
    Execute {
        code: &'a str,
        context: Option<&'a str>,
        language: Option<&'a str>,
        env: &'a BTreeMap<String, String>,
        time_limit: Option<f64>,
        is_rehearsal: bool,
    },
    /// This and the rest are answered with `Contexts`.
    Create {
        language: Option<&'a str>,
        cwd: Option<&'a str>,
    },
    List(()),
    Restart(&'a str),
    /// With a language.
    RestartDefault(Option<&'a str>),
    Remove(&'a str),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// With the interpreter's version.
    Ready(u32),
    Refused {
        message: String,
        is_not_found: bool,
    },
    Contexts(Vec<CodeContext>),
    Queued,
    Started(u64),
    Stdout(String),
    Stderr(String),
    Result(Box<CodeResult>),
    Error(CodeError),
    Ended,
}

/// A process in the guest that keeps variables from one cell to the next, in the guest's words.
#[derive(Debug, Deserialize, Serialize)]
pub struct CodeContext {
    pub id: String,
    pub language: String,
    pub cwd: String,
}

/// An exception, or another reason why a cell has failed, in the guest's words.
#[derive(Debug, Deserialize, Serialize)]
pub struct CodeError {
    pub name: String,
    pub value: String,
    pub traceback: String,
}

/// One value in each form that it has, in the guest's words. Pictures and PDF are in base64.
/// JSON stays text, since a tree would take many times its room.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct CodeResult {
    /// It is the cell's last expression, and was not displayed by a call.
    pub is_main_result: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub html: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub markdown: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latex: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub svg: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub png: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jpeg: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pdf: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub javascript: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub json: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chart: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra: Option<Box<RawValue>>,
}

/// The frames of an answer that is not yet whole.
#[derive(Debug, Default)]
pub struct Line(Vec<u8>);

impl Line {
    /// Adds `frame`, which `connection` has just read.
    pub fn add(&mut self, frame: &Frame, connection: &Connection) -> io::Result<Option<Answer>> {
        let piece = connection.payload();
        if !matches!(frame, Frame::Bytes(Kind::Contents)) || piece.is_empty() {
            return Err(frame.as_symptom());
        } else if self.0.len() + piece.len() > MAX_ANSWER {
            return Err(unexpected(&"an answer of over 16 MiB"));
        }
        self.0.extend_from_slice(piece);
        if !piece.ends_with(b"\n") {
            return Ok(None);
        }
        let malformed = |error: serde_json::Error| {
            io::Error::new(io::ErrorKind::InvalidData, one_line(&format!("{:.200}", error.to_string())))
        };
        serde_json::from_slice(&std::mem::take(&mut self.0)).map(Some).map_err(malformed)
    }
}

/// The next answer, within the connection's deadline. A failure of the agent's is an error.
pub fn receive(connection: &mut Connection, line: &mut Line) -> Result<Answer> {
    loop {
        let frame = connection.frame()?;
        if matches!(frame, Frame::Reply(_)) {
            return Err(connection.error_for(frame));
        }
        if let Some(answer) = line.add(&frame, connection).map_err(|symptom| connection.explain(&symptom))? {
            return Ok(answer);
        }
    }
}

/// Snapshots contain an interpreter that speaks like this. Never change these lines.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_are_as_recorded() {
        let env = BTreeMap::from([("A".into(), "b".into())]);
        let (language, time_limit) = (Some("bash"), Some(1.5));
        let call = Call::Execute { code: "1", context: None, language, env: &env, time_limit, is_rehearsal: false };
        let request = Request { sandbox: "f".into(), user: Some("ann"), folder: None, env: env.clone(), call };
        assert_eq!(
            serde_json::to_string(&request).unwrap(),
            r#"{"sandbox":"f","user":"ann","folder":null,"env":{"A":"b"},"call":{"execute":{"code":"1","context":null,"language":"bash","env":{"A":"b"},"time_limit":1.5,"is_rehearsal":false}}}"#
        );
        let create = Call::Create { language, cwd: None };
        assert_eq!(
            serde_json::to_string(&[
                create,
                Call::List(()),
                Call::Restart("c"),
                Call::RestartDefault(None),
                Call::Remove("c")
            ])
            .unwrap(),
            r#"[{"create":{"language":"bash","cwd":null}},{"list":null},{"restart":"c"},{"restart_default":null},{"remove":"c"}]"#
        );
    }

    #[test]
    fn recorded_answers_are_understood() {
        let recorded = r#"[{"ready":1},{"refused":{"message":"m","is_not_found":true}},
            {"contexts":[{"id":"c","language":"python","cwd":"/"}]},{"queued":null},{"started":2},{"stdout":"o"},
            {"stderr":"e"},{"result":{"is_main_result":true,"text":"t","json":[1]}},
            {"error":{"name":"n","value":"v","traceback":"t"}},{"ended":null}]"#;
        use Answer::*;
        let answers: [Answer; 10] = serde_json::from_str(recorded).unwrap();
        let [
            Ready(1),
            Refused { is_not_found: true, .. },
            Contexts(_),
            Queued,
            Started(2),
            Stdout(_),
            Stderr(_),
            Result(result),
            Error(_),
            Ended,
        ] = answers
        else {
            panic!("an answer has changed its meaning")
        };
        assert_eq!(serde_json::to_string(&result).unwrap(), r#"{"is_main_result":true,"text":"t","json":[1]}"#);
    }
}
