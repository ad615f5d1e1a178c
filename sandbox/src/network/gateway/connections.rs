//! The life of one connection, out of the guest or into it.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cinderbox_protocol::{NO_QUESTION, Request};
use cinderbox_relay::{GuestEnd, Metered, Traffic};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{sleep, timeout};

use super::questions::Session;
use crate::audit::{Direction, Event, Text};
use crate::network::egress::{Outcome, Owner, Unreplaced};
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
    traffic: Arc<Traffic>,
}

impl Session {
    /// Serves the guest's question `id`.
    pub async fn carry(self: Arc<Self>, id: u64, target: Target, port: u16, _place: OwnedSemaphorePermit) {
        let host = Text::new(target.to_string());
        let upstream = match self.egress.open(target, port).await {
            Ok(upstream) => upstream,
            Err(denial) => return self.refuse(id, Some(&denial)).await,
        };
        let logged = self.log_connection(Direction::Out, host, port);
        // The runtime must not watch it meanwhile, or every chunk would wake this thread too.
        let joined = self.join(&Request::Carry { id }).await.and_then(UnixStream::into_std);
        let Ok(guest) = joined else { return self.refuse(id, None).await };
        let Outcome { denial, broken, is_shut, sent, received } =
            self.egress.relay(guest.as_fd(), upstream, &*self).await;
        logged.traffic.add(sent, received);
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

    /// Joins each client of `listener` to the guest's `port`.
    pub async fn publish(self: Arc<Self>, listener: TcpListener, port: u16) {
        loop {
            let accepted = listener.accept().await;
            match (accepted, Arc::clone(&self.inbound).acquire_owned().await) {
                (Ok((client, _)), Ok(place)) => drop(tokio::spawn(Arc::clone(&self).admit(client, port, place))),
                // Out of descriptors, until other connections end.
                _ => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn admit(self: Arc<Self>, mut client: TcpStream, port: u16, _place: OwnedSemaphorePermit) {
        let logged = self.log_connection(Direction::In, Text::new("127.0.0.1"), port);
        let _ = client.set_nodelay(true);
        if let Ok(socket) = self.join(&Request::Reach { port }).await {
            let (guest, size) = (GuestEnd::new(socket), INBOUND_BUFFER);
            let mut handle = Metered(guest.clone(), Arc::clone(&logged.traffic));
            let copy = tokio::io::copy_bidirectional_with_sizes(&mut client, &mut handle, size, size);
            if !matches!(self.until_drained(&guest, copy).await, Some(Err(_))) {
                return;
            }
        }
        let _ = rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO));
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

    fn log_connection(&self, direction: Direction, host: Text, port: u16) -> LoggedConnection<'_> {
        let connection = self.connections_logged.fetch_add(1, Ordering::Relaxed) + 1;
        self.gateway.note(|| Event::Connection { connection, direction, host: host.clone(), port });
        LoggedConnection { session: self, connection, host, port, traffic: Arc::default() }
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
        let (sent_bytes, received_bytes) = (self.traffic.sent(), self.traffic.received());
        let (connection, host, port) = (self.connection, std::mem::take(&mut self.host), self.port);
        self.session.gateway.note(|| Event::ConnectionEnd { connection, host, port, sent_bytes, received_bytes });
    }
}
