//! A connection from the host, from its opening to its end.

use cinderbox_protocol::Reply;
use rustix::net::SocketFlags;

use super::{Client, Role, Server, Task};
use crate::connection::Connection;
use crate::events::Source;
use crate::network::Network;

const REQUESTS_PER_TURN: usize = 16;

impl Server {
    pub(super) fn accept(&mut self) {
        let Ok(socket) = rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) else {
            return;
        };
        self.last_client_id += 1;
        let id = self.last_client_id;
        if self.poller.watch(&socket, Source::Connection(id)).is_ok() {
            self.clients
                .push(id, Client { connection: Connection::new(socket), role: Role::Requests, notices: Vec::new() });
        }
    }

    /// Gives a client one turn.
    pub(super) fn serve(&mut self, id: u64) {
        let Some(role_before) = self.clients.get_mut(id).map(|client| client.role) else { return };
        let has_more = match role_before {
            Role::Requests => self.serve_requests(id),
            Role::Waiting => false,
            Role::Attached(command) => self.serve_streams(id, command),
            Role::Following(_) | Role::Finished(_) => self.clients.get_mut(id).is_some_and(|client| {
                client.connection.discard_input();
                client.connection.is_readable()
            }),
        };
        let Some(Client { connection, role, .. }) = self.clients.get_mut(id) else { return };
        if role_before == Role::Requests && matches!(role, Role::Attached(_)) {
            // Holding the replies for one turn lets a command that has already ended be reported in one packet.
            return self.schedule(Task::Serve { client: id });
        }
        let is_flushed = connection.flush();
        let has_said_all = is_flushed && matches!(role, Role::Requests | Role::Finished(_));
        if has_more {
            self.schedule(Task::Serve { client: id });
        } else if connection.is_broken() || (has_said_all && connection.has_ended()) {
            self.close(id);
        } else if let Role::Following(command) | Role::Finished(command) = *role
            && self.commands.get_mut(command).is_some_and(|command| command.job.is_some())
        {
            // The job may have waited for room here.
            self.schedule(Task::Tend { command });
        }
    }

    /// Returns whether there may be more to do without a further event.
    fn serve_requests(&mut self, id: u64) -> bool {
        for _ in 0..REQUESTS_PER_TURN {
            let Some(Client { connection, role: Role::Requests, .. }) = self.clients.get_mut(id) else { return false };
            // A host that closed without waiting for the replies still meant its requests.
            if !connection.make_room() && !connection.is_broken() {
                return false;
            }
            let Some(request) = connection.next_request() else { return connection.is_readable() };
            let outcome = request.and_then(|request| self.dispatch(request));
            self.conclude(id, outcome);
        }
        true
    }

    /// Returns whether there may be more to do without a further event.
    fn serve_streams(&mut self, id: u64, command_id: u64) -> bool {
        let (Some(client), Some(command)) = (self.clients.get_mut(id), self.commands.get_mut(command_id)) else {
            return false;
        };
        let has_more = command.exchange(&mut client.connection);
        if !client.notices.is_empty() && command.outputs.is_between_frames() && client.connection.make_room() {
            client.notices.drain(..).for_each(|notice| client.connection.queue_reply(&Reply::Denied { notice }));
        }
        if let Some(exit) = command.final_exit() {
            client.notices.drain(..).for_each(|notice| client.connection.queue_reply(&Reply::Denied { notice }));
            if self.network.as_mut().is_ok_and(Network::has_unsent) {
                client.connection.queue_reply(&Reply::Unsent);
            }
            client.connection.queue_reply(&Reply::Exited(exit));
            client.role = Role::Finished(command_id);
        }
        if command.outputs.needs_absorbing(true) {
            self.schedule(Task::Tend { command: command_id });
        }
        has_more
    }

    pub(super) fn close(&mut self, id: u64) {
        let Some(Client { connection, role, .. }) = self.clients.remove(id) else { return };
        self.waits.retain(|(client, _)| *client != id);
        let (Role::Attached(command_id) | Role::Following(command_id) | Role::Finished(command_id)) = role else {
            return;
        };
        let Some(command) = self.commands.get_mut(command_id) else { return };
        command.detach(id);
        if role == Role::Finished(command_id) && connection.is_flushed() && !command.has_readers() {
            command.forget();
        } else if command.is_unclaimed() {
            self.limit_unclaimed();
        }
        self.schedule(Task::Tend { command: command_id });
        self.schedule(Task::PrepareLaunch);
        self.reporter.remind();
    }
}
