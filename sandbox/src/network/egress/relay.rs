//! Carries one connection, once its SNI or Host has been inspected.

use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;

use super::denial::Cause;
use super::forward::{Purpose, forward};
use super::inspect::{self, FirstBytes};
use super::open::Route;
use super::streams::{Failed, Metered, forgive_abrupt_end, pump, replay, send};
use super::substitute::Substitution;
use super::{Denial, Egress, Stream, TIMEOUT, Upstream};

/// How a connection ended.
#[derive(Debug)]
pub(crate) struct Outcome {
    /// Why the host cut it short, if it did.
    pub denial: Option<Denial>,
    /// It did not end in order on both sides, so the guest should see a reset.
    pub broken: bool,
}

/// An end that was not the guest's and the server's own.
pub(super) enum Stop {
    Broken,
    Denied(Denial),
    /// The guest was told in an HTTP reply, which a reset could discard.
    Answered(Denial),
}

impl Egress {
    /// Carries bytes both ways until both have ended. The end of one direction is passed on as a shutdown.
    pub async fn relay(&self, guest: impl Stream, upstream: Upstream) -> Outcome {
        let (route, traffic) = (upstream.route.clone(), upstream.traffic());
        let ending = tokio::select! {
            biased;
            cause = self.revoked(&route) => Err(Stop::Denied(route.denial(cause))),
            ending = self.carry(Metered(guest, traffic), upstream) => ending,
        };
        let (denial, broken) = match ending {
            Ok(()) => (None, false),
            Err(Stop::Broken) => (None, true),
            Err(Stop::Denied(denial)) => (Some(denial), true),
            Err(Stop::Answered(denial)) => (Some(denial), false),
        };
        Outcome { denial, broken }
    }

    async fn revoked(&self, route: &Route) -> Cause {
        let mut rules = self.rules.subscribe();
        loop {
            if let Err(cause) = route.check(&rules.borrow_and_update()) {
                return cause;
            }
            // It cannot fail while `self` holds the sender.
            let _ = rules.changed().await;
        }
    }

    async fn carry(&self, mut guest: impl Stream, upstream: Upstream) -> Result<(), Stop> {
        let Upstream { mut stream, route, proxy, .. } = upstream;
        let has_secrets = self.secrets_for(&route).next().is_some();
        if !has_secrets && proxy.is_none() {
            return self.pass(guest, stream, &route).await;
        }
        let mut first = Vec::new();
        let mut first_bytes = FirstBytes::Undecided;
        while first_bytes == FirstBytes::Undecided {
            first_bytes = self.check_first_bytes(&mut guest, &mut first, &route).await?;
        }
        let guest = replay(first, guest);
        match (first_bytes, proxy) {
            (FirstBytes::Tls(names), None) if names.iter().all(|name| *name == route.target) => {
                Box::pin(self.intercept(guest, stream, &route)).await
            }
            (FirstBytes::Http(_), Some(proxy)) => Box::pin(forward(guest, stream, &route, Purpose::Proxy(proxy))).await,
            (_, proxy) => {
                if let Some(proxy) = proxy {
                    in_time(&route, proxy.tunnel(&mut stream, &route.target, route.port)).await?;
                }
                self.pass(guest, stream, &route).await
            }
        }
    }

    /// Changes nothing. The server's bytes flow from the start, because in some protocols it speaks first.
    async fn pass(&self, guest: impl Stream, server: impl Stream, route: &Route) -> Result<(), Stop> {
        let (mut from_guest, mut to_guest) = tokio::io::split(guest);
        let (mut from_server, mut to_server) = tokio::io::split(server);
        let up = async {
            let (mut first, mut passed) = (Vec::new(), 0);
            while self.check_first_bytes(&mut from_guest, &mut first, route).await? == FirstBytes::Undecided {
                send(&mut to_server, &first[passed..]).await.map_err(|_| Stop::Broken)?;
                passed = first.len();
            }
            match pump(&mut first.split_off(passed).as_slice().chain(from_guest), &mut to_server).await {
                Err(Failed::Reading) => Err(Stop::Broken),
                // A server that stops reading may have answered, and that answer is still due.
                other => Ok(other.is_ok()),
            }
        };
        let down = async { pump(&mut from_server, &mut to_guest).await.map_err(|_| Stop::Broken) };
        let (all_sent, ()) = tokio::try_join!(up, down)?;
        if all_sent { Ok(()) } else { Err(Stop::Broken) }
    }

    /// Reads more into `first`, and goes on reading while that is a part of a ClientHello or of a request's head.
    async fn check_first_bytes(
        &self,
        guest: &mut (impl AsyncRead + Unpin),
        first: &mut Vec<u8>,
        route: &Route,
    ) -> Result<FirstBytes, Stop> {
        let refuse = |words: &str| Err(Stop::Denied(route.denial(Cause::Refused(words.into()))));
        let mut deadline = None;
        loop {
            // Each read parses all of it again, so a guest that drips bytes gets them read in batches.
            if first.len() > 4096 {
                sleep(Duration::from_millis(1)).await;
            }
            first.reserve(first.len().max(4096));
            let read = match deadline {
                Some(deadline) => timeout_at(deadline, guest.read_buf(first)).await,
                None => Ok(guest.read_buf(first).await),
            };
            let Ok(read) = read else { return refuse("its ClientHello or HTTP head was not finished in time") };
            let has_ended = read.map_err(|_| Stop::Broken)? == 0;
            let first_bytes = inspect::read(first);
            match &first_bytes {
                FirstBytes::Incomplete if has_ended => return Err(Stop::Broken),
                FirstBytes::Undecided if has_ended => return Ok(FirstBytes::Other),
                FirstBytes::Incomplete => _ = deadline.get_or_insert_with(|| Instant::now() + TIMEOUT),
                FirstBytes::Unreadable(words) => return refuse(words),
                FirstBytes::Tls(names) | FirstBytes::Http(names) => {
                    let rules = self.rules.borrow();
                    return match names.iter().find(|name| **name != route.target && !rules.allow(name, route.port)) {
                        Some(name) => Err(Stop::Denied(Denial::not_allowed(name.clone(), route.port))),
                        None => Ok(first_bytes),
                    };
                }
                FirstBytes::Undecided | FirstBytes::Other => return Ok(first_bytes),
            }
        }
    }

    /// Stands between the guest and a secret's host. The server proves who it is before the guest is answered.
    async fn intercept(&self, guest: impl Stream, server: impl Stream, route: &Route) -> Result<(), Stop> {
        let server = in_time(route, async { self.verifier()?.connect(&route.target, server).await }).await?;
        let accept = async {
            let ca = self.ca.as_ref().ok_or("there is no certificate authority")?;
            let config = ca.impersonate(&route.target).map_err(|error| error.to_string())?;
            TlsAcceptor::from(config).accept(guest).await.map_err(|error| {
                format!("TLS with the guest's client failed ({error}); it must trust cinderbox's CA and speak HTTP/1.1")
            })
        };
        let guest = forgive_abrupt_end(in_time(route, accept).await?);
        forward(guest, server, route, Purpose::Secrets(Substitution::new(self.secrets_for(route)))).await
    }
}

async fn in_time<T>(route: &Route, work: impl Future<Output = Result<T, String>>) -> Result<T, Stop> {
    let result = timeout(TIMEOUT, work).await.unwrap_or_else(|_| Err("its handshake was not finished in time".into()));
    result.map_err(|words| Stop::Denied(route.denial(Cause::Failed(words))))
}
