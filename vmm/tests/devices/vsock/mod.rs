//! The vsock device. Host sockets never block and everything runs on one thread, so a stall fails a test at once.

mod closing;
mod guest;
mod opening;
mod restoring;
mod streaming;

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use self::guest::Guest;
use crate::pattern;

/// Writes as much as the socket takes.
fn put(mut host: &UnixStream, bytes: &[u8]) -> usize {
    match host.write(bytes) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
        result => result.unwrap(),
    }
}

/// Reads until the device has no more to give, and tells whether the stream has ended.
fn drain(guest: &mut Guest, mut host: &UnixStream) -> (Vec<u8>, bool) {
    let mut bytes = Vec::new();
    loop {
        guest.run();
        let before = bytes.len();
        match host.read_to_end(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && bytes.len() == before => return (bytes, false),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) if error.kind() != ErrorKind::ConnectionReset => panic!("{error}"),
            _ => return (bytes, true),
        }
    }
}

/// Reads in the guest until the device has no more to give.
fn drain_guest(guest: &mut Guest, port: u32) -> Vec<u8> {
    std::iter::repeat_with(|| guest.read(port)).take_while(|bytes| !bytes.is_empty()).collect::<Vec<_>>().concat()
}

/// Writes in the guest until it has no credit, and returns what it wrote.
fn fill_from_guest(guest: &mut Guest, port: u32) -> Vec<u8> {
    let (bytes, mut sent) = (pattern(7, 4 << 20), 0);
    while guest.credit(port) > 0 {
        sent += guest.write(port, &bytes[sent..][..50_000]);
    }
    bytes[..sent].into()
}

/// Writes on the host until its socket is full, and returns what it wrote.
fn fill_from_host(guest: &mut Guest, host: &UnixStream) -> Vec<u8> {
    let (bytes, mut sent) = (pattern(8, 4 << 20), 0);
    while let len @ 1.. = put(host, &bytes[sent..][..50_000]) {
        sent += len;
        guest.run();
    }
    bytes[..sent].into()
}
