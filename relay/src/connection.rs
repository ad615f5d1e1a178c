//! Carries one connection, once its SNI or Host has been inspected.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::exchange::{Exchanges, Purpose};
use crate::inspect::{self, FirstBytes};
use crate::link::Link;
use crate::streams::{Failed, pump, replay, send};
use crate::substitute::Substitution;
use crate::tls::Intercepted;
use crate::unreplaced::Finds;
use crate::wire::{Fault, Interception, Job, Place, Question, Stop};
use crate::{Stream, TIMEOUT, Verifier, http1, http2};

pub struct Connection {
    pub job: Arc<Job>,
    pub link: Arc<Link>,
    pub verifier: Arc<Result<Verifier, String>>,
}

impl Connection {
    /// Carries bytes both ways until both have ended. The end of one direction is passed on as a shutdown.
    pub async fn carry(&self, mut guest: impl Stream, mut server: impl Stream) -> Result<(), Stop> {
        let Job { target, port, proxy, interception, .. } = &*self.job;
        if interception.is_none() && proxy.is_none() {
            return self.pass(guest, server).await;
        }
        let mut first = Vec::new();
        let mut first_bytes = FirstBytes::Undecided;
        while first_bytes == FirstBytes::Undecided {
            first_bytes = self.check_first_bytes(&mut guest, &mut first).await?;
        }
        let guest = replay(first, guest);
        match (first_bytes, interception, proxy) {
            (FirstBytes::Tls(names), Some(interception), None) if names.iter().all(|name| name == target) => {
                Box::pin(self.intercept(guest, server, interception)).await
            }
            (FirstBytes::Http(_), _, Some(proxy)) => {
                Box::pin(http1::forward(guest, server, self.exchanges(Purpose::Proxy(proxy.clone())))).await
            }
            _ => {
                if let Some(proxy) = proxy {
                    in_time(proxy.tunnel(&mut server, target, *port)).await?;
                }
                self.pass(guest, server).await
            }
        }
    }

    /// Changes nothing. The server's bytes flow from the start, because in some protocols it speaks first.
    async fn pass(&self, guest: impl Stream, server: impl Stream) -> Result<(), Stop> {
        let (mut from_guest, mut to_guest) = tokio::io::split(guest);
        let (mut from_server, mut to_server) = tokio::io::split(server);
        let up = async {
            let (mut first, mut passed, finds) = (Vec::new(), 0, Finds::default());
            let first_bytes = loop {
                match self.check_first_bytes(&mut from_guest, &mut first).await? {
                    FirstBytes::Undecided => send(&mut to_server, &first[passed..]).await.map_err(|_| Stop::Broken)?,
                    decided => break decided,
                }
                passed = first.len();
            };
            let is_searched = self.job.has_placeholders && !matches!(first_bytes, FirstBytes::Tls(_));
            if is_searched {
                for line in first.split(|byte| *byte == b'\n') {
                    let value = line.splitn(2, |byte| *byte == b':').nth(1).unwrap_or_default();
                    finds.search_header(value.trim_ascii(), Place::ClearText);
                }
                finds.search(&first, Place::ClearText);
            }
            let search = is_searched.then_some((&finds, &*self.link));
            match pump(&mut first.split_off(passed).as_slice().chain(from_guest), &mut to_server, search).await {
                Err(Failed::Reading) => Err(Stop::Broken),
                // A server that stops reading may have answered, and that answer is still due.
                other => Ok(other.is_ok()),
            }
        };
        let down = async { pump(&mut from_server, &mut to_guest, None).await.map_err(|_| Stop::Broken) };
        let (all_sent, ()) = tokio::try_join!(up, down)?;
        if all_sent { Ok(()) } else { Err(Stop::Broken) }
    }

    /// Reads more into `first`, and goes on reading while that is a part of a ClientHello or of a request's head.
    async fn check_first_bytes(
        &self,
        guest: &mut (impl AsyncRead + Unpin),
        first: &mut Vec<u8>,
    ) -> Result<FirstBytes, Stop> {
        let refuse = |words: &str| Err(Stop::Denied(Fault::Refused(words.into())));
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
                    for name in names.iter().filter(|name| **name != self.job.target) {
                        if !self.link.ask(Question::Allows(name.clone())).await {
                            return Err(Stop::Denied(Fault::NotAllowed(name.clone())));
                        }
                    }
                    return Ok(first_bytes);
                }
                FirstBytes::Undecided | FirstBytes::Other => return Ok(first_bytes),
            }
        }
    }

    async fn intercept(
        &self,
        guest: impl Stream,
        server: impl Stream,
        interception: &Interception,
    ) -> Result<(), Stop> {
        let handshakes = async {
            let verifier = (*self.verifier).as_ref()?;
            verifier.intercept(guest, server, &self.job.target, interception).await
        };
        let Intercepted { guest, server, is_http2 } = in_time(handshakes).await?;
        let exchanges = self.exchanges(Purpose::Secrets(Substitution::new(&interception.secrets)));
        match is_http2 {
            true => http2::forward(guest, server, exchanges).await,
            false => http1::forward(guest, server, exchanges).await,
        }
    }

    fn exchanges(&self, purpose: Purpose) -> Exchanges {
        Exchanges::new(Arc::clone(&self.job), Arc::clone(&self.link), purpose)
    }
}

async fn in_time<T>(work: impl Future<Output = Result<T, String>>) -> Result<T, Stop> {
    let result = timeout(TIMEOUT, work).await.unwrap_or_else(|_| Err("its handshake was not finished in time".into()));
    result.map_err(|words| Stop::Denied(Fault::Failed(words)))
}
