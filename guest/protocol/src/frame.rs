//! Frames: one byte of [`Kind`], the payload's length as four little-endian bytes, and the payload.

use std::io::{self, Read, Write};

use minicbor::{Decode, Encode};

/// Bytes before the payload.
pub const HEADER_LEN: usize = 5;
/// The longest payload that the agent may send, and the longest of raw bytes in either direction.
pub const MAX_PAYLOAD: usize = 1 << 20;
/// The longest request: room for all the arguments and environment that Linux accepts.
pub const MAX_REQUEST: usize = 4 << 20;

/// What a frame's payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A [`Request`](crate::Request) from the host, or a [`Reply`](crate::Reply) from the agent, or an
    /// [`Item`](crate::tree::Item) of a tree from either.
    Message = 0,
    /// Raw bytes for a process's standard input. An empty frame ends the input.
    Stdin = 1,
    /// Raw bytes from a process's standard output, or from its terminal.
    Stdout = 2,
    /// Raw bytes from a process's standard error.
    Stderr = 3,
    /// Raw bytes of a file in a [tree](crate::tree), or of one that is read or written.
    Contents = 4,
}

/// The header of a frame whose payload has `len` bytes.
pub fn header(kind: Kind, len: usize) -> [u8; HEADER_LEN] {
    // A saturated length is over every limit, so the reader refuses it.
    let [a, b, c, d] = u32::try_from(len).unwrap_or(u32::MAX).to_le_bytes();
    [kind as u8, a, b, c, d]
}

/// The kind and payload length in `header`, unless the kind is unknown or the length is over `limit`.
pub fn parse_header(header: [u8; HEADER_LEN], limit: usize) -> io::Result<(Kind, usize)> {
    let [kind, len @ ..] = header;
    let kind = match kind {
        0 => Kind::Message,
        1 => Kind::Stdin,
        2 => Kind::Stdout,
        3 => Kind::Stderr,
        4 => Kind::Contents,
        other => return Err(invalid(format!("unknown frame kind {other}"))),
    };
    match u32::from_le_bytes(len) as usize {
        len if len <= limit => Ok((kind, len)),
        len => Err(invalid(format!("a frame of {len} bytes is over the limit of {limit}"))),
    }
}

/// Appends `message` to `out` as one frame.
pub fn encode(message: &impl Encode<()>, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER_LEN]);
    minicbor::encode(message, &mut *out).expect("a Vec accepts every write");
    let len = out.len() - start - HEADER_LEN;
    out[start..start + HEADER_LEN].copy_from_slice(&header(Kind::Message, len));
}

/// The message in the payload of a [`Kind::Message`] frame.
pub fn decode<'a, T: Decode<'a, ()>>(payload: &'a [u8]) -> io::Result<T> {
    minicbor::decode(payload).map_err(|error| invalid(format!("malformed message: {error}")))
}

/// Writes `message` as one frame.
pub fn write_message(to: &mut impl Write, message: &impl Encode<()>) -> io::Result<()> {
    let mut bytes = Vec::new();
    encode(message, &mut bytes);
    to.write_all(&bytes)
}

/// Reads one frame of at most `limit` bytes, and leaves its payload in `payload`.
pub fn read(from: &mut impl Read, limit: usize, payload: &mut Vec<u8>) -> io::Result<Kind> {
    let mut header = [0; HEADER_LEN];
    from.read_exact(&mut header)?;
    let (kind, len) = parse_header(header, limit)?;
    payload.resize(len, 0);
    from.read_exact(payload)?;
    Ok(kind)
}

fn invalid(reason: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason)
}
