//! The Connect protocol with its JSON codec. A message of a stream has an envelope: a byte of flags, and its length
//! as four big-endian bytes. A stream always has the status 200, and its last message says whether it failed.

use std::sync::Arc;
use std::time::Duration;

use hyper::body::Body as _;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};
use hyper::{HeaderMap, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::Caller;
use crate::http::{self, Body, Failure, Reply, Request, Result};

const UNARY_TYPE: &str = "application/json";
pub const STREAM_TYPE: &str = "application/connect+json";
const HEADER_LEN: usize = 5;
const END_OF_STREAM: u8 = 2;
const MAX_MESSAGE: usize = 16 << 20;
const SMALL_CALL: u64 = 64 << 10;

/// What a call's headers say of time.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub deadline: Option<Instant>,
    /// How long a stream may stay silent.
    pub keep_alive: Duration,
}

impl Timing {
    /// Also refuses a call that is in another form than `content_type`.
    pub fn of_call(headers: &HeaderMap, content_type: &str) -> Result<Self> {
        let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let sent_type = text(CONTENT_TYPE.as_str()).and_then(|value| value.split(';').next()).unwrap_or_default();
        if !sent_type.trim().eq_ignore_ascii_case(content_type) {
            let message = format!("the content type {sent_type:.80?} is not supported here; send {content_type}");
            return Err(Failure::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        } else if text(CONTENT_ENCODING.as_str()).is_some_and(|encoding| encoding != "identity") {
            return Err(Failure::unsupported("a compressed call"));
        }
        let number = |name: &str| {
            let parse = |value: &str| value.parse::<u64>().ok().filter(|_| value.len() <= 10);
            let bad = || Failure::invalid(format!("{name} must be a number of at most 10 digits"));
            text(name).map(|value| parse(value).ok_or_else(bad)).transpose()
        };
        let timeout = number("connect-timeout-ms")?.filter(|&time| time > 0).map(Duration::from_millis);
        let keep_alive = Duration::from_secs(number("keepalive-ping-interval")?.unwrap_or(50).max(1));
        Ok(Self { deadline: timeout.map(|timeout| Instant::now() + timeout), keep_alive })
    }

    pub async fn limit<T>(self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match self.deadline {
            Some(deadline) => tokio::time::timeout_at(deadline, work).await.map_err(|_| too_late())?,
            None => work.await,
        }
    }
}

pub fn too_late() -> Failure {
    Failure::new(StatusCode::GATEWAY_TIMEOUT, "the call's deadline has passed")
}

/// A call with one message each way.
pub async fn unary<M: DeserializeOwned, T: Serialize, F: Future<Output = Result<T>>>(
    request: Request,
    caller: Caller,
    method: impl FnOnce(Caller, M) -> F,
) -> Reply {
    let answer = async {
        let timing = Timing::of_call(request.headers(), UNARY_TYPE)?;
        let _place = timing.limit(make_room(&request, &caller)).await?;
        let message = parse(&http::read_body(request.into_body(), MAX_MESSAGE).await?)?;
        timing.limit(method(caller, message)).await
    };
    answer.await.map_or_else(|failure| failure.connect_reply(), |answer| http::json(StatusCode::OK, &answer))
}

/// A call with one message, which a stream answers.
pub async fn streaming<M: DeserializeOwned, F: Future<Output = Result<Body>>>(
    request: Request,
    caller: Caller,
    method: impl FnOnce(Caller, M, Timing) -> F,
) -> Reply {
    let timing = match Timing::of_call(request.headers(), STREAM_TYPE) {
        Ok(timing) => timing,
        Err(failure) => return failure.connect_reply(),
    };
    stream_reply(
        timing
            .limit(async {
                let _place = make_room(&request, &caller).await?;
                let mut inbox = Inbox(http::read_body(request.into_body(), HEADER_LEN + MAX_MESSAGE).await?);
                let message = inbox.take()?.ok_or_else(cut_short)?;
                inbox.finish()?;
                method(caller, message, timing).await
            })
            .await,
    )
}

/// A call is held in memory whole, so those that may be large take turns.
fn make_room(request: &Request, caller: &Caller) -> impl Future<Output = Result<Option<OwnedSemaphorePermit>>> + use<> {
    let is_small = request.body().size_hint().upper().is_some_and(|len| len <= SMALL_CALL);
    let entry = Arc::clone(&caller.running);
    async move { Ok(if is_small { None } else { Some(entry.envd.large_calls.enter().await) }) }
}

pub fn stream_reply(body: Result<Body>) -> Reply {
    let body = body.unwrap_or_else(|failure| {
        let mut bytes = Vec::new();
        put_end(Some(&failure), &mut bytes);
        http::full(bytes)
    });
    http::reply(StatusCode::OK, STREAM_TYPE, body)
}

pub fn put(message: &impl Serialize, out: &mut Vec<u8>) {
    put_flagged(0, message, out);
}

pub fn put_end(failure: Option<&Failure>, out: &mut Vec<u8>) {
    let error = |failure: &Failure| json!({ "error": { "code": failure.connect_code(), "message": failure.message } });
    put_flagged(END_OF_STREAM, &failure.map_or_else(|| json!({}), error), out);
}

fn put_flagged(flags: u8, message: &impl Serialize, out: &mut Vec<u8>) {
    let start = out.len() + HEADER_LEN;
    out.extend_from_slice(&[flags, 0, 0, 0, 0]);
    serde_json::to_writer(&mut *out, message).expect("messages have only text keys");
    let len = u32::try_from(out.len() - start).expect("a message comes from one frame of the guest's");
    out[start - 4..start].copy_from_slice(&len.to_be_bytes());
}

/// What has arrived of a client's stream.
#[derive(Default)]
pub struct Inbox(Vec<u8>);

impl Inbox {
    pub fn add(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// The next message, if all of it is here.
    pub fn take<M: DeserializeOwned>(&mut self) -> Result<Option<M>> {
        let Some((&[flags, a, b, c, d], rest)) = self.0.split_first_chunk() else { return Ok(None) };
        let len = u32::from_be_bytes([a, b, c, d]) as usize;
        if flags != 0 {
            return Err(Failure::unsupported(format_args!("a message with the flags {flags}")));
        } else if len > MAX_MESSAGE {
            return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, format!("a message is over {MAX_MESSAGE} bytes")));
        }
        let Some(message) = rest.get(..len).map(parse).transpose()? else { return Ok(None) };
        self.0.drain(..HEADER_LEN + len);
        Ok(Some(message))
    }

