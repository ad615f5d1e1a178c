//! The gateway's thread. It answers the agent, whose every word is checked and whose connections are counted.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use cinderbox_protocol::{MAX_QUESTION, Question, RecordType, Reply, Request};
use cinderbox_relay::wire::{receive, send};
use rustix::process::{Resource, Rlimit};
use tokio::io::{AsyncRead, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, watch};

use super::{DRAIN_TIME, Gateway};
use crate::agent::{Dialler, describe_symptom, unexpected};
use crate::audit::{Event, Text};
use crate::base::describe;
use crate::network::egress::{Cause, Denial, Egress, Records};
use crate::types::policy::{Name, Target};

const MAX_OUTBOUND: u32 = 1024;
/// Each takes three descriptors, so more could exceed the usual soft limit of a process.
const FEW_OUTBOUND: u32 = 64;
const MAX_LOOKUPS: u32 = 256;
/// Further clients of the published ports wait.
const MAX_INBOUND: u32 = 128;

/// What the tasks of one gateway share.
pub struct Session {
    pub gateway: Arc<Gateway>,
    pub egress: Arc<Egress>,
    stopping: watch::Sender<bool>,
    pub inbound: Arc<Semaphore>,
    outbound: Arc<Semaphore>,
    lookups: Arc<Semaphore>,
    dialler: Dialler,
    verdicts: Mutex<OwnedWriteHalf>,
}

/// Returns when the guest has gone or broken the protocol, or the gateway is finished.
pub fn serve(gateway: &Arc<Gateway>, egress: Arc<Egress>, dialler: Dialler, stopping: watch::Sender<bool>) {
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build() {
        Ok(runtime) => runtime,
        Err(error) => return gateway.fail(&describe(&error)),
    };
    let outcome = runtime.block_on(async {
        let (questions, verdicts) = connect(&dialler, &Request::Network).await?.into_split();
        let [outbound, inbound, lookups] =
            [MAX_OUTBOUND, MAX_INBOUND, MAX_LOOKUPS].map(|count| Arc::new(Semaphore::new(count as usize)));
        let (gateway, verdicts) = (Arc::clone(gateway), Mutex::new(verdicts));
        let session = Arc::new(Session { gateway, egress, stopping, inbound, outbound, lookups, dialler, verdicts });
        tokio::spawn(Arc::clone(&session).publish());
        let outcome = tokio::select! {
            biased;
            () = session.wind_down() => Ok(()),
            Err(symptom) = session.answer(BufReader::new(questions)) => {
                // Only the relay knows how many bytes the open connections have carried.
                session.stopping.send_replace(true);
                session.wind_down().await;
                Err(symptom)
            }
        };
        session.egress.close().await;
        outcome
    });
    // This drops the connections, and does not wait for a lookup.
    runtime.shutdown_background();
    use io::ErrorKind::{BrokenPipe, ConnectionReset, InvalidData, UnexpectedEof};
    match outcome {
        Err(error) if error.kind() == InvalidData => gateway.fail(&describe_symptom(&error, gateway.timeout)),
        Err(error) if !matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) => {
            gateway.fail(&describe(&error));
        }
        _ => {}
    }
}

