//! What a sandbox is granted. These are plain values; `egress` enforces those about the network.

mod address;
mod file;
mod image_pattern;
mod port;
mod proxy_settings;
mod rule;
mod rules;
mod secret;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use cinderbox_relay::target::{self, port_number};
pub(crate) use cinderbox_relay::target::{Name, Target};
use minicbor::{Decode, Encode};
use serde::Serialize;

pub use self::file::Policy;
pub use self::image_pattern::ImagePattern;
pub use self::port::Port;
pub(crate) use self::proxy_settings::ProxySettings;
pub use self::rule::Rule;
pub(crate) use self::rules::Rules;
pub use self::secret::Secret;
pub(crate) use self::secret::{holds_placeholder, keeping_placeholders};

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
    #[cbor(encode_with = "ProxySettings::encode_or_capture", is_nil = "ProxySettings::is_left_out")]
    pub(crate) proxy_settings: Option<ProxySettings>,
}

impl Grants {
    /// Whether the guest may connect to anything, or be connected to.
    pub(crate) fn wants_network(&self) -> bool {
        !self.allow.is_empty() || !self.secrets.is_empty() || !self.ports.is_empty()
    }
}

/// What a sandbox may reach, as the options spell it.
#[derive(Clone, Debug, Default, Serialize, Encode, Decode)]
#[non_exhaustive]
pub struct GrantsInfo {
    /// The rules for the hosts that it may connect to.
    #[n(0)]
    pub allow: Vec<String>,
    /// Each is `VAR@HOST:PORT`, without its value.
    #[n(1)]
    pub secrets: Vec<String>,
    /// Each is `HOSTPORT:PORT`, with the host's port as it was chosen.
    #[n(2)]
    pub ports: Vec<String>,
    /// The host's folder that was copied in.
    #[n(3)]
    pub workspace: Option<String>,
}

impl From<&Grants> for GrantsInfo {
    fn from(grants: &Grants) -> Self {
        Self {
            allow: grants.allow.iter().map(ToString::to_string).collect(),
            secrets: grants.secrets.iter().map(ToString::to_string).collect(),
            ports: grants.ports.iter().map(ToString::to_string).collect(),
            workspace: grants.workspace.as_ref().map(|path| path.display().to_string()),
        }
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
