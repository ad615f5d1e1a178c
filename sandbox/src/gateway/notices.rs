//! How the user hears of denials. The host keeps the words, and the agent only passes their number to each command's
//! connection. So they arrive before the command's end, and cost a command without any nothing.

use std::collections::VecDeque;

use minicbor::{Decode, Encode};

const MAX_KEPT: usize = 256;
/// For one command.
const MAX_HOSTS_SHOWN: usize = 20;
const MAX_FETCHED: usize = 256;

#[derive(Clone, Debug, Encode, Decode)]
pub struct Notice {
    #[n(0)]
    pub host: String,
    /// One line that is safe to print.
    #[n(1)]
    pub text: String,
}

/// The latest that differ.
#[derive(Default)]
pub struct Notices {
    kept: VecDeque<(u64, Notice)>,
}

impl Notices {
    pub fn add(&mut self, notice: Notice) -> u64 {
        if let Some((id, _)) = self.kept.iter().find(|(_, kept)| kept.text == notice.text) {
            return *id;
        }
        let id = self.kept.back().map_or(0, |(last, _)| last + 1);
        if self.kept.len() == MAX_KEPT {
            self.kept.pop_front();
        }
        self.kept.push_back((id, notice));
        id
    }

    pub fn get(&self, id: u64) -> Option<Notice> {
        self.kept.iter().find(|(kept, _)| *kept == id).map(|(_, notice)| notice.clone())
    }

    pub fn text(&self) -> String {
        self.kept.iter().flat_map(|(_, notice)| [notice.text.as_str(), "\n"]).collect()
    }
}

type Listener = dyn FnMut(&str) + Send + Sync;

/// Tells one command's caller of each host once.
pub struct Audience {
    listener: Box<Listener>,
    fetched: Vec<u64>,
    hosts: Vec<String>,
}

impl Audience {
    pub fn new(listener: Box<Listener>) -> Self {
        Self { listener, fetched: Vec::new(), hosts: Vec::new() }
    }

    /// `id` is the guest's word.
    pub fn tell(&mut self, id: u64, fetch: impl FnOnce() -> Option<Notice>) {
        if self.hosts.len() > MAX_HOSTS_SHOWN || self.fetched.len() == MAX_FETCHED || self.fetched.contains(&id) {
            return;
        }
        self.fetched.push(id);
        let Some(Notice { host, text }) = fetch().filter(|notice| !self.hosts.contains(&notice.host)) else { return };
        self.hosts.push(host);
        match self.hosts.len() {
            ..=MAX_HOSTS_SHOWN => (self.listener)(&text),
            _ => (self.listener)("further denials are not shown; --audit logs them"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_told_once_for_each_host_and_within_bounds() {
        let (mut notices, (sender, told)) = (Notices::default(), std::sync::mpsc::channel());
        let mut audience = Audience::new(Box::new(move |text| sender.send(text.to_owned()).unwrap()));
        for (host, port) in (0..1000).flat_map(|host| [(host, 1), (host, 2), (host, 1)]) {
            let id = notices.add(Notice { host: host.to_string(), text: format!("{host}:{port}") });
            audience.tell(id, || notices.get(id));
        }
        let told: Vec<_> = told.try_iter().collect();
        assert_eq!((told.len(), &*told[0], &*told[1]), (MAX_HOSTS_SHOWN + 1, "0:1", "1:1"));
        assert!(told[MAX_HOSTS_SHOWN].contains("not shown"));
        assert_eq!((notices.text().lines().count(), notices.text().lines().last()), (MAX_KEPT, Some("999:2")));
    }
}
