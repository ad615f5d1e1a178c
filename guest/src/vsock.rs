//! The agent's vsock addresses.

use std::os::fd::{AsRawFd, OwnedFd};

use cinderbox_protocol::AGENT_PORT;
use rustix::io;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::error::{Context, Result, check};

const SO_VM_SOCKETS_BUFFER_SIZE: i32 = 0;
const SO_VM_SOCKETS_BUFFER_MAX_SIZE: i32 = 2;
const ADDRESS_LEN: libc::socklen_t = 16;
const BACKLOG: i32 = 4096;

/// Listens for the host. Connections inherit a buffer of `buffer_size` bytes.
pub fn listen(buffer_size: usize) -> Result<OwnedFd> {
    let socket = socket().or_cannot("open a vsock socket")?;
    set_buffer_size(&socket, buffer_size).or_cannot("size the vsock buffer")?;
    let address = address(libc::VMADDR_CID_ANY, AGENT_PORT);
    // SAFETY: the pointer is to an address of that length.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), ADDRESS_LEN) })
        .and_then(|_| rustix::net::listen(&socket, BACKLOG))
        .or_cannot(format_args!("listen on vsock port {AGENT_PORT}"))?;
    Ok(socket)
}

pub fn set_buffer_size(socket: &OwnedFd, size: usize) -> io::Result<()> {
    for option in [SO_VM_SOCKETS_BUFFER_MAX_SIZE, SO_VM_SOCKETS_BUFFER_SIZE] {
        let value = size as u64;
        // SAFETY: the pointer is to the eight bytes that these options take.
        check(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::AF_VSOCK, option, (&raw const value).cast(), 8) })?;
    }
    Ok(())
}

/// Tells the host what its `port` stands for. The attempt to connect is the whole message.
pub fn knock(port: u32) {
    let Ok(socket) = socket() else { return };
    let address = address(libc::VMADDR_CID_HOST, port);
    // SAFETY: the pointer is to an address of that length.
    unsafe { libc::connect(socket.as_raw_fd(), (&raw const address).cast(), ADDRESS_LEN) };
}

fn socket() -> io::Result<OwnedFd> {
    rustix::net::socket_with(
        AddressFamily::VSOCK,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )
}

fn address(cid: u32, port: u32) -> libc::sockaddr_vm {
    const { assert!(size_of::<libc::sockaddr_vm>() == ADDRESS_LEN as usize) };
    let svm_family = AddressFamily::VSOCK.as_raw();
    libc::sockaddr_vm { svm_family, svm_reserved1: 0, svm_port: port, svm_cid: cid, svm_zero: [0; 4] }
}
