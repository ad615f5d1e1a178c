//! The denials that a gateway remembers.

use std::collections::VecDeque;
use std::time::Duration;

use crate::agent::Notice;
use crate::agent::denials::MAX_HOSTS_SHOWN;
use crate::types::NetworkDenial;

const MAX_KEPT: usize = 256;

/// The latest that differ.
#[derive(Default)]
pub struct Notices {
    kept: VecDeque<(u64, Notice)>,
    /// Each with when it last happened, and in that order.
    recent: VecDeque<(Duration, NetworkDenial)>,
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

    pub fn add_recent(&mut self, time: Duration, denial: NetworkDenial) {
        self.recent.retain(|(_, kept)| *kept != denial);
        if self.recent.len() == MAX_KEPT {
            self.recent.pop_front();
        }
        self.recent.push_back((time, denial));
    }

    pub fn since(&self, time: Duration) -> Vec<NetworkDenial> {
        let recent = self.recent.iter().filter(|(happened, _)| *happened >= time);
        recent.take(MAX_HOSTS_SHOWN).map(|(_, denial)| denial.clone()).collect()
    }

    pub fn get(&self, id: u64) -> Option<Notice> {
        self.kept.iter().find(|(kept, _)| *kept == id).map(|(_, notice)| notice.clone())
    }

    pub fn text(&self) -> String {
        self.kept.iter().flat_map(|(_, notice)| [notice.text.as_str(), "\n"]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::denials::DenialListener;

    #[test]
    fn a_denial_that_happens_again_counts_again() {
        let denial = |host: u64| NetworkDenial { target: host.to_string(), reason: String::new(), by_policy: true };
        let mut notices = Notices::default();
        for (time, host) in (0..1000).zip(0..).chain([(2000, 999), (2001, 999), (2002, 5)]) {
            notices.add_recent(Duration::from_secs(time), denial(host));
        }
        assert_eq!(notices.since(Duration::from_secs(2000)), [denial(999), denial(5)]);
        assert_eq!((notices.recent.len(), notices.since(Duration::ZERO).len()), (MAX_KEPT, MAX_HOSTS_SHOWN));
    }

    #[test]
    fn a_flood_is_told_once_for_each_host_and_within_bounds() {
        let (mut notices, (sender, told)) = (Notices::default(), std::sync::mpsc::channel());
        let mut listener = DenialListener::new(Box::new(move |text| sender.send(text.to_owned()).unwrap()));
        for (host, port) in (0..1000).flat_map(|host| [(host, 1), (host, 2), (host, 1)]) {
            let id = notices.add(Notice { host: host.to_string(), text: format!("{host}:{port}") });
            listener.tell(id, || notices.get(id));
        }
        let told: Vec<_> = told.try_iter().collect();
        assert_eq!((told.len(), &*told[0], &*told[1]), (MAX_HOSTS_SHOWN + 1, "0:1", "1:1"));
        assert!(told[MAX_HOSTS_SHOWN].contains("not shown"));
        assert_eq!((notices.text().lines().count(), notices.text().lines().last()), (MAX_KEPT, Some("999:2")));
    }
}
