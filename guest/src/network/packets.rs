//! The few IPv4 packets that the agent reads and writes itself (RFC 791, 792 and 9293).

use std::net::{Ipv4Addr, SocketAddrV4};

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMP: u8 = 1;
/// The longest IP header and the longest TCP header.
pub const MAX_HEADERS: usize = 120;

/// The start of a packet.
pub struct Packet<'a> {
    pub from: Ipv4Addr,
    pub to: Ipv4Addr,
    header: &'a [u8],
    payload: &'a [u8],
}

/// The first packet of a TCP connection, without any data that it had. Its sender repeats that data later.
#[derive(Clone)]
pub struct Syn {
    pub id: SynId,
    header: Vec<u8>,
}

/// A retransmission has the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SynId {
    pub client: SocketAddrV4,
    pub server: SocketAddrV4,
    sequence: u32,
}

impl<'a> Packet<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, payload) = bytes.split_at_checked(usize::from(bytes.first()? & 0xf) * 4)?;
        let address = |at: usize| Some(Ipv4Addr::from(*header.get(at..)?.first_chunk::<4>()?));
        Some(Self { from: address(12)?, to: address(16)?, header, payload })
    }

    pub fn syn(&self) -> Option<Syn> {
        let header = self.payload.get(..usize::from(self.payload.get(12)? >> 4) * 4)?;
        let [a, b, c, d, e, f, g, h, ..] = *header.first_chunk::<20>()?;
        let client = SocketAddrV4::new(self.from, u16::from_be_bytes([a, b]));
        let server = SocketAddrV4::new(self.to, u16::from_be_bytes([c, d]));
        Some(Syn { id: SynId { client, server, sequence: u32::from_be_bytes([e, f, g, h]) }, header: header.to_vec() })
    }

    /// ICMP's "destination unreachable" for this packet.
    pub fn unreachable(&self, code: u8, sender: Ipv4Addr) -> Vec<u8> {
        let quoted = &self.payload[..self.payload.len().min(8)];
        let mut message = [&[3, code, 0, 0, 0, 0, 0, 0], self.header, quoted].concat();
        let sum = checksum(&message);
        message[2..4].copy_from_slice(&sum);
        ipv4(ICMP, sender, self.from, &message)
    }
}

impl Syn {
    pub fn packet(&self) -> Vec<u8> {
        tcp(*self.id.client.ip(), *self.id.server.ip(), self.header.clone())
    }

    /// What a closed port would answer.
    pub fn reset(&self) -> Vec<u8> {
        const FIVE_WORDS_RST_ACK: [u8; 2] = [0x50, 0x14];
        let SynId { client, server, sequence } = self.id;
        let ports = [server.port(), client.port()].map(u16::to_be_bytes);
        let numbers = [0, sequence.wrapping_add(1)].map(u32::to_be_bytes);
        tcp(
            *server.ip(),
            *client.ip(),
            [ports.as_flattened(), numbers.as_flattened(), &FIVE_WORDS_RST_ACK, &[0; 6]].concat(),
        )
    }
}

/// Over loopback and veth, a sender leaves the checksum unfinished.
fn tcp(from: Ipv4Addr, to: Ipv4Addr, mut header: Vec<u8>) -> Vec<u8> {
    header[16..18].fill(0);
    let protocol_and_len = [0, TCP, 0, header.len().to_le_bytes()[0]];
    let sum = checksum(&[&from.octets()[..], &to.octets(), &protocol_and_len, &header].concat());
    header[16..18].copy_from_slice(&sum);
    ipv4(TCP, from, to, &header)
}

/// The kernel fills in the length, the id and the checksum.
fn ipv4(protocol: u8, from: Ipv4Addr, to: Ipv4Addr, payload: &[u8]) -> Vec<u8> {
    let (version_and_len, time_to_live) = (0x45, 64);
    [&[version_and_len, 0, 0, 0, 0, 0, 0, 0, time_to_live, protocol, 0, 0][..], &from.octets(), &to.octets(), payload]
        .concat()
}

/// RFC 1071.
fn checksum(bytes: &[u8]) -> [u8; 2] {
    let words = bytes.chunks(2).map(|pair| u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
    let sum = words.fold(0u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    });
    (!sum).to_be_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_is_that_of_the_rfcs_example() {
        assert_eq!(checksum(&[0, 1, 0xf2, 3, 0xf4, 0xf5, 0xf6, 0xf7]), (!0xddf2_u16).to_be_bytes());
    }

    #[test]
    fn a_reset_answers_its_syn_and_no_cut_or_changed_packet_panics() {
        let header = b"\x12\x34\0\x50\xff\xff\xff\xff\0\0\0\0\x60\x02\xff\xff\0\0\0\0\x02\x04\x05\xb4";
        let bytes = ipv4(TCP, [10, 0, 0, 1].into(), [192, 0, 2, 1].into(), &[&header[..], b"data"].concat());
        let syn = Packet::parse(&bytes).unwrap().syn().unwrap();
        assert_eq!(syn.packet().len(), bytes.len() - 4);
        assert_eq!(syn.reset()[12..34], *b"\xc0\0\x02\x01\x0a\0\0\x01\0\x50\x12\x34\0\0\0\0\0\0\0\0\x50\x14");
        for (at, byte) in (0..bytes.len()).flat_map(|at| (0..=u8::MAX).map(move |byte| (at, byte))) {
            let mut changed = bytes.clone();
            changed[at] = byte;
            for packet in [&changed[..], &changed[..=at]].into_iter().filter_map(Packet::parse) {
                packet.unreachable(3, Ipv4Addr::LOCALHOST);
                packet.syn().map(|syn| (syn.packet(), syn.reset()));
            }
        }
    }
}
