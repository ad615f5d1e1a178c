//! What a save and a restore do to connections.

use cinderbox_snapshot::machine as saved;
use cinderbox_vmm::virtio::Vsock;

use super::guest::*;
use super::{drain, put};

#[test]
fn a_save_leaves_connections_alone() {
    let mut guest = Guest::new();
    let (host, port) = guest.connect();
    assert_eq!(guest.driver.device.save().connections, [(port, PORT)]);
    put(&host, b"alive");
    assert_eq!(guest.read(port), b"alive");
}

#[test]
fn old_connections_are_reset_before_a_new_one_opens() {
    let mut guest = Guest::new();
    let old = [(); 2].map(|()| guest.connect());
    let mut guest = guest.restored();
    let (_host, port) = guest.connect();
    assert_eq!(guest.history, [(RESET, old[0].1), (RESET, old[1].1), (REQUEST, port)]);
}

#[test]
fn a_new_connection_never_takes_the_port_of_a_closed_one() {
    let mut guest = Guest::new();
    let (_host, old_port) = guest.connect();
    guest.send(old_port, RESET, 0);
    assert_ne!(guest.restored().connect().1, old_port);
}

#[test]
fn resets_that_were_not_delivered_survive_another_save() {
    let mut guest = Guest::new();
    let (_host, port) = guest.connect();
    let mut guest = guest.restored().restored();
    guest.run();
    assert_eq!(guest.history, [(RESET, port)]);
}

#[test]
fn a_packet_queued_at_the_save_does_not_silence_the_device() {
    let mut guest = Guest::new();
    let (_old_host, old_port) = guest.connect();
    let header = guest.header(old_port, DATA);
    guest.queue(header, b"stale");
    let mut guest = guest.restored();
    guest.driver.run().unwrap();
    assert!(guest.driver.take(TRANSMIT).is_some());
    let (host, port) = guest.connect();
    guest.write(port, b"fresh");
    assert_eq!(drain(&mut guest, &host).0, b"fresh");
}

#[test]
fn data_whose_interrupt_was_on_its_way_at_the_save_arrives() {
    let mut guest = Guest::new();
    let (host, port) = guest.connect();
    put(&host, b"in flight");
    guest.driver.run().unwrap();
    assert_eq!(guest.restored().read(port), b"in flight");
}

#[test]
fn ports_stay_distinct_when_their_counter_wraps() {
    let mut guest = Guest::new();
    guest.driver.device = Vsock::new(&saved::Vsock { next_port: u32::MAX - 1, connections: Vec::new() }).unwrap();
    let connections = [(); 3].map(|()| guest.connect());
    assert_eq!(connections.map(|(_, port)| port), [0x7fff_fffe, 0x7fff_ffff, 0x4000_0000]);
}

#[test]
fn a_forged_list_of_connections_is_cut_to_what_a_save_can_hold() {
    let forged = saved::Vsock { next_port: 0, connections: (0..100_000).map(|port| (port, PORT)).collect() };
    assert_eq!(Vsock::new(&forged).unwrap().save().connections.len(), 3 * 2304);
}
