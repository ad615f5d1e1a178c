//! What a guest's web server answers to `serve`.

use cinderbox_server::proxied_reply;

use crate::input::Input;

const HEADERS: [&str; 12] = [
    "Content-Length: 0",
    "Content-Length: 3",
    "Content-Length: 3, 3",
    "Content-Length: 18446744073709551613",
    "Transfer-Encoding: chunked",
    "Transfer-Encoding: gzip",
    "Connection: close",
    "Connection: a, content-length, transfer-encoding",
    "Upgrade: websocket",
    "Trailer: a",
    "A: b",
    " folded",
];
const BODIES: [&str; 5] = ["", "abc", "3\r\nabc\r\n", "0\r\nA: b\r\n\r\n", "HTTP/1.1 200 OK\r\n\r\n"];

/// The client gets at most one reply, which is framed in only one way.
pub fn port_reply(bytes: &[u8]) {
    let mut input = Input(bytes);
    let method = input.pick(&["GET", "HEAD", "POST"]);
    let (extra, body) = input.pick(&[
        ("", ""),
        ("Content-Length: 3\r\n", "abc"),
        ("Transfer-Encoding: chunked\r\nTE: trailers\r\n", "1\r\na\r\n0\r\n\r\n"),
        ("Connection: upgrade\r\nUpgrade: websocket\r\n", ""),
    ]);
    let mut reply = Vec::new();
    for _ in 0..=input.below(2) {
        let (version, status) = (input.pick(&[1, 1, 0]), input.pick(&[200, 200, 200, 100, 101, 204, 304, 999]));
        let headers = input.list(3, |input| format!("{}\r\n", input.pick(&HEADERS))).concat();
        let body = input.list(2, |input| input.pick(&BODIES)).concat();
        reply.extend(format!("HTTP/1.{version} {status} Any\r\n{headers}\r\n{body}").bytes());
    }
    input.damage(&mut reply);

    let request = format!("{method} / HTTP/1.1\r\n{extra}\r\n{body}");
    let received = proxied_reply(request.as_bytes(), &reply, 1 + input.below(200));
    assert!(is_one_reply(&received, method), "{} for {}", received.escape_ascii(), reply.escape_ascii());
}

/// It may be cut short.
fn is_one_reply(received: &[u8], method: &str) -> bool {
    let Some(end) = received.windows(4).position(|it| it == b"\r\n\r\n") else { return received.is_empty() };
    let (head, mut body) = (String::from_utf8_lossy(&received[..end]), &received[end + 4..]);
    let lines: Vec<_> = head.split("\r\n").collect();
    let values = |name| lines.iter().filter_map(|line| line.strip_prefix(name)).collect::<Vec<_>>();
    let is_bodiless = method == "HEAD" || ["101", "204", "304"].contains(&&head[9..12]);
    let is_framed = match (&*values("content-length: "), &*values("transfer-encoding: ")) {
        ([] | [_], []) | ([], ["chunked"]) if is_bodiless => body.is_empty(),
        ([len], []) => len.parse::<u64>().is_ok_and(|len| body.len() as u64 <= len),
        ([], ["chunked"]) => {
            while let Some(rest) = after_chunk(body) {
                body = rest;
            }
            matches!(body, b"" | b"0\r\n\r\n")
        }
        _ => false,
    };
    is_framed && head.starts_with("HTTP/1.1 ") && !lines.iter().any(|line| line.contains(['\r', '\n']))
}

fn after_chunk(body: &[u8]) -> Option<&[u8]> {
    let (size, rest) = body.split_at(body.iter().position(|byte| *byte == b'\r')?);
    let size = usize::from_str_radix(str::from_utf8(size).ok()?, 16).ok().filter(|size| *size > 0)?;
    rest.strip_prefix(b"\r\n")?.get(size..)?.strip_prefix(b"\r\n")
}
