//! What a supervisor and its monitor say to each other. Both come from one build, so this is never stored.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use cinderbox_snapshot::{
    Caps, Contents, CpuBaseline, Extent, Layer, LayerId, Manifest, Mount, Shape, Space, WorkingSet,
};
use minicbor::bytes::ByteVec;
use minicbor::{Decode, Encode};
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use zerocopy::IntoBytes;

use crate::{Error, jail};

/// From the supervisor. The descriptors that travel with each command are named in order.
#[derive(Debug, Encode, Decode)]
pub enum Command {
    /// The first command. With `/dev/kvm`, the image, an empty scratch file, the mounts' images, and the files of its
    /// [`Origin`].
    #[n(0)]
    Launch(#[n(0)] Launch),
    /// Joins a stream socket to a vsock port of the guest. If nothing listens there, the socket is closed.
    #[n(1)]
    Connect {
        #[n(0)]
        port: u32,
        /// Asks for [`Event::Closed`] when the connection ends, or has failed.
        #[n(1)]
        is_watched: bool,
    },
    /// Pauses the guest, writes its changes to a stream socket and sends [`Event::Saved`].
    /// The guest stays paused until `Rebase` or `Resume`.
    #[n(2)]
    Save,
    /// Puts the guest onto the layers that now hold its changes, and resumes it.
    /// With a new, empty scratch file and the layers.
    #[n(3)]
    Rebase(#[n(0)] Base),
    /// Resumes the guest after a save that failed.
    #[n(4)]
    Resume,
    /// Asks for [`Event::Touched`].
    #[n(5)]
    Touched,
    /// In place of a launch: enters the jail, sends [`Event::Running`] and exits.
    #[n(6)]
    Probe,
    /// Tries again the write for which the host's disk had no room.
    #[n(7)]
    Retry,
    /// Writes the changes to a stream socket while the guest runs, if they are many. Otherwise the stream is empty.
    #[n(8)]
    CopyAhead,
    /// Has the next `Save` leave out what `CopyAhead` has just sent, unless that has changed again. With the layers.
    #[n(9)]
    Adopt(#[n(0)] Base),
    /// Pauses the guest to put these pages onto the adopted layers, if they are unchanged, and sends [`Event::Shared`].
    #[n(10)]
    Share(#[n(0)] Range<u64>),
}

#[derive(Debug, Encode, Decode)]
pub struct Launch {
    #[n(0)]
    pub shape: Shape,
    #[n(1)]
    pub origin: Origin,
    #[n(2)]
    pub jail: jail::Terms,
    /// Asks for [`Event::Measured`].
    #[n(3)]
    pub measure: bool,
    /// The level to hold a booting guest to, or that a restored one was held to.
    #[n(4)]
    pub cpu_baseline: Option<CpuBaseline>,
    /// How many of the slots for mounts have a disk.
    #[n(5)]
    pub mounts: u8,
    /// The scratch files outlive the monitor, and so have to [describe themselves](cinderbox_snapshot::scratch).
    #[n(6)]
    pub keeps_scratch: bool,
}

#[derive(Debug, Encode, Decode)]
pub enum Origin {
    /// With the layers of its disk, the kernel and the initramfs.
    #[n(0)]
    Boot {
        #[n(0)]
        command_line: String,
        /// Whether the host's own Linux takes the TSC for steady.
        #[n(1)]
        trusts_tsc: bool,
        /// How many slots for mounts the command line names. The guest can never have more.
        #[n(2)]
        mount_slots: u8,
        #[n(3)]
        disk: Base,
    },
    /// With the layers.
    #[n(1)]
    Restore {
        #[n(0)]
        base: Base,
        #[n(1)]
        machine: ByteVec,
        #[n(2)]
        paging: Paging,
        /// How many of the mounts the saved guest had. It may know the others' disks, but as empty ones.
        #[n(3)]
        saved_mounts: u8,
    },
}

/// How a restore maps memory.
#[derive(Debug, Default, Encode, Decode)]
pub enum Paging {
    /// These pages ahead, and the others as the guest touches them.
    #[n(0)]
    Ahead(#[n(0)] WorkingSet),
    /// The same, but page by page where the host can do that cheaply, for [`Command::Touched`].
    #[n(1)]
    Learning(#[n(0)] WorkingSet),
    /// Nothing ahead, and page by page on any host. That takes too long for a run that someone waits for.
    #[n(2)]
    #[default]
    Recording,
}

/// [`Contents`] without its files.
#[derive(Debug, Encode, Decode)]
pub struct Base {
    #[n(0)]
    layers: Vec<Layer>,
    /// The tables of memory and disk, as each extent's four numbers. As CBOR, they would cost a start 0.3 ms.
    #[n(1)]
    tables: [ByteVec; 2],
}

impl Base {
    pub fn of(contents: &Contents) -> Self {
        let tables = [Space::Memory, Space::Disk].map(|space| {
            let extents = contents.table(space).extents().iter();
            let numbers: Vec<_> =
                extents.map(|extent| [extent.start, extent.len, extent.layer.0, extent.offset]).collect();
            numbers.as_bytes().to_vec().into()
        });
        Self { layers: contents.layers(), tables }
    }

    pub(crate) fn with_files(
        self,
        shape: Shape,
        files: impl Iterator<Item = OwnedFd>,
    ) -> cinderbox_snapshot::Result<Contents> {
        let extent = |bytes: &[u8; 32]| {
            let [start, len, layer, offset]: [u64; 4] = zerocopy::transmute!(*bytes);
            Extent { start, len, layer: LayerId(layer), offset }
        };
        let [memory, disk] = self.tables.map(|bytes| bytes.as_chunks().0.iter().map(extent).collect());
        Contents::new(shape, self.layers.into_iter().zip(files.map(Into::into)).collect(), memory, disk)
    }
}

/// From the monitor, which a guest may have taken over.
#[derive(Debug, Encode, Decode)]
pub enum Event {
    /// The vCPUs are about to run.
    #[n(0)]
    Running(#[n(0)] jail::Layers),
    /// The guest's first attempt to connect to a port of the host, for the first few ports. All are refused.
    #[n(1)]
    Knocked {
        #[n(0)]
        port: u32,
    },
    #[n(2)]
    Console(#[n(0)] ByteVec),
    #[n(3)]
    Log(#[n(0)] String),
    /// The host failed a read or write of one of the guest's disks. A write that found no room waits for
    /// [`Command::Retry`].
    #[n(4)]
    DiskFailed {
        #[n(0)]
        errno: i32,
    },
    /// An encoded `Machine`.
    #[n(5)]
    Saved(#[n(0)] ByteVec),
    /// The pages that the guest has touched since the restore.
    #[n(6)]
    Touched(#[n(0)] WorkingSet),
    /// The guest reset the machine, as it does to reboot and after a panic. The monitor exits.
    #[n(7)]
    Reset,
    /// The monitor exits.
    #[n(8)]
    Failed(#[n(0)] Error),
    /// Just before `Running`, if the launch asked for it. With KVM's statistics for each vCPU.
    #[n(9)]
    Measured(#[n(0)] Vec<Step>),
    /// A [`Command::Connect`] failed. With no `errno`, the limit on connections was reached.
    #[n(10)]
    ConnectFailed {
        #[n(0)]
        errno: Option<i32>,
    },
    #[n(11)]
    Shared,
    /// One of the watched connections.
    #[n(12)]
    Closed,
}

/// A part of the monitor's start, which began where the one before it ended.
#[derive(Debug, Encode, Decode)]
pub struct Step {
    #[n(0)]
    pub name: String,
    /// In [`ticks`](crate::ticks).
    #[n(1)]
    pub ended: u64,
}

const MAX_FILES: usize = Caps::FORMAT.layers + Mount::MAX as usize + 4;

/// Sends one message, with `files`. Callers that share a socket take turns.
pub fn send(socket: &UnixStream, message: &impl Encode<()>, files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut bytes = vec![0; 4];
    minicbor::encode(message, &mut bytes).expect("a Vec accepts every write");
    let len = u32::try_from(bytes.len() - 4).map_err(io::Error::other)?;
    bytes[..4].copy_from_slice(&len.to_le_bytes());
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(io::Error::other("too many files for one message"));
    }
    let mut sent = 0;
    while sent < bytes.len() {
        let rest = [IoSlice::new(&bytes[sent..])];
        sent += retry_on_intr(|| rustix::net::sendmsg(socket, &rest, &mut control, SendFlags::NOSIGNAL))?;
        control.clear();
    }
    Ok(())
}

/// Receives one message and its files, or nothing if the other side has closed the socket.
pub fn receive<T: for<'a> Decode<'a, ()>>(socket: &UnixStream) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    receive_with(socket, RecvAncillaryBuffer::new(&mut space))
}

/// Closes the files at once unless it `takes_files`. A monitor could send its own end of the socket, which would
/// then stay open after its death.
pub fn receive_event(socket: &UnixStream, takes_files: bool) -> io::Result<Option<(Event, Vec<OwnedFd>)>> {
    if takes_files { receive(socket) } else { receive_with(socket, RecvAncillaryBuffer::default()) }
}

fn receive_with<T: for<'a> Decode<'a, ()>>(
    socket: &UnixStream,
    mut control: RecvAncillaryBuffer<'_>,
) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
    let invalid = |reason: String| io::Error::new(io::ErrorKind::InvalidData, reason);
    let mut len = [0; 4];
    if !fill(socket, &mut len, &mut control)? {
        return Ok(None);
    }
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            files.extend(rights);
        }
    }
    let len = u32::from_le_bytes(len) as usize;
    if len > Manifest::MAX_LEN {
        return Err(invalid(format!("a message of {len} bytes is over the limit")));
    }
    let mut bytes = vec![0; len];
    if !fill(socket, &mut bytes, &mut RecvAncillaryBuffer::default())? {
        return Ok(None);
    }
    Ok(Some((minicbor::decode(&bytes).map_err(|error| invalid(error.to_string()))?, files)))
}

/// Reads no further than `bytes`, since the socket may go on as a stream. False if it closed first.
fn fill(socket: &UnixStream, bytes: &mut [u8], control: &mut RecvAncillaryBuffer<'_>) -> io::Result<bool> {
    let mut filled = 0;
    while filled < bytes.len() {
        let rest = &mut [IoSliceMut::new(&mut bytes[filled..])];
        match retry_on_intr(|| rustix::net::recvmsg(socket, rest, control, RecvFlags::CMSG_CLOEXEC))?.bytes {
            0 => return Ok(false),
            len => filled += len,
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_monitor_that_sent_its_own_socket_is_still_seen_to_end() {
        let (supervisor, monitor) = UnixStream::pair().unwrap();
        let (mut space, own) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [monitor.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&own)));
        rustix::net::sendmsg(&monitor, &[IoSlice::new(&[9, 0, 0, 0])], &mut control, SendFlags::empty()).unwrap();
        drop(monitor);
        supervisor.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        assert!(receive_event(&supervisor, false).unwrap().is_none());
    }
}
