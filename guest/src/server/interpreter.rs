//! Passes connections to the code interpreter, so that none of their bytes go through the agent.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use cinderbox_protocol::{Failure, INTERPRETER_SOCKET};
use rustix::io::{self, Errno};
use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::Server;
use crate::error::Error;

impl Server {
    #[cold]
    #[inline(never)]
    pub(super) fn give_to_interpreter(&mut self, client_id: u64) {
        let Some(client) = self.clients.get_mut(client_id) else { return };
        let error = match pass(client.connection.as_fd()) {
            Ok(()) => {
                self.poller.forget(&client.connection);
                self.clients.remove(client_id);
                return self.reporter.remind();
            }
            Err(Errno::NOENT | Errno::CONNREFUSED) => Error::new(Failure::NotFound, "no interpreter runs"),
            Err(cause) => Error::cannot(&"reach the interpreter", cause.into()),
        };
        client.connection.queue_reply(&error.into());
    }
}

fn pass(connection: BorrowedFd<'_>) -> io::Result<()> {
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let (mut space, passed) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [connection]);
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(&passed));
    let address = SocketAddrUnix::new(INTERPRETER_SOCKET)?;
    rustix::net::sendmsg_addr(socket, &address, &[IoSlice::new(&[0])], &mut rights, SendFlags::DONTWAIT).map(drop)
}
