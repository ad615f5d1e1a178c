//! The guest's way out. The agent is its name server and the other end of its connections, and asks the host about each.

mod capture;
mod dns;
mod fake_ips;
mod flow;
mod trust;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use cinderbox_protocol::{NETWORK_PORT, Question, Reply, Request};
use rustix::event::epoll::EventFlags;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrAny, SocketFlags, SocketType, sockopt};

use crate::connection::Connection;
use crate::error::{Context, Error, Result};
use crate::events::{Poller, Source};
use crate::table::Table;
use dns::{Answer, Query};
use fake_ips::FakeIps;
use flow::{Flow, Pipe, Progress};
pub use trust::Trust;

/// The contents of `/etc/resolv.conf`.
pub const RESOLVER_SETTINGS: &[u8] = b"nameserver 127.0.0.53\n";
/// The captured connections' listener has this address too, so that the agent takes only one port from the guest.
const NAME_SERVER: (Ipv4Addr, u16) = (Ipv4Addr::new(127, 0, 0, 53), 53);
const BACKLOG: i32 = 1024;
const MAX_FLOWS: usize = 1024;
const MAX_LOOKUPS: usize = 1024;
/// How many flows get large buffers.
const ROOMY_FLOWS: usize = 8;
const ARRIVALS_PER_TURN: usize = 16;

pub struct Network {
    listener: OwnedFd,
    name_server: OwnedFd,
    _capture: [OwnedFd; 2],
    pipe: Pipe,
    fake_ips: FakeIps,
    /// Carries questions and verdicts, once the host has answered a knock.
    host: Option<Connection>,
    /// The questions that wait for that.
    unasked: Vec<Reply>,
    /// Lookups and flows are numbered together.
    last_id: u64,
    lookups: Table<(Query, SocketAddrAny)>,
    flows: Table<Flow>,
}

impl Network {
    pub fn new(poller: &Poller) -> Result<Self> {
        let bound = |kind| {
            let socket = socket(NAME_SERVER.into(), kind)?;
            // A captured connection occupies its port, which a server in the guest may want too.
            sockopt::set_socket_reuseaddr(&socket, true)?;
            rustix::net::bind(&socket, &SocketAddr::from(NAME_SERVER)).map(|()| socket)
        };
        let name_server = bound(SocketType::DGRAM).or_cannot("open the name server's socket")?;
        let listener = bound(SocketType::STREAM).or_cannot("open a TCP socket")?;
        sockopt::set_tcp_nodelay(&listener, true)
            .and_then(|()| rustix::net::listen(&listener, BACKLOG))
            .or_cannot("listen for connections")?;
        let _capture = capture::capture(std::os::fd::AsFd::as_fd(&listener), NAME_SERVER.0)?;
        poller.watch(&listener, Source::Outbound)?;
        poller.watch(&name_server, Source::NameServer)?;
        Ok(Self {
            listener,
            name_server,
            _capture,
            pipe: Pipe::new()?,
            fake_ips: FakeIps::default(),
            host: None,
            unasked: Vec::new(),
            last_id: 0,
            lookups: Table::new(),
            flows: Table::new(),
        })
    }

    /// A restored guest has a new host, which has heard no knock.
    pub fn wake(&self) {
        if !self.unasked.is_empty() {
            crate::vsock::knock(NETWORK_PORT);
        }
    }

    /// Takes the connections that clients have made.
    pub fn accept(&mut self, poller: &Poller) {
        for _ in 0..ARRIVALS_PER_TURN {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let Ok(tcp) = rustix::net::accept_with(&self.listener, flags) else { return };
            let id = self.next_id();
            match rustix::net::getsockname(&tcp).ok().and_then(|address| SocketAddr::try_from(address).ok()) {
                Some(SocketAddr::V4(to))
                    if !to.ip().is_loopback()
                        && self.flows.len() < MAX_FLOWS
                        && poller.watch(&tcp, Source::Flow(id)).is_ok() =>
                {
                    let host = self.fake_ips.name_of(*to.ip()).map_or_else(|| to.ip().to_string(), Into::into);
                    self.flows.push(id, Flow::from_client(tcp));
                    self.ask(id, Question::Connect { host, port: to.port() });
                }
                _ => Flow::from_client(tcp).reset(),
            }
        }
    }

