//! The life of one connection, out of the guest or into it.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use cinderbox_protocol::{NO_QUESTION, Request};
use cinderbox_relay::{GuestEnd, Metered};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Published;
use super::meter::Open;
use super::questions::Session;
use crate::audit::{Direction, Event, Text};
use crate::network::egress::{Outcome, Owner, Unreplaced};
use crate::types::Port;
use crate::types::policy::Target;

const INBOUND_BUFFER: usize = 64 << 10;
/// How long a guest gets to act on a reset, before the connection is merely closed.
const RESET_TIME: Duration = Duration::from_secs(5);

/// A connection in the audit log. Its end is logged however it comes.
struct LoggedConnection<'a> {
    session: &'a Session,
    connection: u64,
    host: Text,
    port: u16,
    open: Open,
}

impl Session {
    /// Serves the guest's question `id`.
    pub async fn carry(self: Arc<Self>, id: u64, target: Target, port: u16, _place: OwnedSemaphorePermit) {
        let (host, open) = (Text::new(target.to_string()), self.gateway.meter.open());
        let upstream = match self.egress.open(target, port).await {
            Ok(upstream) => upstream,
            Err(denial) => return self.refuse(id, Some(&denial)).await,
        };
        open.count_at(Arc::clone(&upstream.socket));
        let logged = self.log_connection(Direction::Out, host, port, open);
        // The runtime must not watch it meanwhile, or every chunk would wake this thread too.
        let joined = self.join(&Request::Carry { id }).await.and_then(UnixStream::into_std);
        let Ok(guest) = joined else { return self.refuse(id, None).await };
        let Outcome { denial, broken, is_shut, sent, received } =
            self.egress.relay(guest.as_fd(), upstream, &*self).await;
        logged.open.traffic.add(sent, received);
        drop(logged);
        // Once the server's whole answer is on its way, a reset could only cut it short.
        if broken && (denial.is_some() || !is_shut) {
            self.refuse(id, denial.as_ref()).await;
            // To close first would look to the guest's program like the end of the data.
            let Ok(mut guest) = UnixStream::from_std(guest) else { return };
            let _ = timeout(RESET_TIME, tokio::io::copy(&mut guest, &mut tokio::io::sink())).await;
        } else if denial.is_some() {
            self.refuse(NO_QUESTION, denial.as_ref()).await;
        }
    }

    /// Serves the published ports, whichever they are.
    pub async fn publish(self: Arc<Self>) {
        let mut published = self.gateway.published.subscribe();
        loop {
            let accept = |port: &Published| Arc::clone(&self).accept(port.clone());
            let mut tasks: JoinSet<_> = published.borrow_and_update().iter().map(accept).collect();
            // It cannot fail while the gateway holds the sender.
            let _ = published.changed().await;
            tasks.shutdown().await;
        }
    }

    /// Joins each client of `listener` to the guest's port, until the gateway holds them back.
    async fn accept(self: Arc<Self>, Published { port, listener }: Published) -> Option<()> {
        // SAFETY: a `TcpListener` owns one descriptor for all its life, and the `Arc` keeps it alive.
        let listener = unsafe { AsyncFd::register_with_interest(listener, Interest::READABLE) }.ok()?;
        loop {
            let mut ready = listener.readable().await.ok()?;
            let place = Arc::clone(&self.inbound).acquire_owned().await.ok()?;
            let open = self.gateway.meter.admit()?;
            let Ok(accepted) = ready.try_io(|listener| listener.get_ref().accept()) else { continue };
            match accepted
                .and_then(|(client, _)| client.set_nonblocking(true).and_then(|()| TcpStream::from_std(client)))
            {
                Ok(client) => drop(tokio::spawn(Arc::clone(&self).admit(client, port, open, place))),
                // Out of descriptors, until other connections end.
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn admit(self: Arc<Self>, mut client: TcpStream, published: Port, open: Open, _place: OwnedSemaphorePermit) {
        let port = published.guest;
        let logged = self.log_connection(Direction::In, Text::new("127.0.0.1"), port, open);
        let _ = client.set_nodelay(true);
        if let Ok(socket) = self.join(&Request::Reach { port }).await {
            let (guest, size) = (GuestEnd::new(socket), INBOUND_BUFFER);
            let mut handle = Metered(guest.clone(), Arc::clone(&logged.open.traffic));
            let copy = tokio::io::copy_bidirectional_with_sizes(&mut client, &mut handle, size, size);
            tokio::select! {
                outcome = self.until_drained(&guest, copy) => if !matches!(outcome, Some(Err(_))) {
                    return;
                },
                () = self.unpublished(published) => {}
            }
        }
        let _ = rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO));
    }

    async fn unpublished(&self, port: Port) {
        let mut changes = self.gateway.published.subscribe();
        while changes.changed().await.is_ok() && self.gateway.ports().contains(&port) {}
    }

    /// Runs `relay` to its end, or until the gateway is finished and all that the guest sent has been passed on.
    async fn until_drained<T>(&self, guest: &GuestEnd, relay: impl Future<Output = T>) -> Option<T> {
        let drained = async {
            self.stopped().await;
            while !guest.is_drained() {
                sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::select! {
            biased;
            outcome = guest.serve(relay) => Some(outcome),
            () = drained => None,
        }
    }

    fn log_connection(&self, direction: Direction, host: Text, port: u16, open: Open) -> LoggedConnection<'_> {
        let connection = self.gateway.meter.number();
        self.gateway.note(|| Event::Connection { connection, direction, host: host.clone(), port });
        LoggedConnection { session: self, connection, host, port, open }
    }
}

impl Owner for Session {
    async fn stopped(&self) {
        Self::stopped(self).await;
    }

    async fn warn(&self, unreplaced: Unreplaced) {
        self.tell(&Request::Refuse { id: NO_QUESTION, notice: Some(self.gateway.warn(&unreplaced)) }).await;
    }
}

impl Drop for LoggedConnection<'_> {
    fn drop(&mut self) {
        let (sent_bytes, received_bytes) = (self.open.traffic.sent(), self.open.traffic.received());
        let (connection, host, port) = (self.connection, std::mem::take(&mut self.host), self.port);
        self.session.gateway.note(|| Event::ConnectionEnd { connection, host, port, sent_bytes, received_bytes });
    }
}
