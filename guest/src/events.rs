//! Waiting for descriptors. Each is registered once, and leaves when it is closed.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;

use crate::error::{Context, Result};

/// What a descriptor is to the agent. Ids are never reused, so a late event finds no wrong owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Listener,
    /// The arrival of `SIGCHLD`.
    Children,
    /// The `cgroup.events` file for which a request waits.
    AwaitedCgroup,
    Connection(u64),
    Stdin(u64),
    Stdout(u64),
    Stderr(u64),
    /// The `cgroup.events` file of a command that left processes behind.
    Cgroup(u64),
    /// The listener at which connections to the outside arrive.
    Outbound,
    /// The raw sockets that see what is sent to the outside.
    Packets,
    NameServer,
    /// A client of the name server, over TCP.
    NameStream(u64),
    /// The connection on which the host rules on lookups and connections.
    Verdicts,
    /// Either socket of a network connection.
    Flow(u64),
}

impl Source {
    fn pack(self) -> u64 {
        let (tag, id) = match self {
            Self::Listener => (0, 0),
            Self::Children => (1, 0),
            Self::AwaitedCgroup => (2, 0),
            Self::Connection(id) => (3, id),
            Self::Stdin(id) => (4, id),
            Self::Stdout(id) => (5, id),
            Self::Stderr(id) => (6, id),
            Self::Cgroup(id) => (7, id),
            Self::Outbound => (8, 0),
            Self::NameServer => (9, 0),
            Self::Verdicts => (10, 0),
            Self::Flow(id) => (11, id),
            Self::Packets => (12, 0),
            Self::NameStream(id) => (13, id),
        };
        id << 8 | tag
    }

    fn unpack(packed: u64) -> Self {
        let id = packed >> 8;
        match packed & 0xff {
            0 => Self::Listener,
            1 => Self::Children,
            2 => Self::AwaitedCgroup,
            3 => Self::Connection(id),
            4 => Self::Stdin(id),
            5 => Self::Stdout(id),
            6 => Self::Stderr(id),
            7 => Self::Cgroup(id),
            8 => Self::Outbound,
            9 => Self::NameServer,
            10 => Self::Verdicts,
            11 => Self::Flow(id),
            12 => Self::Packets,
            _ => Self::NameStream(id),
        }
    }

    /// Streams are edge-triggered, so that back-pressure needs no system call to mute them.
    fn interest(self) -> EventFlags {
        match self {
            Self::Listener
            | Self::Children
            | Self::Outbound
            | Self::Packets
            | Self::NameServer
            | Self::NameStream(_) => EventFlags::IN,
            Self::AwaitedCgroup | Self::Cgroup(_) => EventFlags::PRI | EventFlags::ET,
            Self::Connection(_) | Self::Verdicts | Self::Flow(_) => {
                EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET
            }
            Self::Stdin(_) => EventFlags::OUT | EventFlags::ET,
            Self::Stdout(_) | Self::Stderr(_) => EventFlags::IN | EventFlags::ET,
        }
    }
}

pub struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> Result<Self> {
        epoll::create(CreateFlags::CLOEXEC).map(Self).or_cannot("create an epoll instance")
    }

    pub fn watch(&self, fd: impl AsFd, source: Source) -> Result<()> {
        epoll::add(&self.0, fd, EventData::new_u64(source.pack()), source.interest()).or_cannot("watch a descriptor")
    }

    /// For a descriptor that stays open.
    pub fn forget(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// Waits for events, for ever if there is no `timeout`.
    pub fn wait<'a>(
        &self,
        space: &'a mut [MaybeUninit<Event>],
        timeout: Option<Duration>,
    ) -> Result<impl Iterator<Item = (Source, EventFlags)> + use<'a>> {
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        let events: &[Event] = match epoll::wait(&self.0, space, timeout.as_ref()) {
            Ok((events, _)) => events,
            Err(Errno::INTR) => &[],
            Err(errno) => return Err(errno).or_cannot("wait for events"),
        };
        Ok(events.iter().map(|&Event { flags, data, .. }| (Source::unpack(data.u64()), flags)))
    }
}