    pub fn take_queries(&mut self) {
        let mut packet = [0; 512];
        for _ in 0..ARRIVALS_PER_TURN {
            let received = rustix::net::recvfrom(&self.name_server, &mut packet, RecvFlags::empty());
            let Ok((len, _, Some(client))) = received else { return };
            let Some(query) = Query::parse(&packet[..len]) else { continue };
            match query.name.clone() {
                None => self.respond(&query, &client, Answer::NoSuchName),
                Some(_) if !query.wants_ipv4() => self.respond(&query, &client, Answer::Empty),
                Some(_) if self.lookups.len() >= MAX_LOOKUPS => self.respond(&query, &client, Answer::Busy),
                Some(name) => {
                    let id = self.next_id();
                    self.lookups.push(id, (query, client));
                    self.ask(id, Question::Name(name));
                }
            }
        }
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
                    if let Some((query, client)) = self.lookups.remove(id) {
                        let address = self.fake_ips.address_for(query.name.as_deref().unwrap_or_default());
                        self.respond(&query, &client, Answer::Address(address));
                    }
                }
                Ok(Request::Refuse { id, notice }) => {
                    notice.into_iter().for_each(&mut denied);
                    if let Some((query, client)) = self.lookups.remove(id) {
                        self.respond(&query, &client, Answer::NoSuchName);
                    }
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

    /// Joins the client that waits as `id` to the `host`'s socket.
    pub fn carry(&mut self, id: u64, host: OwnedFd, poller: &Poller) {
        let is_crowded = self.flows.len() > ROOMY_FLOWS;
        match self.flows.get_mut(id) {
            Some(flow) if poller.watch(&host, Source::Flow(id)).is_ok() => flow.join(host, is_crowded),
            _ => self.flows.remove(id).into_iter().for_each(Flow::reset),
        }
    }

    /// Begins a flow to a server in the guest, and returns its id.
    pub fn reach(&mut self, port: u16, poller: &Poller) -> Result<u64> {
        if self.flows.len() >= MAX_FLOWS {
            return Err(Error::other("too many connections are open"));
        }
        let id = self.next_id();
        self.flows.push(id, Flow::to_server(port, Source::Flow(id), poller)?);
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

    /// Ends all that the last host knew of, as after a restore.
    fn lose_host(&mut self) {
        if self.host.take().is_some() {
            self.flows.take_all().for_each(Flow::reset);
            for (query, client) in self.lookups.take_all() {
                self.respond(&query, &client, Answer::Busy);
            }
        }
    }

    fn ask(&mut self, id: u64, question: Question) {
        if let Some(host) = &mut self.host {
            host.probe();
            if host.is_broken() {
                self.keep_only(id);
            }
        }
        let asked = Reply::Asked { id, question };
        if let Some(host) = &mut self.host {
            host.queue_reply(&asked);
            host.flush();
        } else {
            self.unasked.push(asked);
            crate::vsock::knock(NETWORK_PORT);
        }
    }

    /// Loses the host, but not the lookup or flow `id`, of which that has not heard.
    fn keep_only(&mut self, id: u64) {
        let (lookup, flow) = (self.lookups.remove(id), self.flows.remove(id));
        self.lose_host();
        lookup.into_iter().for_each(|lookup| self.lookups.push(id, lookup));
        flow.into_iter().for_each(|flow| self.flows.push(id, flow));
    }

    fn respond(&self, query: &Query, client: &SocketAddrAny, answer: Answer) {
        let _ = rustix::net::sendto(&self.name_server, &query.answer(answer), SendFlags::empty(), client);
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
