//! The proxy between two byte strings, for the fuzz target.

use std::convert::Infallible;
use std::net::Ipv4Addr;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::headers::Forwarding;
use super::{exchange, headers};
use crate::http::{Reply, Request, Result};
use crate::request_body;

/// What a client gets for `request`, if the guest's server sends `reply` in pieces of `piece` bytes and then closes.
pub fn proxied(request: &[u8], reply: &[u8], piece: usize) -> Vec<u8> {
    let service = service_fn(|request| async {
        let (request, remainder) = request_body::track(request);
        let mut reply = answer(request, reply, piece).await.unwrap_or_else(|failure| failure.reply());
        remainder.settle(&mut reply).await;
        Ok::<_, Infallible>(reply)
    });
    let mut received = Vec::new();
    // With room for everything, a reply is cut short only between two writes.
    let (ours, mut client) = tokio::io::duplex(usize::MAX);
    let serve =
        http1::Builder::new().half_close(true).auto_date_header(false).serve_connection(TokioIo::new(ours), service);
    let ask = async {
        client.write_all(request).await?;
        client.shutdown().await?;
        client.read_to_end(&mut received).await
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().expect("it opens nothing");
    let _ = runtime.block_on(async { tokio::join!(serve, ask) });
    received
}

async fn answer(mut request: Request, reply: &[u8], piece: usize) -> Result<Reply> {
    let peer = Ipv4Addr::LOCALHOST.into();
    let forwarding = Forwarding { host: "guest".into(), mask: None, peer, scheme: "http", secrets: ["secret"; 3] };
    headers::for_guest(&mut request, &forwarding)?;
    let ((ours, mut guest), reply) = (tokio::io::duplex(piece), reply.to_vec());
    tokio::spawn(async move {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(guest.read_u8().await?);
        }
        guest.write_all(&reply).await
    });
    Ok(exchange::run(request, ours, ()).await?.0)
}
