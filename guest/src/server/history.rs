//! What is remembered of jobs, while they run and after: their commands, their endings and their logs.
//!
//! All of it is in the agent's memory, which the workload's limit does not cover, so every part has a bound.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::UNIX_EPOCH;

use cinderbox_protocol::frame::Kind;
use cinderbox_protocol::{Bytes, Exit, Failure, JobEnd, JobFacts, MAX_JOB_COMMAND, Status};

use super::job_log::{CHUNK_LEN, JobLog};
use super::jobs::Spawn;
use crate::error::{Error, Result};
use crate::table::Table;

const MAX_ENDED: usize = 256;
/// Room for 1 MiB of output in whole chunks.
const DETACHED_LOG: usize = (1 << 20) + 4 * CHUNK_LEN;
/// A job that has a follower from its start seldom has its log read.
const FOLLOWED_LOG: usize = 5 * CHUNK_LEN;
/// The last lines of an ended job tell why it ended, so they outlast the older output of jobs that run.
const LAST_WORDS: usize = 2 * CHUNK_LEN;

pub struct History {
    entries: Table<Entry>,
    /// The ids of the jobs that have ended, in that order.
    ended: VecDeque<u64>,
    log_memory: usize,
    max_log_memory: usize,
}

pub struct Entry {
    pub facts: JobFacts,
    pub log: JobLog,
    max_log: usize,
    time_limit_ms: Option<u64>,
    is_overdue: bool,
}

impl History {
    pub fn new(max_log_memory: usize) -> Self {
        Self { entries: Table::new(), ended: VecDeque::new(), log_memory: 0, max_log_memory }
    }

    /// Only this forgets jobs, so that however many end at once, those who wait for them are told.
    pub fn begin(&mut self, id: u64, pid: u32, spawn: &Spawn) {
        for oldest in self.ended.drain(..self.ended.len().saturating_sub(MAX_ENDED)) {
            self.log_memory -= self.entries.remove(oldest).map_or(0, |entry| entry.log.memory());
        }
        let facts = JobFacts { id, pid, command: command_line(&spawn.start.argv), started_at: now(), end: None };
        let max_log = if spawn.is_detached { DETACHED_LOG } else { FOLLOWED_LOG };
        let time_limit_ms = spawn.time_limit_ms;
        self.entries.push(id, Entry { facts, log: JobLog::default(), max_log, time_limit_ms, is_overdue: false });
    }

    pub fn mark_overdue(&mut self, id: u64) {
        if let Some(entry) = self.entries.get_mut(id) {
            entry.is_overdue = true;
        }
    }

    pub fn end(&mut self, id: u64, exit: Exit) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        // It may have ended by itself just before the kill.
        let was_killed = entry.is_overdue && exit.status == Status::Signal(9);
        let exceeded_limit_ms = entry.time_limit_ms.filter(|_| was_killed);
        entry.facts.end = Some(JobEnd { exit, ended_at: now(), exceeded_limit_ms });
        self.ended.push_back(id);
    }

    pub fn find(&mut self, id: u64) -> Result<&Entry> {
        let missing = || Error::new(Failure::NotFound, format!("there is no job {id}"));
        self.entries.get_mut(id).map(|entry| &*entry).ok_or_else(missing)
    }

    pub fn newest_first(&mut self) -> impl Iterator<Item = JobFacts> {
        self.entries.newest_first().map(|(_, entry)| entry.facts.clone())
    }

    pub fn log(&mut self, id: u64, kind: Kind, bytes: &[u8]) {
        let Some(entry) = self.entries.get_mut(id) else { return };
        self.log_memory -= entry.log.memory();
        entry.log.push(kind, bytes);
        entry.log.shrink_to(entry.max_log);
        self.log_memory += entry.log.memory();
        while self.log_memory > self.max_log_memory {
            // The long logs of ended jobs give way first, from the oldest on, and then the longest of all.
            let rank = |entry: &&mut Entry| {
                let end = entry.facts.end.filter(|_| entry.log.memory() > LAST_WORDS);
                (end.map(|end| Reverse((end.ended_at, entry.facts.id))), entry.log.memory())
            };
            let Some(loser) = self.entries.newest_first().map(|(_, entry)| entry).max_by_key(rank) else { return };
            let before = loser.log.memory();
            loser.log.shrink_to(before - before.div_ceil(16));
            self.log_memory -= before - loser.log.memory();
        }
    }
}

fn command_line(argv: &[Bytes]) -> Bytes {
    let bytes = argv.iter().flat_map(|argument| argument.iter().copied().chain([0]));
    bytes.take(MAX_JOB_COMMAND).collect::<Vec<_>>().into()
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

#[cfg(test)]
mod tests {
    use cinderbox_protocol::Start;

    use super::*;

    fn begin(history: &mut History, id: u64) {
        let spawn = Spawn { start: Start::default(), label: String::new(), time_limit_ms: Some(5), is_detached: true };
        history.begin(id, 2, &spawn);
    }

    fn end(history: &mut History, id: u64, status: Status) {
        history.end(id, Exit { status, out_of_memory: false, cpu_us: 0, peak_memory: 0 });
    }

    #[test]
    fn the_jobs_that_ended_first_are_forgotten_first() {
        let mut history = History::new(1 << 20);
        (1..=300).for_each(|id| begin(&mut history, id));
        history.log(3, Kind::Stdout, b"gone");
        (3..=300).chain([1]).for_each(|id| end(&mut history, id, Status::Code(0)));
        assert_eq!(history.newest_first().count(), 300);
        begin(&mut history, 301);
        let kept: Vec<_> = history.newest_first().map(|facts| facts.id).collect();
        assert_eq!(kept, (46..=301).rev().chain([2, 1]).collect::<Vec<_>>());
        assert_eq!(history.log_memory, 0);
    }

    #[test]
    fn logs_share_a_bound_and_short_ones_stay_whole() {
        let mut history = History::new(3 << 20);
        for id in 1..=10 {
            begin(&mut history, id);
            history.log(id, Kind::Stdout, &vec![7; if id == 1 { 100 } else { 1 << 20 }]);
            end(&mut history, id, Status::Code(0));
        }
        let logs: Vec<_> = history.entries.take_all().map(|entry| entry.log).collect();
        assert!(logs.iter().map(JobLog::memory).sum::<usize>() <= 3 << 20);
        assert!(logs.iter().all(|log| log.start() < log.end()));
        assert_eq!([0, 1, 8, 9].map(|index| logs[index].start() == 0), [true, false, true, true]);
    }

    #[test]
    fn only_a_job_that_its_limit_killed_has_exceeded_it() {
        let mut history = History::new(0);
        let cases =
            [(true, Status::Signal(9), Some(5)), (true, Status::Code(0), None), (false, Status::Signal(9), None)];
        for (id, (is_overdue, status, exceeded)) in (1..).zip(cases) {
            begin(&mut history, id);
            if is_overdue {
                history.mark_overdue(id);
            }
            end(&mut history, id, status);
            assert_eq!(history.find(id).unwrap().facts.end.unwrap().exceeded_limit_ms, exceeded);
        }
    }
}
