//! The host's listeners for a sandbox's published ports. They can outlast its guest.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use crate::base::{Context, Error, Result};
use crate::types::Port;

#[derive(Clone)]
pub struct Published {
    /// With the host's port as it was bound.
    pub port: Port,
    /// It never blocks.
    pub listener: Arc<TcpListener>,
}

/// A listener for each of `ports`. Those in `bound` are used again.
pub fn bind(ports: &[Port], bound: &[Published]) -> Result<Vec<Published>> {
    let publish = |port: &Port| {
        let earlier = bound.iter().find(|earlier| earlier.port.host == port.host);
        let listener = earlier.map_or_else(|| listen(port.host).map(Arc::new), |it| Ok(Arc::clone(&it.listener)))?;
        Ok(Published { port: Port::new(listener.local_addr().to("publish a port")?.port(), port.guest), listener })
    };
    ports.iter().map(publish).collect()
}

/// Frees each port that is no longer `kept` at once, whoever still has its listener.
pub fn close_others(bound: &[Published], kept: &[Published]) {
    for closed in bound.iter().filter(|old| kept.iter().all(|new| new.port.host != old.port.host)) {
        let _ = rustix::net::shutdown(&*closed.listener, rustix::net::Shutdown::Read);
    }
}

fn listen(port: u16) -> Result<TcpListener> {
    let bound = TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    bound.and_then(|listener| listener.set_nonblocking(true).map(|()| listener)).map_err(|error| {
        Error::io(format_args!("listen on 127.0.0.1:{port}"), &error)
            .with_remedy("choose another port of the host with -p HOSTPORT:PORT, where 0 picks a free one")
    })
}
