//! The guest's way out. The agent is its name server and the other end of its connections, and asks the host about each.

mod capture;
mod dns;
mod fake_ips;
mod flow;
mod listeners;
mod name_server;
mod packets;
mod routes;
mod steering;

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use cinderbox_protocol::{NETWORK_PORT, Question, Reply, Request};
use rustix::event::epoll::EventFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::events::{Poller, Source};
use crate::table::Table;
use capture::{Accepted, Capture};
use dns::{Answer, Query, Wanted};
use fake_ips::FakeIps;
use flow::{Flow, Pipe, Progress};
use name_server::{Lookup, NameServer};
use packets::Syn;

/// Not in 127.0.0.0/8, where a container could not reach the name server, and glibc would see no IPv4 to look up.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 254);
const NAME_SERVER: SocketAddrV4 = SocketAddrV4::new(OWN_ADDRESS, 53);
/// More than the host allows in and out together, so that it is the host that refuses, and says why.
const MAX_FLOWS: usize = 1536;
const MAX_LOOKUPS: usize = 1024;
const ARRIVALS_PER_TURN: usize = 16;
/// The guest's kernel finishes a handshake at once, unless the client has given up.
const HANDSHAKE_TIME: Duration = Duration::from_secs(2);

pub struct Network {
    capture: Capture,
    name_server: NameServer,
    pipe: Pipe,
    fake_ips: FakeIps,
    /// Carries questions and verdicts, once the host has answered a knock.
    host: Option<Connection>,
    /// The questions that wait for that.
    unasked: Vec<Reply>,
    /// Lookups and connections are numbered together.
    last_id: u64,
    lookups: Table<Lookup>,
    /// A connection out is here while the host dials, then among the `handshakes`, and then among the `flows`.
    dialling: Table<Syn>,
    /// Oldest first.
    handshakes: Vec<Handshake>,
    flows: Table<Flow>,
}

struct Handshake {
    id: u64,
    syn: Syn,
    host: OwnedFd,
    deadline: Instant,
}

impl Network {
    pub fn new(poller: &Poller) -> Result<Self> {
        Ok(Self {
            capture: Capture::new(poller)?,
            name_server: NameServer::new(poller)?,
            pipe: Pipe::new()?,
            fake_ips: FakeIps::default(),
            host: None,
            unasked: Vec::new(),
            last_id: 0,
            lookups: Table::new(),
            dialling: Table::new(),
            handshakes: Vec::new(),
            flows: Table::new(),
        })
    }

    /// A restored guest has a new host, which has heard no knock.
    pub fn wake(&self) {
        if !self.unasked.is_empty() {
            crate::vsock::knock(NETWORK_PORT);
        }
    }

    /// Asks the host about the connections that clients have begun.
    pub fn take_packets(&mut self) {
        self.capture.refuse_others();
        for _ in 0..ARRIVALS_PER_TURN {
            let Ok(syn) = self.capture.next_syn() else { return };
            let Some(syn) = syn.filter(|syn| !self.knows(syn)) else { continue };
            if self.connections() >= MAX_FLOWS {
                self.capture.refuse(&syn);
                continue;
            }
            let server = syn.id.server;
            let host = self.fake_ips.name_of(*server.ip()).map_or_else(|| server.ip().to_string(), Into::into);
            let id = self.ask(Question::Connect { host, port: server.port() });
            self.dialling.push(id, syn);
        }
    }

    /// Takes the connections whose handshake is over.
    pub fn accept(&mut self, poller: &Poller) {
        for _ in 0..MAX_FLOWS {
            let Some(Accepted { socket, client, server }) = self.capture.accept() else { return };
            if server == NAME_SERVER {
                let id = self.next_id();
                self.name_server.add_stream(id, socket, poller);
                continue;
            }
            let found = self.handshakes.iter().position(|it| (it.syn.id.client, it.syn.id.server) == (client, server));
            let Some(Handshake { id, syn, host, .. }) = found.map(|at| self.handshakes.remove(at)) else {
                flow::reset(socket);
                continue;
            };
            match poller.watch(&socket, Source::Flow(id)) {
                Ok(()) => self.flows.insert(id, Flow::from_client(socket, syn.id)),
                Err(_) => flow::reset(socket),
            }
            self.join(id, host, poller);
        }
    }

