//! The host's HTTP proxy, and tunnels through it.

use cinderbox_protocol::Bytes;
use minicbor::{Decode, Encode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::target::Target;
use crate::{Stream, describe};

const MAX_REPLY: usize = 16 << 10;

#[derive(Clone, Encode, Decode)]
pub struct Proxy {
    #[n(0)]
    pub host: Target,
    #[n(1)]
    pub port: u16,
    #[n(2)]
    pub has_tls: bool,
    /// The value of `Proxy-Authorization`.
    #[n(3)]
    pub credentials: Option<Bytes>,
}

impl Proxy {
    /// Asks the proxy at the other end of `stream` to join it to `target`.
    pub async fn tunnel(&self, stream: &mut impl Stream, target: &Target, port: u16) -> Result<(), String> {
        let failed = |error| format!("the proxy {} hung up: {}", self.host, describe(&error));
        let place = target.with_port(port);
        let mut request = format!("CONNECT {place} HTTP/1.1\r\nHost: {place}\r\n").into_bytes();
        if let Some(credentials) = &self.credentials {
            request.extend([b"Proxy-Authorization: ", credentials.as_slice(), b"\r\n"].concat());
        }
        request.extend(b"\r\n");
        stream.write_all(&request).await.and(stream.flush().await).map_err(failed)?;
        // Byte by byte, because what follows the reply is the server's.
        let mut reply = Vec::new();
        while !reply.ends_with(b"\n\r\n") && !reply.ends_with(b"\n\n") && reply.len() < MAX_REPLY {
            reply.push(stream.read_u8().await.map_err(failed)?);
        }
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut parsed = httparse::Response::new(&mut headers);
        match parsed.parse(&reply).ok().filter(httparse::Status::is_complete).and(parsed.code) {
            Some(200..300) => Ok(()),
            Some(status) => Err(self.refusal(status)),
            None => Err(format!("the proxy {} does not speak HTTP", self.host)),
        }
    }

    /// The login as it is sent.
    pub fn encoded_login(&self) -> Option<&[u8]> {
        self.credentials.as_ref()?.strip_prefix(b"Basic ")?.split(|byte| *byte == b'=').next()
    }

    pub fn refusal(&self, status: u16) -> String {
        let remedy = if status == 407 { "; give its login as http://USER:PASSWORD@HOST:PORT" } else { "" };
        format!("the proxy {} answered with status {status}{remedy}", self.host)
    }
}
