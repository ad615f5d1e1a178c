//! What the agent asks of the host, on behalf of the guest's network clients.

use minicbor::{Decode, Encode};

use crate::Bytes;

/// The longest frame that the agent may send on the connection that carries its questions.
pub const MAX_QUESTION: usize = 512;

/// No question has this id, so to refuse it only passes a notice on.
pub const NO_QUESTION: u64 = 0;

/// The file in which the guest's TLS clients find the image's CAs, and that of [`Granted`].
pub const TRUST_BUNDLE: &str = "/dev/cinderbox-ca.pem";

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Question {
    /// Whether to give out a fake IP for a name. Answered with `Allow` or `Refuse`.
    #[n(0)]
    Name(#[n(0)] String),
    /// A client has connected to `host`, a name or an address. Answered with `Carry` or `Refuse`.
    #[n(1)]
    Connect {
        #[n(0)]
        host: String,
        #[n(1)]
        port: u16,
    },
}

/// Tells a waking guest that it has been granted some of the network. One that cannot use it fails to wake.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Granted {
    /// A certificate in PEM for the [`TRUST_BUNDLE`]. An empty one only prepares the file.
    #[n(0)]
    pub ca_pem: Option<Bytes>,
}
