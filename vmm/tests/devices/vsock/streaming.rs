//! Data and credit.

use std::io::Read;

use zerocopy::IntoBytes;

use super::guest::*;
use super::{drain, drain_guest, fill_from_guest, fill_from_host, put};
use crate::driver::Part::Readable;
use crate::pattern;

const AWKWARD_LENGTHS: [usize; 8] = [1, 32_767, 32_768, 32_769, 65_535, 65_536, 65_537, 98_305];
const PAST_THE_WRAP: usize = (4 << 30) + (2 << 20);

#[test]
fn a_packet_over_several_descriptors_reaches_the_host_whole() {
    let mut guest = Guest::new();
    let (host, port) = guest.connect();
    for bytes in AWKWARD_LENGTHS.map(|len| pattern(len as u64, len)) {
        assert_eq!(guest.write(port, &bytes), bytes.len());
        assert!(drain(&mut guest, &host).0 == bytes, "{} bytes", bytes.len());
    }
}

#[test]
fn a_header_may_be_split_and_its_length_ends_the_payload() {
    let mut guest = Guest::new();
    let (host, port) = guest.connect();
    let packet = [Header { len: 5, ..guest.header(port, DATA) }.as_bytes(), b"hello, padding"].concat();
    guest.driver.add(TRANSMIT, &[Readable(&packet[..9]), Readable(&packet[9..])]);
    assert_eq!(drain(&mut guest, &host).0, b"hello");
}

#[test]
fn data_reaches_the_guest_whole_in_buffers_of_any_layout() {
    let layouts: [(usize, &[usize]); 5] =
        [(1, &[4096]), (64, &[HEADER_LEN, 4096]), (8, &[10, 50, 0, 3000]), (4, &[200_000]), (64, &[16; 200])];
    for (count, layout) in layouts {
        let mut guest = Guest::with_buffers(count, layout);
        let (host, port) = guest.connect();
        for bytes in AWKWARD_LENGTHS.map(|len| pattern(len as u64, len)) {
            assert_eq!(put(&host, &bytes), bytes.len());
            assert!(drain_guest(&mut guest, port) == bytes, "{} bytes into {layout:?}", bytes.len());
        }
    }
}

#[test]
fn connections_keep_their_data_apart() {
    let mut guest = Guest::with_buffers(4, &[1000]);
    let connections: Vec<_> = (0..50).map(|_| guest.connect()).collect();
    for (host, port) in &connections {
        put(host, &pattern((*port).into(), 5000));
    }
    for (_, port) in &connections {
        assert!(guest.read(*port) == pattern((*port).into(), 5000));
    }
}

#[test]
fn a_host_reader_that_stalls_loses_nothing() {
    let mut guest = Guest::new();
    let (host, port) = guest.connect();
    for _ in 0..5 {
        let sent = fill_from_guest(&mut guest, port);
        assert!(sent.len() >= 256 << 10, "the credit did not come back");
        assert!(drain(&mut guest, &host) == (sent, false));
    }
}

#[test]
fn a_guest_reader_that_stalls_loses_nothing() {
    let mut guest = Guest::new();
    let (host, port) = guest.connect();
    for _ in 0..5 {
        let sent = fill_from_host(&mut guest, &host);
        assert!(sent.len() >= 256 << 10);
        assert!(drain_guest(&mut guest, port) == sent);
    }
}

#[test]
fn a_stalled_connection_does_not_hold_up_another() {
    let mut guest = Guest::new();
    let [(host, port), (stalled_host, stalled_port)] = [(); 2].map(|()| guest.connect());
    fill_from_host(&mut guest, &stalled_host);
    fill_from_guest(&mut guest, stalled_port);
    put(&host, b"ping");
    assert_eq!(guest.read(port), b"ping");
    guest.write(port, b"pong");
    assert_eq!(drain(&mut guest, &host).0, b"pong");
}

#[test]
fn megabytes_in_small_writes_reach_a_slow_guest_whole() {
    let mut guest = Guest::new();
    let (host, port) = guest.connect();
    let (bytes, mut received) = (pattern(1, 2 << 20), Vec::new());
    for piece in bytes.chunks(100) {
        // The guest reads only when the host can write no more.
        if put(&host, piece) == 0 {
            received.append(&mut drain_guest(&mut guest, port));
            assert_eq!(put(&host, piece), piece.len());
        }
        guest.run();
    }
    received.append(&mut drain_guest(&mut guest, port));
    assert!(received == bytes);
}

#[test]
fn megabytes_in_small_packets_reach_a_slow_host_whole() {
    let mut guest = Guest::new();
    let (host, port) = guest.connect();
    let (bytes, mut received) = (pattern(2, 2 << 20), Vec::new());
    for piece in bytes.chunks(100) {
        if guest.credit(port) < piece.len() {
            received.append(&mut drain(&mut guest, &host).0);
        }
        assert_eq!(guest.write(port, piece), piece.len());
    }
    received.append(&mut drain(&mut guest, &host).0);
    assert!(received == bytes);
}

#[test]
fn a_credit_request_is_answered() {
    let mut guest = Guest::new();
    let (_host, port) = guest.connect();
    let full = guest.credit(port);
    guest.write(port, b"four");
    assert_eq!(guest.credit(port), full - 4);
    guest.send(port, CREDIT_REQUEST, 0);
    assert_eq!(guest.credit(port), full);
}

#[test]
fn a_guest_that_ignores_its_credit_is_reset() {
    let mut guest = Guest::new();
    let (_host, port) = guest.connect();
    for _ in 0..64 {
        let header = guest.header(port, DATA);
        guest.queue(header, &[0; 64 << 10]);
        guest.run();
    }
    assert!(guest.was_reset(port));
}

#[test]
fn the_counters_towards_the_host_wrap() {
    let mut guest = Guest::new();
    let (mut host, port) = guest.connect();
    let (bytes, mut received) = (pattern(3, 100_000), vec![0; 100_000]);
    for _ in 0..PAST_THE_WRAP.div_ceil(bytes.len()) {
        assert_eq!(guest.write(port, &bytes), bytes.len());
        host.read_exact(&mut received).unwrap();
        assert!(received == bytes);
    }
}

#[test]
fn the_counters_towards_the_guest_wrap() {
    let mut guest = Guest::with_buffers(4, &[HEADER_LEN + 50_000]);
    let (host, port) = guest.connect();
    let bytes = pattern(4, 100_000);
    for _ in 0..PAST_THE_WRAP.div_ceil(bytes.len()) {
        assert_eq!(put(&host, &bytes), bytes.len());
        assert!(guest.read(port) == bytes);
    }
}
