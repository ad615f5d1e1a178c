//! What the supervisor and the relay say to each other. Both come from one build, so none of this is versioned.
//!
//! The relay's standard input is a socket. It carries [`Roots`], and then one byte for each connection, with three
//! descriptors: a channel, the guest's socket and the server's. The channel carries a [`Job`] and then [`Order`]s one
//! way, and [`Report`]s the other way. When the supervisor ends its direction, the relay cuts the connection.

use std::io;

use cinderbox_protocol::Bytes;
use cinderbox_protocol::frame::{self, HEADER_LEN, Kind};
use minicbor::{Decode, Encode};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::Proxy;
use crate::target::Target;

/// Every placeholder ends with this and [`PLACEHOLDER_DIGITS`] hexadecimal digits.
pub const PLACEHOLDER_STEM: &str = "cinderbox_secret_";
pub const PLACEHOLDER_DIGITS: usize = 24;
pub const MAX_REPORT: usize = 4096;

/// The certificates that a secret's host is checked against, in DER. Only a sandbox with secrets has any.
pub type Roots = Vec<Bytes>;

#[derive(Encode, Decode)]
pub struct Job {
    #[n(0)]
    pub target: Target,
    #[n(1)]
    pub port: u16,
    /// Set if the server's socket still ends at this proxy.
    #[n(2)]
    pub proxy: Option<Proxy>,
    /// Set if the server is a secret's host.
    #[n(3)]
    pub interception: Option<Interception>,
    /// Whether the sandbox has secrets, for any host.
    #[n(4)]
    pub has_placeholders: bool,
}

#[derive(Encode, Decode)]
pub struct Interception {
    /// With this certificate and its key, in DER, the guest takes the relay for the server.
    #[n(0)]
    pub certificate: Bytes,
    #[n(1)]
    pub key: Bytes,
    #[n(2)]
    pub secrets: Vec<Replacement>,
}

#[derive(Clone, Encode, Decode)]
pub struct Replacement {
    #[n(0)]
    pub placeholder: String,
    #[n(1)]
    pub value: String,
    #[n(2)]
    pub in_query: bool,
}

#[derive(Encode, Decode)]
pub enum Order {
    /// Whether the [`Question`] may go ahead.
    #[n(0)]
    Answer(#[n(0)] bool),
    /// End once all that the guest has sent is passed on.
    #[n(1)]
    Drain,
}

#[derive(Encode, Decode)]
pub enum Report {
    /// No other is asked before it is answered.
    #[n(0)]
    Asked(#[n(0)] Question),
    #[n(1)]
    Ended(#[n(0)] Ending),
}

#[derive(Encode, Decode)]
pub enum Question {
    /// The guest's SNI or Host names this other host.
    #[n(0)]
    Allows(#[n(0)] Target),
    /// Text that looks like a placeholder is on its way out, unreplaced.
    #[n(1)]
    Unreplaced(#[n(0)] String, #[n(1)] Place),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Place {
    #[n(0)]
    Url,
    /// A header for a host that has other secrets.
    #[n(1)]
    Header,
    #[n(2)]
    Body,
    #[n(3)]
    ClearText,
}

#[derive(Default, Encode, Decode)]
pub struct Ending {
    #[n(0)]
    pub stop: Option<Stop>,
    /// The direction towards the guest has ended in order.
    #[n(1)]
    pub is_shut: bool,
    #[n(2)]
    pub sent: u64,
    #[n(3)]
    pub received: u64,
}

/// An end that was not the guest's and the server's own.
#[derive(Encode, Decode)]
pub enum Stop {
    #[n(0)]
    Broken,
    #[n(1)]
    Denied(#[n(0)] Fault),
    /// The guest was told in an HTTP reply, which a reset could discard.
    #[n(2)]
    Answered(#[n(0)] Fault),
}

#[derive(Clone, Encode, Decode)]
pub enum Fault {
    #[n(0)]
    NotAllowed(#[n(0)] Target),
    /// The guest sent something that cannot be let through.
    #[n(1)]
    Refused(#[n(0)] String),
    /// The network or the server failed.
    #[n(2)]
    Failed(#[n(0)] String),
}

pub async fn send(to: &mut (impl AsyncWrite + Unpin), message: &impl Encode<()>) -> io::Result<()> {
    let mut bytes = Vec::new();
    frame::encode(message, &mut bytes);
    to.write_all(&bytes).await
}

/// Reads one frame of at most `limit` bytes, and nothing beyond it.
pub async fn receive<T: for<'a> Decode<'a, ()>>(from: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<T> {
    let mut header = [0; HEADER_LEN];
    from.read_exact(&mut header).await?;
    let (Kind::Message, len) = frame::parse_header(header, limit)? else {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it sent raw bytes out of turn"));
    };
    let mut payload = vec![0; len];
    from.read_exact(&mut payload).await?;
    frame::decode(&payload)
}
