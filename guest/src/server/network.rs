//! The event loop's part in the [network](crate::network).

use cinderbox_protocol::Granted;
use rustix::event::epoll::EventFlags;

use super::{Role, Server, Task};
use crate::error::{Context, Error, Result};
use crate::events::Source;

/// Notices that wait for a command's connection.
const MAX_NOTICES: usize = 64;

/// What a connection that leaves for the network is for.
pub enum Purpose {
    Verdicts,
    Flow(u64),
}

impl Server {
    pub(super) fn wake_network(&mut self, granted: Option<&Granted>) -> Result<()> {
        match (&self.network, granted) {
            (Ok(network), _) => network.wake(),
            (Err(error), Some(_)) => return Err(unavailable(error)),
            (Err(_), None) => {}
        }
        let ca_pem = granted.and_then(|granted| granted.ca_pem.as_deref());
        self.trust.set(ca_pem.map(Vec::as_slice)).or_cannot("write the bundle of certificate authorities")
    }

    pub(super) fn reach(&mut self, port: u16) -> Result<Purpose> {
        self.network.as_mut().map_err(|error| unavailable(error))?.reach(port, &self.poller).map(Purpose::Flow)
    }

    #[inline(never)]
    pub(super) fn notice_network(&mut self, source: Source, flags: EventFlags) {
        let Ok(network) = &mut self.network else { return };
        match source {
            Source::Outbound => network.accept(&self.poller),
            Source::Packets => network.take_packets(),
            Source::NameServer => network.take_queries(),
            Source::NameStream(id) => network.take_queries_of_stream(id),
            Source::Flow(flow) => self.schedule(Task::Advance { flow }),
            _ => network.hear_host(flags, &self.poller, |notice| {
                for (id, client) in self.clients.newest_first() {
                    let is_new = client.notices.len() < MAX_NOTICES && !client.notices.contains(&notice);
                    if matches!(client.role, Role::Attached(_)) && is_new {
                        client.notices.push(notice);
                        self.tasks.push(Task::Serve { client: id });
                    }
                }
            }),
        }
    }

    #[inline(never)]
    pub(super) fn advance(&mut self, flow: u64) {
        if self.network.as_mut().is_ok_and(|network| network.advance(flow, &self.poller)) {
            self.schedule(Task::Advance { flow });
        }
    }

    #[inline(never)]
    pub(super) fn give_to_network(&mut self, client_id: u64, purpose: Purpose) {
        let (Some(client), Ok(network)) = (self.clients.remove(client_id), &mut self.network) else { return };
        self.poller.forget(&client.connection);
        match purpose {
            Purpose::Verdicts => network.meet_host(client.connection, &self.poller),
            Purpose::Flow(id) => network.carry(id, client.connection.into_parts().socket, &self.poller),
        }
    }
}

fn unavailable(error: &Error) -> Error {
    Error::other(format!("no network, for which its kernel needs CONFIG_BPF_SYSCALL: {}", error.message))
}
