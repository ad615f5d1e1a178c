//! The settings by which this process reaches the network.

use std::path::PathBuf;
use std::{env, fmt};

use minicbor::encode::{Error, Write};
use minicbor::{Decode, Encode, Encoder};

#[derive(Clone, Default, Encode, Decode)]
pub(crate) struct ProxySettings {
    #[n(0)]
    pub https_proxy: Option<String>,
    #[n(1)]
    pub http_proxy: Option<String>,
    #[n(2)]
    pub no_proxy: Option<String>,
    #[n(3)]
    pub certificate_file: Option<PathBuf>,
    #[n(4)]
    pub certificate_folders: Vec<PathBuf>,
}

impl ProxySettings {
    pub fn capture() -> Self {
        let get = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        let either_case = |name: &str| get(name).or_else(|| get(&name.to_lowercase()));
        // A supervisor has another working folder.
        let absolute = |path: &str| std::path::absolute(path).ok();
        Self {
            https_proxy: either_case("HTTPS_PROXY").or_else(|| either_case("ALL_PROXY")),
            http_proxy: either_case("HTTP_PROXY").or_else(|| either_case("ALL_PROXY")),
            no_proxy: either_case("NO_PROXY"),
            certificate_file: get("SSL_CERT_FILE").as_deref().and_then(absolute),
            certificate_folders: get("SSL_CERT_DIR").unwrap_or_default().split(':').filter_map(absolute).collect(),
        }
    }

    /// minicbor would otherwise skip a `None`, and capture nothing.
    pub(super) fn is_left_out(_: &Option<Self>) -> bool {
        false
    }

    pub(super) fn encode_or_capture<C, W: Write>(
        known: &Option<Self>,
        encoder: &mut Encoder<W>,
        context: &mut C,
    ) -> Result<(), Error<W::Error>> {
        known.clone().unwrap_or_else(Self::capture).encode(encoder, context)
    }
}

/// A proxy's address may hold a password.
impl fmt::Debug for ProxySettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProxySettings").finish_non_exhaustive()
    }
}
