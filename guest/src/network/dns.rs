//! As much of DNS (RFC 1035) as a stub resolver needs.

use cinderbox_protocol::{Bytes, RecordType};

/// A longer answer is truncated, and its client asks again over TCP.
pub const MAX_DATAGRAM: usize = 512;
const HEADER_LEN: usize = 12;
const MAX_NAME: usize = 253;
const TTL_SECONDS: u32 = 60;

pub struct Query {
    /// The header and the question, which an answer repeats.
    start: Vec<u8>,
    /// In lower case, without a final dot. `None` if no host could be called so.
    pub name: Option<String>,
    pub wanted: Wanted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    Ipv4,
    Records(RecordType),
    Other,
}

#[derive(Clone, Copy)]
pub enum Answer<'a> {
    /// The data of each record of the type that was wanted.
    Records(&'a [Bytes]),
    NoSuchName,
    ServerFailure,
}

impl Query {
    /// Takes a standard query with one question, and ignores what follows that.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let (header, mut rest) = packet.split_first_chunk::<HEADER_LEN>()?;
        if header[2] & 0xf8 != 0 || header[4..6] != [0, 1] {
            return None;
        }
        let (mut name, mut is_host) = (String::new(), true);
        loop {
            let (&len, tail) = rest.split_first()?;
            let label;
            (label, rest) = tail.split_at_checked(len.into())?;
            if len == 0 {
                break;
            }
            // A longer label is a pointer, and nothing comes before the question to point to.
            if len > 63 || name.len() + label.len() > MAX_NAME {
                return None;
            }
            is_host &= label.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte));
            name.extend(label.iter().map(|byte| char::from(byte.to_ascii_lowercase() & 0x7f)).chain(['.']));
        }
        let wanted = match *rest.first_chunk()? {
            [0, 1, 0, 1] => Wanted::Ipv4,
            [0, code, 0, 1] => RecordType::from_code(code.into()).map_or(Wanted::Other, Wanted::Records),
            _ => Wanted::Other,
        };
        let start = packet[..packet.len() - rest.len() + 4].to_vec();
        Some(Self { start, name: (name.pop().is_some() && is_host).then_some(name), wanted })
    }

    pub fn answer(&self, answer: Answer, max_len: usize) -> Vec<u8> {
        const AUTHORITATIVE_RESPONSE: u8 = 0x84;
        const TRUNCATED: u8 = 0x02;
        const RECURSION_AVAILABLE: u8 = 0x80;
        const THE_QUESTIONS_NAME: [u8; 2] = [0xc0, 12];
        let (code, records) = match answer {
            Answer::Records(records) => (0, records),
            Answer::ServerFailure => (2, &[][..]),
            Answer::NoSuchName => (3, &[][..]),
        };
        let mut packet = self.start.clone();
        packet[2] = AUTHORITATIVE_RESPONSE | packet[2] & 1;
        packet[3] = RECURSION_AVAILABLE | code;
        packet[6..HEADER_LEN].fill(0);
        let type_and_class = &self.start[self.start.len() - 4..];
        for (count, data) in (1..=u16::MAX).zip(records) {
            let len = u16::try_from(data.len()).unwrap_or(u16::MAX).to_be_bytes();
            let record = [&THE_QUESTIONS_NAME, type_and_class, &TTL_SECONDS.to_be_bytes(), &len, data].concat();
            if packet.len() + record.len() > max_len {
                packet[2] |= TRUNCATED;
                break;
            }
            packet.extend(record);
            packet[6..8].copy_from_slice(&count.to_be_bytes());
        }
        packet
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn query(labels: &[&[u8]], record_type: u8) -> Vec<u8> {
        let name = labels.iter().flat_map(|label| [&[label.len().try_into().unwrap()], *label].concat()).collect();
        [b"\x12\x34\x01\x20\0\x01\0\0\0\0\0\0".to_vec(), name, vec![0, 0, record_type, 0, 1]].concat()
    }

    #[test]
    fn an_answer_repeats_the_question_as_it_was_spelt_and_drops_edns() {
        let mut packet = query(&[b"WWW", b"a-b"], 1);
        packet[11] = 1;
        packet.extend(b"\0\0\x29\x04\xd0\0\0\0\0\0\0");
        let query = Query::parse(&packet).unwrap();
        assert_eq!((query.name.as_deref(), query.wanted), (Some("www.a-b"), Wanted::Ipv4));
        let question = b"\x03WWW\x03a-b\0\0\x01\0\x01";
        let record = b"\xc0\x0c\0\x01\0\x01\0\0\0\x3c\0\x04\xc6\x12\0\x01";
        let found = [&b"\x12\x34\x85\x80\0\x01\0\x01\0\0\0\0"[..], question, record].concat();
        assert_eq!(query.answer(Answer::Records(&[vec![198, 18, 0, 1].into()]), 512), found);
        assert_eq!(
            query.answer(Answer::NoSuchName, 512),
            [&b"\x12\x34\x85\x83\0\x01\0\0\0\0\0\0"[..], question].concat()
        );
    }

    #[test]
    fn a_label_cannot_pose_as_two_or_carry_other_bytes() {
        for labels in [&[&b"a.b"[..], b"org"][..], &[b"a\x1b"], &[b"\xe1"], &[]] {
            assert_eq!(Query::parse(&query(labels, 1)).unwrap().name, None);
        }
        assert_eq!(Query::parse(&query(&[b"a"], 28)).unwrap().wanted, Wanted::Other);
    }

    #[test]
    fn the_longest_name_is_answered_within_512_bytes_and_a_longer_one_is_not_taken() {
        let of_len = |last| Query::parse(&query(&[&[b'a'; 63], &[b'a'; 63], &[b'a'; 63], &vec![b'a'; last]], 1));
        assert_eq!(of_len(61).unwrap().name.unwrap().len(), MAX_NAME);
        assert_eq!(
            of_len(61).unwrap().answer(Answer::Records(&[vec![1; 4].into()]), 512)[2..8],
            [0x85, 0x80, 0, 1, 0, 1]
        );
        assert!(of_len(62).is_none() && Query::parse(&query(&[&[b'a'; 64]], 1)).is_none());
    }

    #[test]
    fn no_cut_or_changed_packet_panics_and_no_answer_is_answered() {
        let packet = query(&[b"example", b"org"], 1);
        for at in 0..packet.len() {
            assert!(Query::parse(&packet[..at]).is_none());
            for byte in 0..=u8::MAX {
                let mut changed = packet.clone();
                changed[at] = byte;
                assert!(
                    Query::parse(&changed).and_then(|it| Query::parse(&it.answer(Answer::NoSuchName, 512))).is_none()
                );
            }
        }
    }
}
