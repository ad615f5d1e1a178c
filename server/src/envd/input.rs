//! The calls that write to a process.

use std::time::Duration;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use cinderbox_sandbox::Job;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Caller;
use super::connect::{self, Inbox, STREAM_TYPE, Timing};
use super::process::{Selection, Selector};
use crate::http::{self, Body, Failure, Reply, Request, Result};
use crate::request_body::RequestBody;

/// A thread writes no more than this for a client that may have gone.
const CHUNK: usize = 64 << 10;
/// A person may be typing into a stream, so it gets longer than other requests.
const MAX_SILENCE: Duration = Duration::from_secs(600);

/// Bytes in base64. A process has only one of the two.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
pub struct SendInput {
    process: Selector,
    input: Input,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Event {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

pub async fn send(caller: Caller, SendInput { process, input }: SendInput) -> Result<Value> {
    write(&caller, &process.find(&caller).await?, input).await.map(|()| json!({}))
}

pub async fn close(caller: Caller, Selection { process }: Selection) -> Result<Value> {
    let job = process.find(&caller).await?;
    caller.state().inputs.run(move || job.close_input()).await.map(|()| json!({}))
}

pub async fn stream(request: Request, caller: Caller) -> Reply {
    match Timing::of_call(request.headers(), STREAM_TYPE) {
        Ok(timing) => connect::stream_reply(timing.limit(relay(request.into_body(), caller)).await),
        Err(failure) => failure.connect_reply(),
    }
}

async fn relay(mut body: RequestBody, caller: Caller) -> Result<Body> {
    let _place = caller.state().input_streams.try_enter("streams of input")?;
    let (mut inbox, mut job) = (Inbox::default(), None);
    let silent = |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "the stream of input was silent for 10 minutes");
    while let Some(frame) = tokio::time::timeout(MAX_SILENCE, body.frame()).await.map_err(silent)? {
        inbox.add(&frame.map_err(Failure::invalid)?.into_data().unwrap_or_default());
        while let Some(event) = inbox.take()? {
            match (event, &job) {
                (Event::Start { process }, _) => job = Some(process.find(&caller).await?),
                (Event::Data { input }, Some(job)) => write(&caller, job, input).await?,
                (Event::Data { .. }, None) => return Err(Failure::invalid("input came before the start event")),
                (Event::Keepalive {}, _) => {}
            }
        }
    }
    inbox.finish()?;
    let mut answer = Vec::new();
    connect::put(&json!({}), &mut answer);
    connect::put_end(None, &mut answer);
    Ok(http::full(answer))
}

async fn write(caller: &Caller, job: &Job, input: Input) -> Result<()> {
    let mut rest = input.decode()?;
    while !rest.is_empty() {
        let (job, chunk) = (job.clone(), rest.split_to(rest.len().min(CHUNK)));
        caller.state().inputs.run(move || job.write(&chunk)).await?;
    }
    Ok(())
}

impl Input {
    /// Protobuf's JSON permits either alphabet, with or without padding.
    fn decode(self) -> Result<Bytes> {
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        let text = text.trim_end_matches('=');
        let bytes = BASE64_STANDARD_NO_PAD.decode(text).or_else(|_| BASE64_URL_SAFE_NO_PAD.decode(text));
        bytes.map(Into::into).map_err(|error| Failure::invalid(format!("the input is not base64: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_comes_in_either_alphabet() {
        let decode = |input| serde_json::from_value::<Input>(input).unwrap().decode();
        assert_eq!(decode(json!({ "stdin": "+/8=" })).unwrap(), [0xfb, 0xff][..]);
        assert_eq!(decode(json!({ "pty": "-_8" })).unwrap(), [0xfb, 0xff][..]);
        assert!(decode(json!({ "stdin": "not base64" })).is_err());
    }
}
