//! What a build tells its client. Entries never move, since the client asks for them by their offset.

use std::collections::VecDeque;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use crate::{lock, log};

/// For the commands' output. The build's own lines are bounded by its steps.
const MAX_BYTES: usize = 1 << 20;
/// What an entry costs beyond its text.
const OVERHEAD: usize = 80;
/// How many of a step's last lines a failure shows.
const TAIL: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Clone)]
pub struct LogEntry {
    pub time: i64,
    pub level: Level,
    pub step: Option<String>,
    pub message: String,
}

#[derive(Default)]
pub struct BuildLog(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    entries: Vec<LogEntry>,
    bytes: usize,
    step: Option<String>,
    /// Of the current step, even if the log is full.
    tail: VecDeque<LogEntry>,
}

impl BuildLog {
    pub fn begin_step(&self, step: &str) {
        let mut contents = lock(&self.0);
        contents.step = Some(step.into());
        contents.tail.clear();
    }

    pub fn step(&self) -> Option<String> {
        lock(&self.0).step.clone()
    }

    pub fn info(&self, message: &str) {
        self.add(Level::Info, message);
    }

    /// When the log is full, it still takes the title of each step, which begins with its number in brackets.
    pub fn add(&self, level: Level, message: &str) {
        let contents = &mut *lock(&self.0);
        let entry = LogEntry { time: log::now(), level, step: contents.step.clone(), message: message.into() };
        if contents.tail.len() == TAIL {
            contents.tail.pop_front();
        }
        contents.tail.push_back(entry.clone());
        let was_full = contents.bytes > MAX_BYTES;
        contents.bytes = contents.bytes.saturating_add(message.len() + OVERHEAD);
        if contents.bytes <= MAX_BYTES || level > Level::Info || message.starts_with('[') {
            contents.entries.push(entry.clone());
        }
        if contents.bytes > MAX_BYTES && !was_full {
            let message = "the log is full, so further output is left out".into();
            contents.entries.push(LogEntry { level: Level::Warn, message, ..entry });
        }
    }

    /// `offset` counts the entries of at least that `level`.
    pub fn page(&self, level: Level, offset: usize, limit: usize) -> Vec<LogEntry> {
        lock(&self.0).entries.iter().filter(|entry| entry.level >= level).skip(offset).take(limit).cloned().collect()
    }

    pub fn tail(&self) -> Vec<LogEntry> {
        lock(&self.0).tail.iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_but_steps_failures_and_the_last_lines_get_through() {
        let log = BuildLog::default();
        (0..100_000).for_each(|line| log.info(&format!("  | {line}")));
        log.info("[2/2] RUN false");
        log.info("  | why");
        log.add(Level::Error, "it failed");
        let all: Vec<_> = log.page(Level::Debug, 0, usize::MAX).into_iter().map(|entry| entry.message).collect();
        assert!(all.len() < MAX_BYTES / OVERHEAD);
        assert_eq!(
            all[all.len() - 3..],
            ["the log is full, so further output is left out", "[2/2] RUN false", "it failed"]
        );
        assert_eq!(log.page(Level::Info, 5, 1)[0].message, "  | 5");
        assert_eq!((log.tail().len(), &*log.tail()[TAIL - 2].message), (TAIL, "  | why"));
    }
}
