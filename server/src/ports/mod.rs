//! The reverse proxy to the servers in guests, for HTTP/1.1 and WebSocket. Each request gets a connection of its own.

mod exchange;
mod headers;
pub mod replay;
mod tls;
mod upstream;
mod visits;

use std::net::IpAddr;
use std::sync::Arc;

use hyper::{Method, StatusCode};
use serde_json::json;
use tokio::net::UnixStream;

pub use self::exchange::Tunnel;
use self::headers::Forwarding;
pub use self::visits::{Capacity, Visit, Visitor};
use crate::fleet::records::Ingress;
use crate::http::{self, Failure, Reply, Request, Result, blocking};
use crate::route::Address;
use crate::running::RunningSandbox;

/// A request that may go to the guest.
pub struct Admitted<'a> {
    pub address: &'a Address,
    pub ingress: &'a Ingress,
    /// The port's host name, as the client has it or should have.
    pub host: String,
    pub peer: IpAddr,
    pub scheme: &'static str,
    /// What the guest must not see.
    pub secrets: [&'a str; 3],
    pub visit: Visit,
}

/// With the tunnel that is to follow the reply, if the guest has agreed to a WebSocket.
pub async fn forward(
    mut request: Request,
    running: Arc<RunningSandbox>,
    admitted: Admitted<'_>,
) -> Result<(Reply, Option<Tunnel>)> {
    let Admitted { address, ingress, host, peer, scheme, secrets, visit } = admitted;
    let port = address.port;
    if request.method() == Method::CONNECT {
        return Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, "a sandbox's port takes HTTP and WebSocket only"));
    }
    let forwarding = Forwarding { host, mask: ingress.masked_host(port), peer, scheme, secrets };
    headers::for_guest(&mut request, &forwarding)?;

    // The visit lasts for as long as the thread, even if the client has gone.
    let connect = move || match running.sandbox.connect_to_port(port) {
        Ok(Some(socket)) => (Ok(Some(socket)), visit),
        _ if !running.sandbox.is_running() => (Ok(None), visit),
        Ok(None) => (Err(bad_gateway(format!("the sandbox is running, but its port {port} is not open"))), visit),
        Err(error) => (Err(hidden(Failure::new(StatusCode::BAD_GATEWAY, error))), visit),
    };
    let (socket, visit) = blocking(connect).await;
    let Some(socket) = socket? else { return Ok((gone(&address.id), None)) };
    let socket = socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket));
    let socket = socket.map_err(|error| hidden(Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error)))?;

    let (mut reply, tunnel) = if ingress.https_ports.contains(&port) {
        let stream = tls::connect(socket, forwarding.mask.as_ref().unwrap_or(&forwarding.host)).await?;
        exchange::run(request, stream, visit).await?
    } else {
        exchange::run(request, socket, visit).await?
    };
    if !address.is_named {
        headers::for_shared_origin(reply.headers_mut());
    }
    Ok((reply, tunnel))
}

/// In the form of E2B's proxy.
pub fn gone(id: &str) -> Reply {
    let body = json!({ "code": 502, "message": "The sandbox was not found", "sandboxId": format!("{id:.63}") });
    http::json(StatusCode::BAD_GATEWAY, &body)
}

/// Anyone may visit a public port, so only the log tells of trouble on the host.
pub fn hidden(failure: Failure) -> Failure {
    let message = "the sandbox cannot be reached now\n  if this goes on, tell the server's operator".into();
    let cause = [Some(failure.message), failure.remedy].into_iter().flatten().collect::<Vec<_>>().join("\n  ");
    Failure { status: failure.status, message, remedy: Some(cause) }
}

fn bad_gateway(message: String) -> Failure {
    Failure::new(StatusCode::BAD_GATEWAY, message)
}
