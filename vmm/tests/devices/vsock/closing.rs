//! Each direction ends on its own, after its data.

use std::io::{ErrorKind, Write};
use std::net::Shutdown;

use super::guest::*;
use super::{drain, drain_guest, fill_from_guest, fill_from_host, put};

#[test]
fn the_reply_arrives_after_the_host_has_shut_its_side() {
    let mut guest = Guest::new();
    let (host, port) = guest.connect();
    let question = fill_from_host(&mut guest, &host);
    host.shutdown(Shutdown::Write).unwrap();
    assert!(drain_guest(&mut guest, port) == question);
    assert_eq!(guest.sockets[&port].host_shutdown, NO_SEND);
    let reply = fill_from_guest(&mut guest, port);
    assert!(drain(&mut guest, &host) == (reply, false));
}

#[test]
fn the_reply_arrives_after_the_guest_has_shut_its_side() {
    let mut guest = Guest::new();
    let (host, port) = guest.connect();
    let question = fill_from_guest(&mut guest, port);
    guest.send(port, SHUTDOWN, NO_SEND);
    assert!(drain(&mut guest, &host) == (question, true));
    let reply = fill_from_host(&mut guest, &host);
    assert!(drain_guest(&mut guest, port) == reply);
    assert!(!guest.was_reset(port));
}

#[test]
fn a_connection_is_gone_once_both_sides_are_shut() {
    let mut guest = Guest::new();
    let (host, port) = guest.connect();
    guest.send(port, SHUTDOWN, NO_SEND);
    put(&host, b"last");
    host.shutdown(Shutdown::Write).unwrap();
    assert_eq!(guest.read(port), b"last");
    assert!(guest.was_reset(port));
    assert_eq!(guest.driver.device.save().connections, []);
}

#[test]
fn what_the_host_wrote_before_it_closed_arrives() {
    let mut guest = Guest::new();
    let (host, port) = guest.connect();
    let sent = fill_from_host(&mut guest, &host);
    drop(host);
    assert!(drain_guest(&mut guest, port) == sent);
    assert!(guest.was_reset(port));
}

#[test]
fn what_the_guest_wrote_before_it_closed_or_reset_arrives() {
    for (operation, flags) in [(SHUTDOWN, NO_SEND | NO_RECEIVE), (RESET, 0)] {
        let mut guest = Guest::new();
        let (host, port) = guest.connect();
        let sent = fill_from_guest(&mut guest, port);
        guest.send(port, operation, flags);
        assert!(drain(&mut guest, &host) == (sent, true));
        assert_eq!(guest.was_reset(port), operation == SHUTDOWN);
    }
}

#[test]
fn a_host_writer_fails_once_the_guest_will_not_read() {
    for (operation, flags) in [(SHUTDOWN, NO_RECEIVE), (RESET, 0)] {
        let mut guest = Guest::new();
        let (mut host, port) = guest.connect();
        // The unread data keeps the connection alive.
        fill_from_guest(&mut guest, port);
        guest.send(port, operation, flags);
        assert_eq!(host.write(b"x").map_err(|error| error.kind()), Err(ErrorKind::BrokenPipe), "{operation}");
    }
}

#[test]
fn a_guest_writer_is_told_once_the_host_will_not_read() {
    let mut guest = Guest::new();
    let (host, port) = guest.connect();
    host.shutdown(Shutdown::Read).unwrap();
    guest.write(port, b"unwanted");
    assert_eq!(guest.sockets[&port].host_shutdown, NO_RECEIVE);
    put(&host, b"still open");
    assert_eq!(guest.read(port), b"still open");
}

#[test]
fn a_guest_that_writes_and_never_reads_learns_that_the_host_closed() {
    let mut guest = Guest::new();
    let (host, port) = guest.connect();
    fill_from_host(&mut guest, &host);
    fill_from_guest(&mut guest, port);
    drop(host);
    guest.run();
    assert_eq!(guest.sockets[&port].host_shutdown, NO_RECEIVE);
}
