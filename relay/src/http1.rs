//! Passes HTTP/1.1 requests on one at a time.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Mutex;
use std::task::Poll;

use hyper::client::conn::http1 as client;
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::{Request, StatusCode, upgrade};
use hyper_util::rt::TokioIo;
use tokio::task::coop::unconstrained;

use crate::exchange::{Exchanges, MAX_HEAD};
use crate::masked::pump_masked;
use crate::streams::pump;
use crate::wire::Stop;
use crate::{Stream, lock};

pub async fn forward(guest: impl Stream, server: impl Stream, exchanges: Exchanges) -> Result<(), Stop> {
    let mut builder = client::Builder::new();
    let handshake = builder.preserve_header_case(true).max_buf_size(MAX_HEAD).handshake(TokioIo::new(server));
    let (sender, to_server) = handshake.await.map_err(|_| Stop::Broken)?;
    // The guest's and the server's streams, once they have agreed on another protocol.
    let upgraded = Mutex::new(None);
    let (sender, upgraded, exchanges) = (&tokio::sync::Mutex::new(sender), &upgraded, &exchanges);

    // An error closes the guest's connection, as the server's was closed.
    let service = service_fn(|mut request: Request<_>| {
        let guest = upgrade::on(&mut request);
        exchanges.answer(request, move |request| async move {
            let mut sender = sender.lock().await;
            sender.ready().await?;
            let mut reply = sender.send_request(request).await?;
            if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
                *lock(upgraded) = Some((guest, upgrade::on(&mut reply)));
            }
            Ok(reply)
        })
    });
    let mut builder = server::Builder::new();
    builder.preserve_header_case(true).max_buf_size(MAX_HEAD).auto_date_header(false).half_close(true);
    let mut to_guest = pin!(builder.serve_connection(TokioIo::new(guest), service).with_upgrades());
    let served = tokio::select! {
        served = &mut to_guest => served,
        _ = to_server.with_upgrades() => {
            // The server has closed, or has agreed to an upgrade. One more turn takes up its last reply.
            match unconstrained(poll_fn(|cx| Poll::Ready(to_guest.as_mut().poll(cx)))).await {
                Poll::Ready(served) => served,
                Poll::Pending => {
                    if lock(upgraded).is_none() {
                        to_guest.as_mut().graceful_shutdown();
                    }
                    to_guest.await
                }
            }
        }
    };
    exchanges.conclude(served).await?;
    let Some((guest, server)) = lock(upgraded).take() else { return Ok(()) };
    let (guest, server) = tokio::try_join!(guest, server).map_err(|_| Stop::Broken)?;
    let (mut from_guest, mut to_guest) = tokio::io::split(TokioIo::new(guest));
    let (mut from_server, mut to_server) = tokio::io::split(TokioIo::new(server));
    let up = async { pump(&mut from_guest, &mut to_server, None).await.map_err(|_| Stop::Broken) };
    let down =
        async { pump_masked(&mut from_server, &mut to_guest, exchanges.masker()).await.map_err(|_| Stop::Broken) };
    tokio::try_join!(up, down).map(drop)
}
