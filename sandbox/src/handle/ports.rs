//! The servers in a named sandbox, reached without a port of the host.

use std::os::unix::net::UnixStream;

use super::Sandbox;
use crate::agent::port;
use crate::base::Result;

impl Sandbox {
    /// A connection to the guest's TCP `port`, be it on loopback only, or `None` if nothing listens there.
    #[doc(hidden)]
    pub fn connect_to_port(&self, port: u16) -> Result<Option<UnixStream>> {
        port::connect(&self.remote.for_calls(), port)
    }
}
