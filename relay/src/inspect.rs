//! SNI and Host inspection: finds the hosts that a connection's first bytes ask for, in TLS or in HTTP.
//!
//! Servers forgive much, so this reads leniently too. What is TLS or HTTP and still cannot be read is refused.

use crate::target::Target;

/// How many bytes are looked at.
pub const MAX_LEN: usize = 64 << 10;
/// Each costs a check against the rules, on the thread that all connections share.
const MAX_HOSTS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FirstBytes {
    /// Too little to tell. No server could act on it as TLS or HTTP, so it may be passed on meanwhile.
    Undecided,
    /// The start of a ClientHello or of a request's head.
    Incomplete,
    Tls(Vec<Target>),
    Http(Vec<Target>),
    Other,
    Unreadable(&'static str),
}

pub fn read(bytes: &[u8]) -> FirstBytes {
    let bytes = &bytes[..bytes.len().min(MAX_LEN)];
    let first_bytes = match bytes {
        // A handshake record that is empty, or begins a ClientHello.
        [22, 0..16, _, 0, 0, _, ..] | [22, 0..16, _, _, _, 1, ..] => client_hello(bytes),
        [21, 0..16, _, 0, 2, 1, ..] => FirstBytes::Unreadable("it opens with a TLS alert"),
        [21 | 22, ..] if bytes.len() < 6 => FirstBytes::Undecided,
        _ => request(bytes),
    };
    match first_bytes {
        FirstBytes::Tls(hosts) | FirstBytes::Http(hosts) if hosts.len() > MAX_HOSTS => {
            FirstBytes::Unreadable("its ClientHello or HTTP request names too many hosts")
        }
        FirstBytes::Incomplete if bytes.len() == MAX_LEN => {
            FirstBytes::Unreadable("its ClientHello or HTTP head is over the limit of 64 KiB")
        }
        FirstBytes::Undecided if bytes.len() == MAX_LEN => FirstBytes::Other,
        other => other,
    }
}

fn client_hello(mut records: &[u8]) -> FirstBytes {
    const BROKEN: FirstBytes = FirstBytes::Unreadable("its TLS ClientHello is not valid");
    let mut message = Vec::new();
    loop {
        let Some(header) = records.split_off(..3) else { return FirstBytes::Incomplete };
        if header[0] != 22 {
            return BROKEN;
        }
        let Some(fragment) = vector(&mut records, 2) else { return FirstBytes::Incomplete };
        message.extend(fragment);
        match message.split_first().map(|(kind, mut rest)| (kind, vector(&mut rest, 3))) {
            Some((1, Some(hello))) => return server_names(hello).map_or(BROKEN, FirstBytes::Tls),
            Some((1, None)) | None => {}
            Some(_) => return BROKEN,
        }
    }
}

/// RFC 8446, section 4.1.2, and RFC 6066, section 3.
fn server_names(mut hello: &[u8]) -> Option<Vec<Target>> {
    // The version and the random bytes; then the session, the cipher suites and the compression methods.
    hello.split_off(..34)?;
    [1, 2, 1].into_iter().try_for_each(|width| vector(&mut hello, width).map(drop))?;
    let mut extensions = if hello.is_empty() { hello } else { vector(&mut hello, 2)? };
    let mut names = Vec::new();
    while !extensions.is_empty() {
        let (kind, mut data) = (extensions.split_off(..2)?, vector(&mut extensions, 2)?);
        let mut list = if kind == [0, 0] { vector(&mut data, 2)? } else { continue };
        while list.split_off_first().is_some() {
            names.push(Target::new(vector(&mut list, 2)?).ok()?);
        }
    }
    Some(names)
}

/// Takes a length of `width` bytes, and that many bytes.
fn vector<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let len = bytes.split_off(..width)?.iter().fold(0, |len, byte| len << 8 | usize::from(*byte));
    bytes.split_off(..len)
}

fn request(bytes: &[u8]) -> FirstBytes {
    let mut lines = bytes.trim_ascii_start().split_inclusive(|byte| *byte == b'\n');
    let Some(line) = lines.next() else {
        return if bytes.len() < MAX_LEN { FirstBytes::Undecided } else { FirstBytes::Incomplete };
    };
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let (method, uri) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    if !method.iter().all(u8::is_ascii_graphic) {
        return FirstBytes::Other;
    }
    if !line.ends_with(b"\n") {
        let is_overlong = bytes.len() == MAX_LEN && (uri.starts_with(b"/") || begins(uri, b"http"));
        return if is_overlong { FirstBytes::Incomplete } else { FirstBytes::Undecided };
    }
    let has_headers = words.next_back().is_some_and(|version| begins(version, b"HTTP/"));
    // HTTP/0.9 has neither a version nor headers.
    let is_simple_request = method == b"GET" && begins(uri, b"http://");
    if !has_headers && !is_simple_request {
        return FirstBytes::Other;
    }
    let mut authorities = Vec::from_iter(if method == b"CONNECT" { Some(uri) } else { authority(uri) });
    if has_headers {
        loop {
            let Some(line) = lines.next().and_then(|line| line.strip_suffix(b"\n")) else {
                return FirstBytes::Incomplete;
            };
            match line.strip_suffix(b"\r").unwrap_or(line) {
                [] => break,
                // Servers disagree on where such a header ends.
                line if line[0].is_ascii_whitespace() || line.contains(&b'\r') => {
                    return FirstBytes::Unreadable("its HTTP request has a folded header");
                }
                line => authorities.extend(host_header(line)),
            }
        }
    }
    let hosts = authorities.into_iter().map(|text| Target::from_authority(text).map(|(host, _)| host));
    hosts
        .collect::<Result<_, _>>()
        .map_or(FirstBytes::Unreadable("its HTTP request names no valid host"), FirstBytes::Http)
}

fn begins(text: &[u8], start: &[u8]) -> bool {
    text.get(..start.len()).is_some_and(|first| first.eq_ignore_ascii_case(start))
}

fn authority(uri: &[u8]) -> Option<&[u8]> {
    let colon = uri.iter().position(|byte| *byte == b':').filter(|_| !uri.starts_with(b"/"))?;
    uri[colon..].strip_prefix(b"://")?.split(|byte| b"/?#".contains(byte)).next()
}

fn host_header(line: &[u8]) -> Option<&[u8]> {
    let (name, rest) = line.split_at(line.iter().position(|byte| *byte == b':')?);
    Some(rest[1..].trim_ascii()).filter(|value| name.trim_ascii().eq_ignore_ascii_case(b"host") && !value.is_empty())
}
