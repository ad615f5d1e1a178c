//! Opening connections, and packets that belong to none or break the rules.

use std::os::unix::net::UnixStream;

use cinderbox_vmm::virtio::Violation;
use proptest::prelude::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_CONFIG;
use zerocopy::IntoBytes;

use super::guest::*;
use super::{drain, put};
use crate::driver::Part::{Readable, Writable};
use crate::seeded;

#[test]
fn the_configuration_gives_the_guest_its_address() {
    assert_eq!(u64::from_le_bytes(Guest::new().driver.get_bytes(VIRTIO_MMIO_CONFIG)), 3);
}

#[test]
fn early_data_waits_until_the_guest_accepts() {
    let mut guest = Guest::new();
    let host = guest.dial();
    put(&host, b"early");
    let port = guest.requested();
    assert_eq!(guest.read(port), b"");
    guest.send(port, RESPONSE, 0);
    assert_eq!(guest.read(port), b"early");
}

#[test]
fn a_request_waits_for_a_receive_buffer() {
    let mut guest = Guest::with_buffers(0, &[100]);
    let _host = guest.dial();
    guest.run();
    guest.add_buffer();
    let port = guest.requested();
    assert_eq!(guest.history, [(REQUEST, port)]);
}

#[test]
fn a_refusal_closes_the_host_socket() {
    let mut guest = Guest::new();
    let host = guest.dial();
    let port = guest.requested();
    guest.send(port, RESET, 0);
    assert_eq!(drain(&mut guest, &host), (Vec::new(), true));
}

#[test]
fn a_caller_that_gives_up_leaves_no_connection() {
    let mut guest = Guest::new();
    let host = guest.dial();
    let port = guest.requested();
    drop(host);
    guest.run();
    assert!(guest.was_reset(port));
    assert_eq!(guest.driver.device.save().connections, []);
}

#[test]
fn connections_past_the_limit_are_refused() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let mut guest = Guest::new();
    let _hosts: Vec<_> = (0..2304).map(|_| guest.dial()).collect();
    assert!(guest.driver.device.connect(PORT, UnixStream::pair().unwrap().0.into()).is_err());
}

#[test]
fn the_guest_cannot_open_a_connection() {
    let mut guest = Guest::new();
    guest.send(80, REQUEST, 0);
    assert_eq!(guest.history, [(RESET, 80)]);
}

#[test]
fn a_reset_is_not_answered() {
    let mut guest = Guest::new();
    guest.send(80, RESET, 0);
    assert_eq!(guest.history, []);
}

#[test]
fn resets_that_the_guest_never_takes_are_bounded() {
    let mut guest = Guest::with_buffers(0, &[100]);
    (0..5000).for_each(|port| guest.send(port, REQUEST, 0));
    assert_eq!(guest.driver.device.save().connections.len(), 2 * 2304);
}

#[test]
fn data_with_a_wrong_address_or_type_is_not_delivered() {
    let mut guest = Guest::new();
    let (host, port) = guest.connect();
    let good = guest.header(port, DATA);
    guest.queue(Header { source_cid: 4, ..good }, b"source");
    guest.queue(Header { destination_cid: 1, ..good }, b"destination");
    guest.queue(Header { source_port: PORT + 1, ..good }, b"port");
    guest.queue(Header { socket_type: 2, ..good }, b"type");
    assert_eq!(drain(&mut guest, &host).0, b"");
}

#[test]
fn an_operation_out_of_turn_ends_only_its_connection() {
    for operation in [0, REQUEST, RESPONSE, 99] {
        let mut guest = Guest::new();
        let [(host, port), (other_host, other_port)] = [(); 2].map(|()| guest.connect());
        guest.send(port, operation, 0);
        assert!(guest.was_reset(port) && drain(&mut guest, &host).1, "operation {operation}");
        guest.write(other_port, b"alive");
        assert_eq!(drain(&mut guest, &other_host), (b"alive".into(), false));
    }
}

#[test]
fn a_packet_shorter_than_its_header_says_is_a_violation() {
    let header = Header { len: 1, ..Header::default() };
    for len in [HEADER_LEN - 1, HEADER_LEN] {
        let mut guest = Guest::new();
        guest.driver.add(TRANSMIT, &[Readable(&header.as_bytes()[..len])]);
        assert_eq!(guest.driver.run(), Err(Violation::ShortRequest));
    }
}

#[test]
fn a_receive_buffer_too_short_for_a_header_is_a_violation() {
    let mut guest = Guest::with_buffers(0, &[]);
    let _host = guest.dial();
    guest.driver.add(RECEIVE, &[Writable(HEADER_LEN - 1)]);
    assert_eq!(guest.driver.run(), Err(Violation::ShortRequest));
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn no_packets_on_one_connection_disturb_another(
        packets in prop::collection::vec((3..8u16, 0..4u32, any::<[u32; 2]>(), 0..100_000usize), 1..20),
    ) {
        let mut guest = Guest::new();
        let [(host, port), (other_host, other_port)] = [(); 2].map(|()| guest.connect());
        put(&host, &[1; 10_000]);
        for (operation, flags, [buffer_size, forwarded], len) in packets {
            let header = Header { flags, buffer_size, forwarded, ..guest.header(port, operation) };
            guest.queue(header, &vec![2; len]);
            guest.run();
        }
        put(&other_host, b"ping");
        prop_assert_eq!(guest.read(other_port), b"ping");
        guest.write(other_port, b"pong");
        prop_assert_eq!(drain(&mut guest, &other_host), (b"pong".into(), false));
    }
}
