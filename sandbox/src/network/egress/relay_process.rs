//! Starts the relay, and hands it sockets.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::process::Child;

use cinderbox_relay::wire::{self, Roots};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::io::Interest;
use tokio::net::UnixStream;

use crate::store::Store;
use crate::store::embedded::RELAY;

/// Dropping it ends the process.
pub struct RelayProcess {
    child: Child,
    socket: UnixStream,
}

impl RelayProcess {
    pub async fn start(store: &Store, roots: &Roots) -> io::Result<Self> {
        let (child, socket) = RELAY.start(Some(store))?;
        socket.set_nonblocking(true)?;
        let mut process = Self { child, socket: UnixStream::from_std(socket)? };
        wire::send(&mut process.socket, roots).await.map(|()| process)
    }

    pub async fn hand(&self, sockets: [BorrowedFd<'_>; 3]) -> io::Result<()> {
        let send = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&sockets));
            Ok(rustix::net::sendmsg(&self.socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?)
        };
        self.socket.async_io(Interest::WRITABLE, send).await.map(drop)
    }
}

impl Drop for RelayProcess {
    fn drop(&mut self) {
        // Where it may not be signalled, it ends when it sees the socket close. Only a killed one is sure to end.
        if self.child.kill().is_ok() {
            let _ = self.child.wait();
        }
    }
}