impl Session {
    async fn answer(self: &Arc<Self>, mut questions: impl AsyncRead + Unpin) -> io::Result<Infallible> {
        loop {
            let (id, question) = match receive(&mut questions, MAX_QUESTION).await? {
                Reply::Asked { id, question } => (id, question),
                other => return Err(unexpected(&other)),
            };
            match question {
                Question::Name(text) => match Name::new(&text) {
                    Ok(name) if self.egress.allows_name(&name) => self.tell(&Request::Allow { id }).await,
                    Ok(name) => self.refuse(id, Some(&Denial::of_name(name))).await,
                    Err(problem) => self.refuse_nonsense(id, &text, None, problem).await,
                },
                Question::Records { name: text, record_type } => {
                    match (Name::new(&text), Arc::clone(&self.lookups).try_acquire_owned()) {
                        (Ok(name), _) if let Some(records) = self.egress.without_lookup(&name) => {
                            self.tell_records(id, name, records).await
                        }
                        (Ok(name), Ok(place)) => {
                            drop(tokio::spawn(Arc::clone(self).look_up(id, name, record_type, place)))
                        }
                        (Ok(name), Err(_)) => self.tell_records(id, name, Records::Failed).await,
                        (Err(problem), _) => self.refuse_nonsense(id, &text, None, problem).await,
                    }
                }
                Question::Connect { host, port } => {
                    if self.outbound.available_permits() == (MAX_OUTBOUND - FEW_OUTBOUND) as usize {
                        let files = rustix::process::getrlimit(Resource::Nofile);
                        let _ =
                            rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
                    }
                    match (Target::new(&host), Arc::clone(&self.outbound).try_acquire_owned()) {
                        (Ok(target), Ok(place)) => drop(tokio::spawn(Arc::clone(self).carry(id, target, port, place))),
                        (Ok(target), Err(_)) => {
                            let cause = Cause::Refused(format!("{MAX_OUTBOUND} connections are open already"));
                            self.refuse(id, Some(&Denial { target, port: Some(port), cause })).await;
                        }
                        (Err(problem), _) => self.refuse_nonsense(id, &host, Some(port), problem).await,
                    }
                }
            }
            // The tasks get their turn, however fast the guest asks.
            tokio::task::yield_now().await;
        }
    }

    async fn look_up(self: Arc<Self>, id: u64, name: Name, record_type: RecordType, _place: OwnedSemaphorePermit) {
        let records = self.egress.look_up(name.clone(), record_type).await;
        self.tell_records(id, name, records).await;
    }

    async fn tell_records(&self, id: u64, name: Name, records: Records) {
        match records {
            Records::Found(records) => self.tell(&Request::Records { id, records: Some(records) }).await,
            Records::Failed => self.tell(&Request::Records { id, records: None }).await,
            Records::NoSuchName => self.refuse(id, None).await,
            Records::Denied => self.refuse(id, Some(&Denial::of_name(name))).await,
        }
    }

    /// Returns once the gateway is finished, and its connections have ended or had their time.
    async fn wind_down(&self) {
        self.stopped().await;
        let all =
            async { (self.outbound.acquire_many(MAX_OUTBOUND).await, self.inbound.acquire_many(MAX_INBOUND).await) };
        // The relay gets a moment more, to report on those that it has to cut.
        let _ = tokio::time::timeout(DRAIN_TIME + DRAIN_TIME / 4, all).await;
    }

    pub async fn stopped(&self) {
        let _ = self.stopping.subscribe().wait_for(|is_stopping| *is_stopping).await;
    }

    pub async fn refuse(&self, id: u64, denial: Option<&Denial>) {
        self.tell(&Request::Refuse { id, notice: denial.map(|denial| self.gateway.deny(denial)) }).await;
    }

    /// No rule could permit it, so only the log hears of it.
    async fn refuse_nonsense(&self, id: u64, host: &str, port: Option<u16>, problem: &str) {
        self.gateway.note(|| Event::Denial { host: Text::new(host), port, reason: Text::new(problem), allow: None });
        self.refuse(id, None).await;
    }

    /// A guest that does not read holds up only its own questions.
    pub async fn tell(&self, verdict: &Request) {
        let _ = send(&mut *self.verdicts.lock().await, verdict).await;
    }

    /// A connection that the agent has agreed to use for `request`.
    pub async fn join(&self, request: &Request) -> io::Result<UnixStream> {
        let joined = async {
            let mut socket = connect(&self.dialler, request).await?;
            match receive(&mut socket, MAX_QUESTION).await? {
                Reply::Done => Ok(socket),
                other => Err(unexpected(&other)),
            }
        };
        tokio::time::timeout(self.gateway.timeout, joined).await?
    }
}

async fn connect(dialler: &Dialler, request: &Request) -> io::Result<UnixStream> {
    let socket = dialler()?;
    socket.set_nonblocking(true)?;
    let mut socket = UnixStream::from_std(socket)?;
    send(&mut socket, request).await.map(|()| socket)
}
