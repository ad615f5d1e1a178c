//! The sockets on which the agent takes DNS queries, over UDP and TCP.

use std::os::fd::OwnedFd;

use rustix::io::{self, Errno};
use rustix::net::{RecvFlags, SendFlags, SocketAddrAny, SocketType, sockopt};

use super::NAME_SERVER;
use super::dns::{Answer, MAX_DATAGRAM, Query};
use crate::error::{Context, Result};
use crate::events::{Poller, Source};
use crate::table::Table;

/// A further client takes the place of the oldest.
const MAX_STREAMS: usize = 64;
const MAX_QUERY: usize = 4096;

pub struct NameServer {
    socket: OwnedFd,
    /// Each with the bytes of its next query so far.
    streams: Table<(OwnedFd, Vec<u8>)>,
}

pub struct Lookup {
    pub query: Query,
    client: Client,
}

enum Client {
    Datagram(SocketAddrAny),
    Stream(u64),
}

impl NameServer {
    pub fn new(poller: &Poller) -> Result<Self> {
        let bound = super::socket(NAME_SERVER.into(), SocketType::DGRAM).and_then(|socket| {
            sockopt::set_socket_reuseaddr(&socket, true)?;
            rustix::net::bind(&socket, &NAME_SERVER).map(|()| socket)
        });
        let socket = bound.or_cannot("open the name server's socket")?;
        poller.watch(&socket, Source::NameServer)?;
        Ok(Self { socket, streams: Table::new() })
    }

    /// Fails when there are no more.
    pub fn next_datagram(&self) -> io::Result<Option<Lookup>> {
        let mut packet = [0; MAX_DATAGRAM];
        let (len, _, client) = rustix::net::recvfrom(&self.socket, &mut packet, RecvFlags::empty())?;
        Ok(Query::parse(&packet[..len])
            .zip(client)
            .map(|(query, client)| Lookup { query, client: Client::Datagram(client) }))
    }

    pub fn add_stream(&mut self, id: u64, socket: OwnedFd, poller: &Poller) {
        let crowded_out = self.streams.newest_first().nth(MAX_STREAMS - 1).map(|(oldest, _)| oldest);
        crowded_out.and_then(|oldest| self.streams.remove(oldest));
        if poller.watch(&socket, Source::NameStream(id)).is_ok() {
            self.streams.push(id, (socket, Vec::new()));
        }
    }

    /// Reads once, and returns the queries that this completes.
    pub fn read_stream(&mut self, id: u64) -> Vec<Lookup> {
        let (mut bytes, mut lookups) = ([0; MAX_DATAGRAM], Vec::new());
        let Some((socket, unread)) = self.streams.get_mut(id) else { return lookups };
        match io::read(socket, &mut bytes) {
            Ok(len @ 1..) if unread.len() < MAX_QUERY => unread.extend_from_slice(&bytes[..len]),
            Err(Errno::AGAIN) => {}
            _ => {
                self.streams.remove(id);
                return lookups;
            }
        }
        while let Some((len, rest)) = unread.split_first_chunk()
            && let Some(packet) = rest.get(..u16::from_be_bytes(*len).into())
        {
            lookups.extend(Query::parse(packet).map(|query| Lookup { query, client: Client::Stream(id) }));
            unread.drain(..2 + packet.len());
        }
        lookups
    }

    pub fn respond(&mut self, Lookup { query, client }: Lookup, answer: Answer) {
        match client {
            Client::Datagram(client) => {
                let _ =
                    rustix::net::sendto(&self.socket, &query.answer(answer, MAX_DATAGRAM), SendFlags::empty(), &client);
            }
            Client::Stream(id) => {
                let Some((socket, _)) = self.streams.get_mut(id) else { return };
                let packet = query.answer(answer, u16::MAX.into());
                let framed = [&u16::try_from(packet.len()).unwrap_or(0).to_be_bytes(), &*packet].concat();
                // Only a client that reads none of its answers fills the socket's buffer.
                if rustix::net::send(socket, &framed, SendFlags::NOSIGNAL) != Ok(framed.len()) {
                    self.streams.remove(id);
                }
            }
        }
    }
}
