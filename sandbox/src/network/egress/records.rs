//! Looks up SRV, TXT and MX records. The guest gets those alone, and nothing else that the name server said.

use std::ffi::{CString, c_char, c_int};
use std::io;

use cinderbox_protocol::{Bytes, RecordType};

use super::open::{LOOKUP_TIMEOUT, LOOKUP_TIMEOUT_BEHIND_PROXY};
use super::{Egress, Name, Target, proxy};

const MAX_REPLY: usize = 32 << 10;
/// With their names written out.
const MAX_RECORDS_LEN: usize = 16 << 10;
const CLASS_IN: u8 = 1;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Records {
    /// The data of each.
    Found(Vec<Bytes>),
    NoSuchName,
    Denied,
    Failed,
}

unsafe extern "C" {
    fn res_query(name: *const c_char, class: c_int, kind: c_int, reply: *mut u8, len: c_int) -> c_int;
}

impl Egress {
    /// The answer for a name that may not be looked up. That takes a rule which names a domain: under `*`, lookups
    /// would be a channel to any name server at all.
    pub fn without_lookup(&self, name: &Name) -> Option<Records> {
        if !name.is_loopback() && self.rules.borrow().name_domain_of(name) {
            return None;
        }
        // apt and others ask for `_service._tcp.` before every host that they connect to, which is worth no notice.
        let host = name.as_str().splitn(3, '.').nth(2).filter(|_| name.as_str().starts_with('_'));
        let is_allowed =
            self.allows_name(name) || host.and_then(|it| Name::new(it).ok()).is_some_and(|it| self.allows_name(&it));
        Some(if is_allowed { Records::Found(Vec::new()) } else { Records::Denied })
    }

    pub async fn look_up(&self, name: Name, record_type: RecordType) -> Records {
        let has_proxy = matches!(proxy::choose(&self.proxy_settings, &Target::Name(name.clone()), 443), Ok(Some(_)));
        let timeout = if has_proxy { LOOKUP_TIMEOUT_BEHIND_PROXY } else { LOOKUP_TIMEOUT };
        match self.resolver.run(move || ask(&name, record_type), timeout).await {
            // A client would ask again and again.
            Err(_) | Ok(Records::Failed) if has_proxy => Records::Found(Vec::new()),
            outcome => outcome.unwrap_or(Records::Failed),
        }
    }
}

fn ask(name: &Name, record_type: RecordType) -> io::Result<Records> {
    const RESPONSE: u8 = 0x80;
    let (name, mut reply) = (CString::new(format!("{name}."))?, vec![0; MAX_REPLY]);
    let room = c_int::try_from(reply.len()).map_err(io::Error::other)?;
    // SAFETY: `name` is a C string, and `reply` has `room` bytes. The resolver's state belongs to this thread.
    let len = unsafe { res_query(name.as_ptr(), CLASS_IN.into(), record_type as c_int, reply.as_mut_ptr(), room) };
    // A reply without records counts as a failure, but is left in the buffer.
    Ok(match (usize::try_from(len), reply[2] & RESPONSE, reply[3] & 0xf) {
        (Ok(len), ..) => {
            reply.get(..len).and_then(|it| read_reply(it, record_type)).map_or(Records::Failed, Records::Found)
        }
        (_, RESPONSE, 0) => Records::Found(Vec::new()),
        (_, RESPONSE, 3) => Records::NoSuchName,
        _ => Records::Failed,
    })
}

/// The answer's records of `record_type`, which may belong to an alias of the name (RFC 1035, section 4.1).
pub(crate) fn read_reply(reply: &[u8], record_type: RecordType) -> Option<Vec<Bytes>> {
    let number = |at: usize| Some(usize::from(u16::from_be_bytes(*reply.get(at..)?.first_chunk()?)));
    let (mut at, mut records, mut total) = (12, Vec::new(), 0);
    for _ in 0..number(4)? {
        at = read_name(reply, at)?.1 + 4;
    }
    for _ in 0..number(6)? {
        let head = read_name(reply, at)?.1;
        let start = head + 10;
        at = start + number(head + 8)?;
        let data = reply.get(start..at)?;
        if (number(head)?, number(head + 2)?) != (record_type as usize, CLASS_IN.into()) {
            continue;
        }
        let with_name_after = |len| Some([data.get(..len)?, &read_name(reply, start + len)?.0].concat());
        let data = match record_type {
            RecordType::Txt => data.to_vec(),
            RecordType::Mx => with_name_after(2)?,
            RecordType::Srv => with_name_after(6)?,
        };
        total = Some(total + data.len() + 12).filter(|total| *total <= MAX_RECORDS_LEN)?;
        records.push(data.into());
    }
    Some(records)
}

/// The name at `at` without compression, and where what follows it begins.
fn read_name(reply: &[u8], mut at: usize) -> Option<(Vec<u8>, usize)> {
    let (mut name, mut end) = (Vec::new(), None);
    // No name has more labels and pointers, so this ends a loop of pointers.
    for _ in 0..255 {
        match *reply.get(at..)? {
            [0, ..] => return (name.len() < 255).then(|| ([name, vec![0]].concat(), end.unwrap_or(at + 1))),
            [len @ ..64, ..] => {
                name.extend(reply.get(at..=at + usize::from(len))?);
                at += 1 + usize::from(len);
            }
            [high @ 0xc0..=0xff, low, ..] => {
                end.get_or_insert(at + 2);
                at = u16::from_be_bytes([high & 0x3f, low]).into();
            }
            _ => return None,
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_wanted_records_are_taken_and_their_names_are_written_out() {
        let head = b"id\x85\x80\0\x01\0\x02\0\0\0\x01\x01a\x04test\0\0\x0f\0\x01";
        let alias = b"\xc0\x0c\0\x05\0\x01\0\0\0\0\0\x04\x01b\xc0\x0e";
        let mx = b"\xc0\x24\0\x0f\0\x01\0\0\0\0\0\x07\0\x0a\x02mx\xc0\x24";
        let mut reply = [&head[..], alias, mx, mx].concat();
        assert_eq!(read_reply(&reply, RecordType::Mx).unwrap(), [b"\0\x0a\x02mx\x01b\x04test\0".to_vec().into()]);
        assert_eq!(read_reply(&reply, RecordType::Txt).unwrap(), []);
        // The alias now points to itself.
        reply[39] = 0x24;
        assert_eq!(read_reply(&reply, RecordType::Mx), None);
    }
}