    pub fn take_queries(&mut self) {
        for _ in 0..ARRIVALS_PER_TURN {
            let Ok(lookup) = self.name_server.next_datagram() else { return };
            lookup.into_iter().for_each(|lookup| self.look_up(lookup));
        }
    }

    pub fn take_queries_of_stream(&mut self, id: u64) {
        self.name_server.read_stream(id).into_iter().for_each(|lookup| self.look_up(lookup));
    }

    /// Takes the connection on which the host answers questions.
    pub fn meet_host(&mut self, mut host: Connection, poller: &Poller) {
        self.lose_host();
        self.unasked.drain(..).for_each(|question| host.queue_reply(&question));
        // It is writable, so an event follows.
        if poller.watch(&host, Source::Verdicts).is_ok() {
            self.host = Some(host);
        }
    }

    /// Applies the host's verdicts, and tells `denied` of each notice before the client can learn of it.
    pub fn hear_host(&mut self, events: EventFlags, poller: &Poller, mut denied: impl FnMut(u64)) {
        let Some(host) = &mut self.host else { return };
        host.notice(events);
        host.flush();
        while let Some(verdict) = self.host.as_mut().and_then(Connection::next_request) {
            match verdict {
                Ok(Request::Allow { id }) => {
                    if let Some(lookup) = self.lookups.remove(id) {
                        let address = self.fake_ips.address_for(lookup.query.name.as_deref().unwrap_or_default());
                        self.name_server.respond(lookup, Answer::Records(&[address.octets().to_vec().into()]));
                    }
                }
                Ok(Request::Records { id, records }) => {
                    self.respond(id, records.as_deref().map_or(Answer::ServerFailure, Answer::Records));
                }
                Ok(Request::Refuse { id, notice }) => {
                    notice.into_iter().for_each(&mut denied);
                    self.respond(id, Answer::NoSuchName);
                    self.dialling.remove(id).inspect(|syn| self.capture.refuse(syn));
                    // What arrived before the refusal may explain it.
                    self.advance(id, poller);
                    self.flows.remove(id).into_iter().for_each(Flow::reset);
                }
                _ => {}
            }
        }
        if self.host.as_ref().is_some_and(|host| host.is_broken() || host.has_ended()) {
            self.lose_host();
        }
    }

    /// Takes the `host`'s socket for connection `id`, out or in.
    pub fn carry(&mut self, id: u64, host: OwnedFd, poller: &Poller) {
        let Some(syn) = self.dialling.remove(id) else { return self.join(id, host, poller) };
        self.capture.admit(&syn);
        self.handshakes.push(Handshake { id, syn, host, deadline: Instant::now() + HANDSHAKE_TIME });
        self.accept(poller);
    }

    /// When to call [`expire`](Self::expire).
    pub fn deadline(&self) -> Option<&Instant> {
        self.handshakes.first().map(|handshake| &handshake.deadline)
    }

    /// Closes the host's connections whose clients did not wait for them.
    pub fn expire(&mut self, poller: &Poller) {
        if self.deadline().is_some_and(|deadline| *deadline <= Instant::now()) {
            self.accept(poller);
            self.handshakes.retain(|handshake| handshake.deadline > Instant::now());
        }
    }

    /// Begins a flow to a server in the guest, and returns its id.
    pub fn reach(&mut self, port: u16, poller: &Poller) -> Result<u64> {
        if self.connections() >= MAX_FLOWS {
            return Err(Error::other("too many connections are open"));
        }
        let id = self.next_id();
        self.flows.push(id, Flow::to_server(Box::new(listeners::candidates(port)), Source::Flow(id), poller)?);
        Ok(id)
    }

