//! What a sandbox is granted. These are plain values; `egress` enforces those about the network.

mod address;
mod file;
mod port;
mod rule;
mod rules;
mod secret;
mod surroundings;
mod target;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use minicbor::{Decode, Encode};

pub use self::file::Policy;
pub use self::port::Port;
pub use self::rule::Rule;
pub(crate) use self::rules::Rules;
pub use self::secret::Secret;
pub(crate) use self::secret::keeping_placeholders;
pub(crate) use self::surroundings::Surroundings;
pub(crate) use self::target::{Name, Target};

/// What a sandbox may reach. `Grants::default()` is nothing.
///
/// Its CBOR encoding holds the secrets' values, so it must never be stored.
#[derive(Clone, Debug, Default, Encode, Decode)]
#[non_exhaustive]
pub struct Grants {
    /// The hosts that the guest may connect to.
    #[n(0)]
    pub allow: Vec<Rule>,
    /// Values that the guest may use at one host each, and never sees.
    #[n(1)]
    pub secrets: Vec<Secret>,
    /// The guest's ports to publish on the host's loopback.
    #[n(2)]
    pub ports: Vec<Port>,
    /// A folder, in a copy of which the guest starts.
    #[n(3)]
    pub workspace: Option<PathBuf>,
    /// Encoding fills this in, so that a supervisor reaches the network as its creator would.
    #[n(4)]
    #[cbor(encode_with = "Surroundings::encode_or_capture", is_nil = "Surroundings::is_left_out")]
    pub(crate) surroundings: Option<Surroundings>,
}

impl Grants {
    /// Whether the guest may connect to anything.
    pub(crate) fn has_egress(&self) -> bool {
        !self.allow.is_empty() || !self.secrets.is_empty()
    }
}

/// Encodes a type as the text that it displays, and checks it again when it is decoded.
macro_rules! encode_as_text {
    ($type:ty) => {
        impl<C> minicbor::Encode<C> for $type {
            fn encode<W: minicbor::encode::Write>(
                &self,
                encoder: &mut minicbor::Encoder<W>,
                _: &mut C,
            ) -> std::result::Result<(), minicbor::encode::Error<W::Error>> {
                encoder.str(&self.to_string())?.ok()
            }
        }

        impl<C> minicbor::Decode<'_, C> for $type {
            fn decode(
                decoder: &mut minicbor::Decoder<'_>,
                _: &mut C,
            ) -> std::result::Result<Self, minicbor::decode::Error> {
                decoder.str()?.parse().map_err(minicbor::decode::Error::message)
            }
        }
    };
}
use encode_as_text;

/// A user's text as part of a message.
fn quoted(text: &str) -> String {
    format!("{:?}", &text[..text.floor_char_boundary(100)])
}

/// Digits alone, because `parse` would take a sign too.
fn port_number(text: &str) -> Option<u16> {
    text.parse().ok().filter(|port| *port > 0 && text.bytes().all(|byte| byte.is_ascii_digit()))
}
