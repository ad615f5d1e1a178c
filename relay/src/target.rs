//! Where a guest wants to go.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv6Addr};

use minicbor::{Decode, Decoder, Encode, Encoder, decode, encode};

/// The guest's name for the host's loopback.
pub const HOST_ALIAS: &str = "host.cinderbox.internal";
pub const LOCALHOST: &str = "localhost";

/// A host name in lower case with no final dot. No resolver takes it for a number, and it is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(String);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Name(Name),
    Address(IpAddr),
}

impl Name {
    /// The error says why `text` is no name.
    pub fn new(text: impl AsRef<[u8]>) -> Result<Self, &'static str> {
        let text = text.as_ref();
        let text = text.strip_suffix(b".").unwrap_or(text);
        let mut labels = text.split(|byte| *byte == b'.');
        if text.len() > 253 || labels.clone().any(|label| label.len() > 63) {
            return Err("the name is too long");
        }
        if !text.iter().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(byte)) {
            return Err("a name has only letters, digits, dots, dashes and underscores");
        }
        if labels.clone().any(|label| label.is_empty() || label.starts_with(b"-")) {
            return Err("a part of the name is empty, or begins with a dash");
        }
        if labels.next_back().is_some_and(is_number) {
            return Err("it is neither a name nor a whole address");
        }
        Ok(Self(String::from_utf8_lossy(text).to_ascii_lowercase()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether it means the host's loopback, with no lookup.
    pub fn is_loopback(&self) -> bool {
        matches!(self.as_str(), LOCALHOST | HOST_ALIAS)
    }

    pub fn is_below(&self, parent: &Self) -> bool {
        self.0.strip_suffix(&parent.0).is_some_and(|rest| rest.ends_with('.'))
    }
}

/// The C library reads `127.1`, `0x7f000001` and `0177.0.0.1` as addresses.
fn is_number(label: &[u8]) -> bool {
    match label {
        [b'0', b'x' | b'X', digits @ ..] => digits.iter().all(u8::is_ascii_hexdigit),
        digits => digits.iter().all(u8::is_ascii_digit),
    }
}

impl Target {
    /// A name or an address. An IPv6 address may have brackets.
    pub fn new(text: impl AsRef<[u8]>) -> Result<Self, &'static str> {
        let address = str::from_utf8(text.as_ref()).ok().and_then(|text| match text.strip_prefix('[') {
            Some(rest) => rest.strip_suffix(']')?.parse::<Ipv6Addr>().ok().map(IpAddr::from),
            None => text.parse().ok(),
        });
        address.map_or_else(|| Name::new(text).map(Self::Name), |address| Ok(Self::Address(address.to_canonical())))
    }

    /// Reads `HOST[:PORT]`, as HTTP writes it.
    pub fn from_authority(text: &[u8]) -> Result<(Self, Option<u16>), &'static str> {
        match text.iter().rposition(|byte| *byte == b':').filter(|_| !text.ends_with(b"]")) {
            Some(colon) => {
                let port = str::from_utf8(&text[colon + 1..]).ok().and_then(port_number);
                Ok((Self::new(&text[..colon])?, Some(port.ok_or("the port is not a number")?)))
            }
            None => Ok((Self::new(text)?, None)),
        }
    }

    pub fn with_port(&self, port: u16) -> String {
        match self {
            Self::Address(IpAddr::V6(address)) => format!("[{address}]:{port}"),
            _ => format!("{self}:{port}"),
        }
    }

    pub fn is_host_alias(&self) -> bool {
        matches!(self, Self::Name(name) if name.as_str() == HOST_ALIAS)
    }
}

impl Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

impl<C> Encode<C> for Target {
    fn encode<W: encode::Write>(&self, encoder: &mut Encoder<W>, _: &mut C) -> Result<(), encode::Error<W::Error>> {
        encoder.str(&self.to_string())?.ok()
    }
}

impl<C> Decode<'_, C> for Target {
    fn decode(decoder: &mut Decoder<'_>, _: &mut C) -> Result<Self, decode::Error> {
        Self::new(decoder.str()?).map_err(decode::Error::message)
    }
}

/// Digits alone, because `parse` would take a sign too.
pub fn port_number(text: &str) -> Option<u16> {
    text.parse().ok().filter(|port| *port > 0 && text.bytes().all(|byte| byte.is_ascii_digit()))
}