    /// Gives a flow one turn. Returns whether there may be more to do without a further event.
    pub fn advance(&mut self, id: u64, poller: &Poller) -> bool {
        match self.flows.get_mut(id).map(|flow| flow.advance(&self.pipe, Source::Flow(id), poller)) {
            Some(Ok(Progress::More)) => return true,
            Some(Ok(Progress::Finished)) => drop(self.flows.remove(id)),
            Some(Err(_)) => self.flows.remove(id).into_iter().for_each(Flow::reset),
            Some(Ok(Progress::Waiting)) | None => {}
        }
        false
    }

    /// Whether the guest has written something that the host lacks.
    pub fn has_unsent(&mut self) -> bool {
        self.flows.newest_first().any(|(_, flow)| flow.has_unsent())
    }

    fn connections(&self) -> usize {
        self.dialling.len() + self.handshakes.len() + self.flows.len()
    }

    fn knows(&mut self, syn: &Syn) -> bool {
        self.check_host();
        self.dialling.newest_first().any(|(_, known)| known.id == syn.id)
            || self.handshakes.iter().any(|known| known.syn.id == syn.id)
            || self.flows.newest_first().any(|(_, known)| known.began_with == Some(syn.id))
    }

    fn join(&mut self, id: u64, host: OwnedFd, poller: &Poller) {
        let count = self.flows.len();
        match self.flows.get_mut(id) {
            Some(flow) if poller.watch(&host, Source::Flow(id)).is_ok() => flow.join(host, count),
            _ => self.flows.remove(id).into_iter().for_each(Flow::reset),
        }
    }

    fn look_up(&mut self, lookup: Lookup) {
        let Query { name: Some(name), wanted, .. } = &lookup.query else {
            return self.name_server.respond(lookup, Answer::NoSuchName);
        };
        self.check_host();
        let question = match *wanted {
            Wanted::Other => return self.name_server.respond(lookup, Answer::Records(&[])),
            _ if self.lookups.len() >= MAX_LOOKUPS => return self.name_server.respond(lookup, Answer::ServerFailure),
            Wanted::Ipv4 => Question::Name(name.clone()),
            Wanted::Records(record_type) => Question::Records { name: name.clone(), record_type },
        };
        let id = self.ask(question);
        self.lookups.push(id, lookup);
    }

    fn respond(&mut self, id: u64, answer: Answer) {
        if let Some(lookup) = self.lookups.remove(id) {
            self.name_server.respond(lookup, answer);
        }
    }

    /// Comes before a new question, which must not be lost with a host that is gone already.
    fn check_host(&mut self) {
        let Some(host) = &mut self.host else { return };
        host.probe();
        if host.is_broken() {
            self.lose_host();
        }
    }

    /// Ends all that the last host knew of, as after a restore.
    fn lose_host(&mut self) {
        if self.host.take().is_some() {
            self.flows.take_all().for_each(Flow::reset);
            self.handshakes.clear();
            self.dialling.take_all().for_each(|syn| self.capture.refuse(&syn));
            self.lookups.take_all().for_each(|lookup| self.name_server.respond(lookup, Answer::ServerFailure));
        }
    }

    /// Returns the question's id.
    fn ask(&mut self, question: Question) -> u64 {
        let id = self.next_id();
        let asked = Reply::Asked { id, question };
        if let Some(host) = &mut self.host {
            host.queue_reply(&asked);
            host.flush();
        } else {
            self.unasked.push(asked);
            crate::vsock::knock(NETWORK_PORT);
        }
        id
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

fn socket(address: SocketAddr, kind: SocketType) -> rustix::io::Result<OwnedFd> {
    let family = if matches!(address.ip(), IpAddr::V4(_)) { AddressFamily::INET } else { AddressFamily::INET6 };
    rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
}
