//! Has the relay carry one connection, and answers its questions. A guest may have taken the relay over.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use cinderbox_relay::TIMEOUT;
use cinderbox_relay::wire::{self, Ending, Fault, Job, MAX_REPORT, Order, Question, Report, Stop};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::open::{Route, Upstream};
use super::{Cause, Denial, Egress, RelayProcess, Secret, Unreplaced};
use crate::base::describe;
use crate::network::DRAIN_TIME;

/// How long the relay gets to cut a connection and report on it.
const CUT_TIME: Duration = Duration::from_secs(1);

/// Whoever a connection belongs to.
pub(crate) trait Owner {
    /// Returns when the connection is to pass on what the guest has sent, and end.
    async fn stopped(&self);
    async fn warn(&self, unreplaced: Unreplaced);
}

/// How a connection ended.
#[derive(Debug)]
pub(crate) struct Outcome {
    /// Why the host cut it short, if it did.
    pub denial: Option<Denial>,
    /// It did not end in order on both sides, so the guest should see a reset.
    pub broken: bool,
    /// The server's whole answer is on its way to the guest.
    pub is_shut: bool,
    pub sent: u64,
    pub received: u64,
}

impl Egress {
    /// Returns when both directions have ended. The `guest`'s socket must not block.
    pub async fn relay(&self, guest: BorrowedFd<'_>, upstream: Upstream, owner: &impl Owner) -> Outcome {
        let route = &upstream.route;
        let (ending, cause) = match timeout(TIMEOUT, self.hand_over(guest, &upstream)).await {
            Ok(Ok(channel)) => self.attend(channel, route, owner).await,
            Ok(Err(words)) => (None, Some(Cause::Failed(words))),
            Err(_) => (None, Some(Cause::Failed("the relay does not answer".into()))),
        };
        if ending.is_none() || cause.is_some() {
            // The relay may still have its copy.
            let _ = rustix::net::shutdown(&upstream.socket, rustix::net::Shutdown::Both);
        }
        let Ending { stop, is_shut, sent, received } =
            ending.unwrap_or(Ending { stop: Some(Stop::Broken), ..Ending::default() });
        let denial = |fault| match fault {
            Fault::NotAllowed(name) => Denial::not_allowed(name, route.port),
            Fault::Refused(words) => route.denial(Cause::Refused(words)),
            Fault::Failed(words) => route.denial(Cause::Failed(words)),
        };
        let (denial, broken) = match (cause, stop) {
            (Some(cause), _) => (Some(route.denial(cause)), true),
            (_, None) => (None, false),
            (_, Some(Stop::Broken)) => (None, true),
            (_, Some(Stop::Denied(fault))) => (Some(denial(fault)), true),
            (_, Some(Stop::Answered(fault))) => (Some(denial(fault)), false),
        };
        if let Some(bridge) = upstream.bridge.filter(|_| !broken) {
            let _ = rustix::net::shutdown(&upstream.socket, rustix::net::Shutdown::Write);
            let _ = timeout(TIMEOUT, bridge.flush()).await;
        }
        Outcome { denial, broken, is_shut, sent, received }
    }

    /// Returns the connection's channel.
    async fn hand_over(
        &self,
        guest: BorrowedFd<'_>,
        Upstream { socket, route, proxy, .. }: &Upstream,
    ) -> Result<UnixStream, String> {
        let secrets: Vec<_> = self.secrets_for(route).map(Secret::replacement).collect();
        let interception =
            self.ca.as_ref().filter(|_| !secrets.is_empty()).map(|ca| ca.intercept(&route.target, secrets));
        let job = Job {
            target: route.target.clone(),
            port: route.port,
            proxy: proxy.clone(),
            interception: interception.transpose().map_err(|error| error.to_string())?,
            has_placeholders: !self.secrets.is_empty(),
        };
        let handed = async {
            let mut process = self.relay.lock().await;
            let (mut channel, theirs) = UnixStream::pair()?;
            let sockets = [theirs.as_fd(), guest, socket.as_fd()];
            let handed = match &*process {
                Some(process) => process.hand(sockets).await,
                None => Err(io::ErrorKind::BrokenPipe.into()),
            };
            match handed {
                Err(error) if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => {
                    let roots = if self.secrets.is_empty() { &Vec::new() } else { self.roots() };
                    process.insert(RelayProcess::start(&self.store, roots).await?).hand(sockets).await?;
                }
                other => other?,
            }
            drop((process, theirs));
            wire::send(&mut channel, &job).await.map(|()| channel)
        };
        handed.await.map_err(|error| format!("the relay cannot take it: {}", describe(&error)))
    }

    /// Returns the relay's last word, and the host's own reason for ending the connection.
    async fn attend(&self, channel: UnixStream, route: &Route, owner: &impl Owner) -> (Option<Ending>, Option<Cause>) {
        let (mut reports, orders) = channel.into_split();
        let orders = Mutex::new(orders);
        let order = async |order| _ = wire::send(&mut *orders.lock().await, &order).await;
        let listen = async {
            loop {
                match wire::receive(&mut reports, MAX_REPORT).await.ok()? {
                    Report::Asked(question) => order(Order::Answer(self.answer(question, route, owner).await)).await,
                    Report::Ended(ending) => return Some(ending),
                }
            }
        };
        let drain = async {
            owner.stopped().await;
            order(Order::Drain).await;
            sleep(DRAIN_TIME).await;
        };
        let mut listen = std::pin::pin!(listen);
        let cause = tokio::select! {
            biased;
            cause = self.revoked(route) => Some(cause),
            () = drain => None,
            ending = &mut listen => {
                let cause = ending.is_none().then(|| Cause::Failed("the relay has died".into()));
                return (ending, cause);
            }
        };
        let cut = async { tokio::join!(listen, async { orders.lock().await.shutdown().await }).0 };
        (timeout(CUT_TIME, cut).await.ok().flatten(), cause)
    }

    async fn answer(&self, question: Question, route: &Route, owner: &impl Owner) -> bool {
        match question {
            Question::Allows(name) => self.rules.borrow().allow(&name, route.port),
            Question::Unreplaced(text, place) => {
                if let Some(secret) = self.secrets.iter().find(|secret| secret.placeholder().ends_with(&text)) {
                    let (variable, target) = (secret.variable().into(), route.target.clone());
                    owner.warn(Unreplaced { variable, target, port: route.port, place }).await;
                }
                true
            }
        }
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
}
