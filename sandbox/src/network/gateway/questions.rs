//! The gateway's thread. It answers the agent, whose every word is checked and whose connections are counted.

use std::convert::Infallible;
use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use cinderbox_protocol::frame::{self, HEADER_LEN, Kind};
use cinderbox_protocol::{MAX_QUESTION, Question, Reply, Request};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{Mutex, Semaphore, watch};

use super::{DRAIN_TIME, Gateway};
use crate::agent::{Dialler, describe_symptom, unexpected};
use crate::audit::{Event, Text};
use crate::base::describe;
use crate::network::egress::{Cause, Denial, Egress};
use crate::types::policy::{Name, Target};

const MAX_OUTBOUND: u32 = 256;
/// Further clients of the published ports wait.
const MAX_INBOUND: u32 = 128;

/// What the tasks of one gateway share.
pub struct Session {
    pub gateway: Arc<Gateway>,
    pub egress: Arc<Egress>,
    pub stopping: watch::Receiver<bool>,
    pub inbound: Arc<Semaphore>,
    pub connections_logged: AtomicU64,
    outbound: Arc<Semaphore>,
    dialler: Dialler,
    verdicts: Mutex<OwnedWriteHalf>,
}

/// Returns when the guest has gone or broken the protocol, or the gateway is finished.
pub fn serve(
    gateway: &Arc<Gateway>,
    egress: Arc<Egress>,
    dialler: Dialler,
    listeners: Vec<(TcpListener, u16)>,
    stopping: watch::Receiver<bool>,
) {
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build() {
        Ok(runtime) => runtime,
        Err(error) => return gateway.fail(&describe(&error)),
    };
    let outcome = runtime.block_on(async {
        let (questions, verdicts) = connect(&dialler, &Request::Network).await?.into_split();
        let [outbound, inbound] = [MAX_OUTBOUND, MAX_INBOUND].map(|count| Arc::new(Semaphore::new(count as usize)));
        let (gateway, verdicts, connections_logged) = (Arc::clone(gateway), Mutex::new(verdicts), AtomicU64::new(0));
        let session =
            Arc::new(Session { gateway, egress, stopping, inbound, connections_logged, outbound, dialler, verdicts });
        for (listener, port) in listeners {
            tokio::spawn(Arc::clone(&session).publish(tokio::net::TcpListener::from_std(listener)?, port));
        }
        tokio::select! {
            biased;
            () = session.wind_down() => Ok(()),
            Err(symptom) = session.answer(BufReader::new(questions)) => Err(symptom),
        }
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
            let (id, question) = match receive(&mut questions).await? {
                Reply::Asked { id, question } => (id, question),
                other => return Err(unexpected(&other)),
            };
            match question {
                Question::Name(text) => match Name::new(&text) {
                    Ok(name) if self.egress.allows_name(&name) => self.tell(&Request::Allow { id }).await,
                    Ok(name) => self.refuse(id, Some(&Denial::of_name(name))).await,
                    Err(problem) => self.refuse_nonsense(id, &text, None, problem).await,
                },
                Question::Connect { host, port } => {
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

    /// Returns once the gateway is finished, and its connections have ended or had their time.
    async fn wind_down(&self) {
        self.stopped().await;
        let all =
            async { (self.outbound.acquire_many(MAX_OUTBOUND).await, self.inbound.acquire_many(MAX_INBOUND).await) };
        let _ = tokio::time::timeout(DRAIN_TIME, all).await;
    }

    pub async fn stopped(&self) {
        let _ = self.stopping.clone().wait_for(|is_stopping| *is_stopping).await;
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
    async fn tell(&self, verdict: &Request) {
        let _ = send(&mut *self.verdicts.lock().await, verdict).await;
    }

    /// A connection that the agent has agreed to use for `request`.
    pub async fn join(&self, request: &Request) -> io::Result<UnixStream> {
        let joined = async {
            let mut socket = connect(&self.dialler, request).await?;
            match receive(&mut socket).await? {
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

async fn send(to: &mut (impl AsyncWrite + Unpin), request: &Request) -> io::Result<()> {
    let mut bytes = Vec::new();
    frame::encode(request, &mut bytes);
    to.write_all(&bytes).await
}

/// Reads nothing beyond the one frame.
async fn receive(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Reply> {
    let (mut header, mut payload) = ([0; HEADER_LEN], [0; MAX_QUESTION]);
    from.read_exact(&mut header).await?;
    match frame::parse_header(header, MAX_QUESTION)? {
        (Kind::Message, len) => from.read_exact(&mut payload[..len]).await.and_then(|_| frame::decode(&payload[..len])),
        (kind, _) => Err(unexpected(&kind)),
    }
}
