//! How a command's caller hears of denials. The host keeps the words, and the agent only passes their number to each
//! command's connection. So they arrive before the command's end, and cost nothing while there are none.

use minicbor::{Decode, Encode};

/// For one command.
pub const MAX_HOSTS_SHOWN: usize = 20;
const MAX_FETCHED: usize = 256;

/// A denial, in words for the host's user.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Notice {
    #[n(0)]
    pub host: String,
    /// One line that is safe to print.
    #[n(1)]
    pub text: String,
}

type Callback = dyn FnMut(&str) + Send + Sync;

/// Tells one command's caller of each host once.
pub struct DenialListener {
    callback: Box<Callback>,
    fetched: Vec<u64>,
    hosts: Vec<String>,
}

impl DenialListener {
    pub fn new(callback: Box<Callback>) -> Self {
        Self { callback, fetched: Vec::new(), hosts: Vec::new() }
    }

    /// `id` comes from the guest, which may repeat it or make it up.
    pub fn tell(&mut self, id: u64, fetch: impl FnOnce() -> Option<Notice>) {
        if self.hosts.len() > MAX_HOSTS_SHOWN || self.fetched.len() == MAX_FETCHED || self.fetched.contains(&id) {
            return;
        }
        self.fetched.push(id);
        let Some(Notice { host, text }) = fetch().filter(|notice| !self.hosts.contains(&notice.host)) else { return };
        self.hosts.push(host);
        match self.hosts.len() {
            ..=MAX_HOSTS_SHOWN => (self.callback)(&text),
            _ => (self.callback)("further denials are not shown; --audit logs them"),
        }
    }
}
