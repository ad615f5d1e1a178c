//! Passes HTTP/2 requests on, each as a stream of its own. That includes gRPC.

use std::error::Error;
use std::pin::pin;
use std::sync::Arc;

use hyper::client::conn::http2 as client;
use hyper::rt::Executor;
use hyper::server::conn::http2 as server;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::sync::{Notify, watch};

use crate::Stream;
use crate::exchange::{Exchanges, MAX_HEAD};
use crate::wire::Stop;

const MAX_STREAMS: u32 = 100;
/// How much a peer may send before it is passed on: in one stream, and in all. A stream that nobody reads holds up
/// the others only when eight do so.
const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = 8 * STREAM_WINDOW;
const SEND_BUFFER: usize = 32 << 10;

/// Runs hyper's tasks until the sender is dropped, so that none outlives the connection.
#[derive(Clone)]
struct Scope(watch::Receiver<()>);

impl<F: Future + Send + 'static> Executor<F> for Scope {
    fn execute(&self, task: F) {
        let mut scope = self.0.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = scope.changed() => {}
                _ = task => {}
            }
        });
    }
}

pub async fn forward(guest: impl Stream, server: impl Stream, exchanges: Exchanges) -> Result<(), Stop> {
    let (_alive, scope) = watch::channel(());
    let max_head = u32::try_from(MAX_HEAD).unwrap_or(u32::MAX);
    let mut builder = client::Builder::new(Scope(scope.clone()));
    builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    builder.max_header_list_size(max_head).max_send_buf_size(SEND_BUFFER);
    let (sender, to_server) = builder.handshake(TokioIo::new(server)).await.map_err(|_| Stop::Broken)?;

    let (exchanges, closing) = (Arc::new(exchanges), Arc::new(Notify::new()));
    let service = service_fn(|request| {
        let (mut sender, exchanges, closing) = (sender.clone(), Arc::clone(&exchanges), Arc::clone(&closing));
        async move {
            let reply = exchanges.answer(request, |request| sender.send_request(request)).await;
            // The user hears of a refusal when the connection ends. An error may be the server's GOAWAY.
            if reply.is_err() || exchanges.has_refused() {
                closing.notify_one();
            }
            reply.map_err(for_guest)
        }
    });
    let mut builder = server::Builder::new(Scope(scope));
    builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    builder.max_header_list_size(max_head).max_send_buf_size(SEND_BUFFER);
    builder.max_concurrent_streams(MAX_STREAMS).auto_date_header(false);
    let mut to_guest = pin!(builder.serve_connection(TokioIo::new(guest), service));
    let (mut to_server, mut has_server) = (pin!(to_server), true);
    let served = loop {
        tokio::select! {
            biased;
            // A GOAWAY wakes nobody. Looking before each reply goes out lets the guest hear of it with that reply.
            _ = &mut to_server, if has_server => has_server = false,
            () = closing.notified() => {}
            served = &mut to_guest => break served,
        }
        to_guest.as_mut().graceful_shutdown();
    };
    exchanges.conclude(served).await
}

/// A client repeats a request only if it learns that the server has not acted on it (RFC 9113, section 8.7).
fn for_guest(error: hyper::Error) -> h2::Error {
    match error.source().and_then(|source| source.downcast_ref::<h2::Error>()) {
        _ if error.is_canceled() => h2::Reason::REFUSED_STREAM,
        Some(source) if source.is_go_away() && source.is_remote() => h2::Reason::REFUSED_STREAM,
        source => source.and_then(h2::Error::reason).unwrap_or(h2::Reason::INTERNAL_ERROR),
    }
    .into()
}
