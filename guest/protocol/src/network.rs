//! What the agent asks of the host, on behalf of the guest's network clients.

use minicbor::{Decode, Encode};

use crate::Bytes;

/// The longest frame that the agent may send on the connection that carries its questions.
pub const MAX_QUESTION: usize = 512;

/// No question has this id, so to refuse it only passes a notice on.
pub const NO_QUESTION: u64 = 0;

/// The file in which the guest's TLS clients find the image's CAs, and that of [`Granted`].
pub const TRUST_BUNDLE: &str = "/dev/cinderbox-ca.pem";

/// The variables that name it. OpenSSL, Go and Ruby read the first. The others are for clients that bring a bundle
/// of their own.
pub const TRUST_VARIABLES: [&str; 10] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "DENO_CERT",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Question {
    /// Whether to give out a fake IP for a name. Answered with `Allow` or `Refuse`.
    #[n(0)]
    Name(#[n(0)] String),
    /// A client wants to connect to `host`, a name or an address. Answered with `Carry` or `Refuse`.
    #[n(1)]
    Connect {
        #[n(0)]
        host: String,
        #[n(1)]
        port: u16,
    },
    /// Answered with `Records`, or with `Refuse` for a name that is denied or does not exist.
    #[n(2)]
    Records {
        #[n(0)]
        name: String,
        #[n(1)]
        record_type: RecordType,
    },
}

/// The DNS records that the host looks up for a guest. Each has its number in DNS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum RecordType {
    #[n(15)]
    Mx = 15,
    #[n(16)]
    Txt = 16,
    #[n(33)]
    Srv = 33,
}

impl RecordType {
    pub fn from_code(code: u16) -> Option<Self> {
        [Self::Mx, Self::Txt, Self::Srv].into_iter().find(|known| *known as u16 == code)
    }
}

/// Tells a waking guest that it has been granted some of the network. One that cannot use it fails to wake.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Granted {
    /// A certificate in PEM that the guest is to trust, until a wake without it.
    #[n(0)]
    pub ca_pem: Option<Bytes>,
}
