//! A denial, as a sandbox's user may hear of it.

use std::fmt::{self, Display};

use minicbor::{Decode, Encode};

/// A lookup or a connection that a sandbox was denied, or that failed on the host. It is fit for a remote client: it
/// names no resolved address, no proxy and no option. It displays as one line that is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub struct NetworkDenial {
    /// The name or address that the guest asked for, with the port unless it was only looked up.
    #[n(0)]
    pub target: String,
    /// The cause, in a few words.
    #[n(1)]
    pub reason: String,
    /// False if the rules allow it, and the network or the server failed.
    #[n(2)]
    pub by_policy: bool,
}

impl Display for NetworkDenial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {}", if self.by_policy { "denied" } else { "cannot reach" }, self.target, self.reason)
    }
}
