//! One request to a guest's server, its reply, and the WebSocket that may follow. The server is hostile.

use std::error::Error;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Bytes};
use hyper::client::conn::http1;
use hyper::header::UPGRADE;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::upstream::{TIMEOUT, Upstream};
use super::{bad_gateway, headers};
use crate::http::{self, Failure, Reply, Result};

/// For the head of a reply, and for a piece of its body.
const BUFFER: usize = 64 << 10;
const MAX_HEADERS: usize = 100;
/// How long one side of a WebSocket may go on after the other has ended.
const LINGER: Duration = Duration::from_secs(5);

/// It begins when the client's connection has left HTTP.
pub type Tunnel = Pin<Box<dyn Future<Output = ()> + Send>>;

/// `guard` is dropped when the reply's body or the tunnel is, and the connection to the guest ends then too.
pub async fn run(
    mut request: Request<impl Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static>,
    guest: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    guard: impl Send + 'static,
) -> Result<(Reply, Option<Tunnel>)> {
    let is_head = request.method() == Method::HEAD;
    let client = request.headers().contains_key(UPGRADE).then(|| hyper::upgrade::on(&mut request));
    let has_answered = Arc::new(AtomicBool::new(false));
    let stream = TokioIo::new(Upstream::new(guest, Arc::clone(&has_answered)));
    let mut builder = http1::Builder::new();
    builder.max_buf_size(BUFFER).max_headers(MAX_HEADERS).title_case_headers(true);
    let (mut sender, connection) = builder.handshake(stream).await.map_err(failure)?;
    // The request is queued first, or a server that speaks at once would seem to do so unasked.
    let (answer, mut driver) = (sender.send_request(request), JoinSet::new());
    driver.spawn(connection.with_upgrades());
    let mut answer = answer.await.map_err(failure)?;
    has_answered.store(true, Ordering::Relaxed);

    let guest = (answer.status() == StatusCode::SWITCHING_PROTOCOLS).then(|| hyper::upgrade::on(&mut answer));
    let ((mut head, body), held) = (answer.into_parts(), (guard, driver));
    headers::for_client(&mut head.headers, head.status, is_head)?;
    let (body, tunnel) = match (client, guest) {
        (Some(client), Some(guest)) => {
            let tunnel: Tunnel = Box::pin(async move {
                join(client, guest).await;
                drop(held);
            });
            (http::full(""), Some(tunnel))
        }
        (None, Some(_)) => return Err(bad_gateway("the sandbox's server switched protocols unasked".into())),
        (_, None) => {
            let body = body.map_err(move |error| {
                let _held = &held;
                io::Error::other(error)
            });
            (body.boxed_unsync(), None)
        }
    };
    let mut reply = Reply::new(body);
    (*reply.status_mut(), *reply.headers_mut()) = (head.status, head.headers);
    Ok((reply, tunnel))
}

async fn join(client: OnUpgrade, guest: OnUpgrade) {
    let Ok(Ok((client, guest))) = timeout(LINGER, async { tokio::try_join!(client, guest) }).await else { return };
    let (from_client, to_client) = tokio::io::split(TokioIo::new(client));
    let (from_guest, to_guest) = tokio::io::split(TokioIo::new(guest));
    tokio::select! {
        () = pass_on(from_client, to_guest) => {}
        () = pass_on(from_guest, to_client) => {}
    }
}

async fn pass_on(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    if tokio::io::copy(&mut from, &mut to).await.is_ok() {
        let _ = tokio::join!(timeout(LINGER, to.shutdown()), sleep(LINGER));
    }
}

fn failure(error: hyper::Error) -> Failure {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
    if cause.is_some_and(|cause| cause.kind() == io::ErrorKind::TimedOut) {
        let message = format!("the sandbox's server did not answer within {} s", TIMEOUT.as_secs());
        return Failure::new(StatusCode::GATEWAY_TIMEOUT, message);
    }
    if error.is_parse_too_large() {
        let kib = BUFFER >> 10;
        return bad_gateway(format!("the sandbox's server sent over {MAX_HEADERS} headers, or over {kib} KiB of them"));
    }
    bad_gateway(format!(
        "the sandbox's server gave no HTTP reply: {error}\n  if it speaks TLS, create the sandbox with it in httpsPorts"
    ))
}

#[cfg(test)]
mod tests {
    use hyper::HeaderMap;
    use tokio::io::AsyncReadExt;
    use tokio::time::Instant;

    use super::*;

    /// The reply of a guest that sends each of `pieces` a minute after the last, and then stays silent.
    async fn ask(pieces: Vec<Vec<u8>>) -> std::result::Result<(HeaderMap, Option<Bytes>), u16> {
        let (ours, mut guest) = tokio::io::duplex(4096);
        let server = tokio::spawn(async move {
            for piece in pieces {
                sleep(Duration::from_secs(60)).await;
                let _ = guest.write_all(&piece).await;
            }
            guest.read_to_end(&mut Vec::new()).await
        });
        let outcome = match run(Request::new(http::full("")), ours, ()).await {
            Ok((reply, _)) => Ok((reply.headers().clone(), reply.collect().await.ok().map(|body| body.to_bytes()))),
            Err(failure) => Err(failure.status.as_u16()),
        };
        server.abort();
        outcome
    }

    fn ok(rest: &str) -> Vec<u8> {
        format!("HTTP/1.1 200 OK\r\n{rest}").into()
    }

    #[tokio::test(start_paused = true)]
    async fn a_reply_that_is_too_large_or_not_http_is_a_bad_gateway() {
        for reply in [
            ok(&format!("A: {}\r\n\r\n", "a".repeat(2 * BUFFER))),
            ok(&("A: a\r\n".repeat(MAX_HEADERS + 1) + "\r\n")),
            ok("Content-Length: 1\r\nContent-Length: 2\r\n\r\nab"),
            ok("Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n"),
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n".into(),
            b"SSH-2.0-server\r\n".into(),
        ] {
            assert_eq!(ask(vec![reply.clone()]).await, Err(502), "{:.80}", reply.escape_ascii().to_string());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn neither_silence_nor_a_trickle_holds_a_head_back_for_long() {
        let trickle = [vec![ok("A: ")], vec![b"a".into(); 100]].concat();
        for pieces in [vec![], trickle, vec![b"HTTP/1.1 103 Early Hints\r\n\r\n".into(); 100]] {
            let began = Instant::now();
            assert_eq!(ask(pieces).await, Err(504));
            assert_eq!(began.elapsed().as_secs(), TIMEOUT.as_secs());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_may_stream_for_any_time_but_not_stall() {
        let pieces = |len| [vec![ok("Content-Length: 30\r\n\r\n")], vec![b"a".into(); len]].concat();
        assert_eq!(ask(pieces(30)).await.unwrap().1.unwrap(), "a".repeat(30));
        assert_eq!(ask(pieces(29)).await.unwrap().1, None);
    }

    #[tokio::test(start_paused = true)]
    async fn the_guest_has_no_say_in_how_the_clients_connection_is_framed() {
        let head = "Content-Length: 9\r\nTransfer-Encoding: chunked\r\nConnection: b\r\nA: a\r\nB: b\r\nTrailer: c\r\n";
        let (headers, body) = ask(vec![ok(&format!("{head}\r\n1\r\na\r\n0\r\n\r\nHTTP/1.1 200 OK"))]).await.unwrap();
        assert_eq!((Vec::from_iter(headers.keys().map(|name| name.as_str())), body.unwrap()), (vec!["a"], "a".into()));
    }
}