    pub fn finish(self) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { Err(cut_short()) }
    }
}

fn cut_short() -> Failure {
    Failure::invalid("the request does not end with a whole message")
}

fn parse<M: DeserializeOwned>(bytes: &[u8]) -> Result<M> {
    serde_json::from_slice(bytes).map_err(|error| Failure::invalid(format!("bad message: {:.300}", error.to_string())))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn envelopes_are_as_the_protocol_has_them() {
        let mut bytes = Vec::new();
        put(&json!({ "a": 1 }), &mut bytes);
        put_end(None, &mut bytes);
        assert_eq!(bytes, b"\0\0\0\0\x07{\"a\":1}\x02\0\0\0\x02{}");
        bytes.clear();
        put_end(Some(&Failure::not_found("x")), &mut bytes);
        assert_eq!(bytes, b"\x02\0\0\0\x2c{\"error\":{\"code\":\"not_found\",\"message\":\"x\"}}");
    }

    #[test]
    fn messages_may_arrive_byte_by_byte() {
        let (mut inbox, mut messages) = (Inbox::default(), Vec::new());
        for byte in b"\0\0\0\0\x011\0\0\0\0\x02[]\0" {
            inbox.add(&[*byte]);
            messages.extend(inbox.take::<Value>().unwrap());
        }
        assert_eq!(messages, [json!(1), json!([])]);
        assert!(inbox.finish().is_err());
    }

    #[test]
    fn a_huge_compressed_or_malformed_message_is_refused_at_once() {
        for (bytes, status) in [(&b"\0\x01\0\0\x01"[..], 413), (b"\x01\0\0\0\x09", 501), (b"\0\0\0\0\x01{", 400)] {
            assert_eq!(Inbox(bytes.into()).take::<Value>().unwrap_err().status, status);
        }
    }

    #[test]
    fn headers_give_the_deadline_and_must_name_the_json_codec() {
        let timing = |content_type: &str, timeout: &str| {
            let headers = [("content-type", content_type), ("connect-timeout-ms", timeout)];
            let headers = headers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            Timing::of_call(&headers.into_iter().collect(), UNARY_TYPE).map_err(|failure| failure.status.as_u16())
        };
        assert!(timing("application/json; charset=utf-8", "9999999999").unwrap().deadline.is_some());
        assert_eq!(timing(UNARY_TYPE, "0").unwrap().deadline, None);
        assert_eq!(timing(UNARY_TYPE, "18446744073709551615").unwrap_err(), 400);
        assert_eq!(timing("application/proto", "1").unwrap_err(), 415);
    }
}
