//! The relay's process, from its start until the supervisor has gone.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use cinderbox_protocol::frame::MAX_REQUEST;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use tokio::io::Interest;
use tokio::net::UnixStream;

use crate::connection::Connection;
use crate::link::Link;
use crate::wire::{self, Ending, Job, Roots, Stop};
use crate::{GuestEnd, Metered, Traffic, Verifier, jail};

pub fn serve() -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    let supervisor = rustix::io::dup(rustix::stdio::stdin())?;
    rustix::io::ioctl_fionbio(&supervisor, true)?;
    jail::enter().map_err(io::Error::other)?;
    runtime.block_on(async {
        let mut supervisor = watched(supervisor)?;
        let roots: Roots = wire::receive(&mut supervisor, MAX_REQUEST).await?;
        let verifier = Arc::new(Verifier::new(&roots));
        while let Some(sockets) = supervisor.async_io(Interest::READABLE, || receive_sockets(&supervisor)).await? {
            // Some are missing if this process is out of descriptors. The supervisor then sees the channel close.
            if let Ok([channel, guest, server]) = <[_; 3]>::try_from(sockets) {
                tokio::spawn(work(channel, guest, server, Arc::clone(&verifier)));
            }
        }
        Ok(())
    })
}

/// None when the supervisor has gone.
fn receive_sockets(supervisor: &UnixStream) -> io::Result<Option<Vec<OwnedFd>>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received =
        rustix::net::recvmsg(supervisor, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
    let sockets = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(sockets)) => sockets.collect(),
        _ => Vec::new(),
    };
    Ok((received.bytes > 0).then_some(sockets))
}

/// The type fits any stream socket that does not block, since only reads, writes and shutdowns follow.
fn watched(socket: OwnedFd) -> io::Result<UnixStream> {
    UnixStream::from_std(socket.into())
}

async fn work(
    channel: OwnedFd,
    guest: OwnedFd,
    server: OwnedFd,
    verifier: Arc<Result<Verifier, String>>,
) -> io::Result<()> {
    let (mut orders, reports) = watched(channel)?.into_split();
    let job: Job = wire::receive(&mut orders, MAX_REQUEST).await?;
    let (link, traffic) = (Arc::new(Link::new(reports)), Arc::<Traffic>::default());
    let guest = GuestEnd::new(watched(guest)?);
    let connection = Connection { job: Arc::new(job), link: Arc::clone(&link), verifier };
    let carry = connection.carry(Metered(guest.clone(), Arc::clone(&traffic)), watched(server)?);
    let drained = async {
        link.draining.notified().await;
        while !guest.is_drained() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    let stop = tokio::select! {
        biased;
        () = link.follow(orders) => Some(Stop::Broken),
        outcome = guest.serve(carry) => outcome.err(),
        () = drained => None,
    };
    link.end(Ending { stop, is_shut: guest.is_shut(), sent: traffic.sent(), received: traffic.received() }).await
}
