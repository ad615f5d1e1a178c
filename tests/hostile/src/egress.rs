//! What the host reads of a guest's connections: names, SNI and Host, and replies that repeat a secret.

use cinderbox_protocol::RecordType;
use cinderbox_sandbox::testing::mock::dns_records;
use cinderbox_sandbox::testing::mock::egress::{hosts_asked_for, mask, parse_target};

use crate::input::Input;

const HOST: &str = "asked.example";

/// Whatever is taken for a name is one that no resolver reads as a number, and no header or terminal as more than text.
pub fn names(bytes: &[u8]) {
    let mut input = Input(bytes);
    let parts = input.list(5, |input| input.pick(&["a", "Zz", "0x7f", "1", "017", "", "::1", "[::1]", "a-b", "0X"]));
    let mut text = parts.join(".").into_bytes();
    input.damage(&mut text);
    let Some(target) = parse_target(&text) else { return };
    assert_eq!(parse_target(target.as_bytes()).as_ref(), Some(&target));
    if target.parse::<std::net::IpAddr>().is_err() {
        assert!(
            target.len() <= 253
                && target.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'_'))
        );
        let is_number = |part: &str| {
            part.parse::<u32>().is_ok()
                || part.strip_prefix("0x").is_some_and(|hex| u32::from_str_radix(hex, 16).is_ok())
        };
        assert!(!target.split('.').all(is_number), "{target}");
    }
}

/// A whole ClientHello or request yields its host, and no verdict changes when more bytes come.
pub fn first_bytes(bytes: &[u8]) {
    let mut input = Input(bytes);
    let mut sent = if input.one_in(2) { client_hello(&mut input) } else { request(&mut input) };
    let damaged = input.damage(&mut sent);
    let verdict = hosts_asked_for(&sent);
    assert!(damaged || verdict == Some(Ok(vec![HOST.into()])), "{verdict:?} for {}", sent.escape_ascii());
    for _ in 0..8 {
        let early = hosts_asked_for(&sent[..input.below(sent.len() + 1)]);
        assert!(early.is_none() || early == verdict, "{early:?}, then {verdict:?} for {}", sent.escape_ascii());
    }
    hosts_asked_for(bytes);
}

fn vector(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_be_bytes()[size_of::<usize>() - width..], bytes].concat()
}

fn client_hello(input: &mut Input<'_>) -> Vec<u8> {
    let mut extensions = input.list(3, |input| [vec![input.byte(), 1], vector(2, input.bytes(20))].concat());
    let names = vector(2, &[vec![0], vector(2, HOST.as_bytes())].concat());
    extensions.insert(input.below(extensions.len() + 1), [vec![0, 0], vector(2, &names)].concat());
    let fields = [vec![3; 34], vector(1, input.bytes(32)), vector(2, input.bytes(8)), vector(1, &[0])];
    let message = [vec![1], vector(3, &[fields.concat(), vector(2, &extensions.concat())].concat())].concat();
    message.chunks(1 + input.below(300)).flat_map(|part| [vec![22, 3, 1], vector(2, part)].concat()).collect()
}

fn request(input: &mut Input<'_>) -> Vec<u8> {
    let (end, method) = (input.pick(&["\r\n", "\n"]), input.pick(&["GET", "M-SEARCH", "\r\nPOST"]));
    let mut headers = input.list(3, |input| input.pick(&["A: b", "X-Host: other", "Host:", "odd"]).to_owned());
    let mut uri = format!("http://{HOST}:81/a");
    if input.one_in(2) {
        uri = input.pick(&["/", "*", "/http://other/"]).into();
        let header = [input.pick(&["Host: ", "hOST:", "host :\t"]), HOST, input.pick(&["", ".", ":80 "])].concat();
        headers.insert(input.below(headers.len() + 1), header);
    }
    let headers: String = headers.into_iter().map(|header| header + end).collect();
    format!("{method} {uri} HTTP/1.1{end}{headers}{end}").into_bytes()
}

/// However a stream is cut, exactly the secrets' bytes are hidden.
pub fn masker(bytes: &[u8]) {
    let mut input = Input(bytes);
    // With few letters, values overlap themselves and each other. None of their base64 can be written in them.
    let values = input.list(3, |input| input.list(7, |input| input.pick(b"<<>")));
    let chunks = input.list(40, |input| input.list(7, |input| input.pick(b"<<<<<<>>>\n")));
    let stream = chunks.concat();
    let mut expected = stream.clone();
    for value in &values {
        let starts = (0..stream.len()).filter(|start| stream[*start..].starts_with(value));
        starts.for_each(|start| expected[start..][..value.len()].fill(b'*'));
    }
    let given = mask(&values, &chunks);
    assert_eq!(given.concat(), expected);
    for count in 1..=chunks.len() {
        let so_far = chunks[..count].concat();
        let held = &so_far[given[..count].concat().len()..];
        assert!(!held.contains(&b'\n') && held.len() < 10);
    }
    // What is held back says nothing of how a secret begins.
    let reversed: Vec<Vec<u8>> = values.iter().map(|value| value.iter().rev().copied().collect()).collect();
    assert!(mask(&reversed, &chunks).iter().map(Vec::len).eq(given.iter().map(Vec::len)));
}

/// A guest may choose the name server, through the name that it asks for. What comes of any reply is bounded.
pub fn dns_reply(bytes: &[u8]) {
    let mut input = Input(bytes);
    let record_type = input.pick(&[RecordType::Mx, RecordType::Txt, RecordType::Srv]);
    let numbers = &[1; 6][..if record_type == RecordType::Mx { 2 } else { 6 }];
    let records = input.list(9, |input| {
        let data = [numbers, input.pick(&[&b"\0"[..], b"\xc0\x0c", b"\x01b\xc0\x0c"])].concat();
        [&[0xc0, 12, 0, record_type as u8, 0, 1, 0, 0, 0, 0][..], &vector(2, &data)].concat()
    });
    let head = [&b"id\x85\x80\0\x01"[..], &records.len().to_be_bytes()[6..], b"\0\0\0\0\x01a\0\0\0\0\x01"].concat();
    let mut reply = [head, records.concat()].concat();
    let damaged = input.damage(&mut reply);
    let found = dns_records(&reply, record_type);
    assert!(damaged || found.as_ref().is_some_and(|found| found.len() == records.len()));
    for found in [found, dns_records(bytes, record_type)].into_iter().flatten() {
        assert!(found.iter().map(|data| data.len() + 12).sum::<usize>() <= 16 << 10);
        assert!(record_type == RecordType::Txt || found.iter().all(|data| data.len() <= 261 && data.ends_with(&[0])));
    }
}
