//! The requests that name a job by its id. They also take one that has ended, and none of them holds a job up.

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};

use cinderbox_protocol::{Failure, Reply};
use rustix::fs::{Dir, FileType, Mode, OFlags};
use rustix::process::Pid;

use super::Server;
use super::requests::{DONE, Outcome, Wait};
use crate::error::{Error, Result};

/// An answer to a reader that follows ends once it has this much, which is all that the agent holds if that stalls.
/// Others get the whole log at once, so that a busy job leaves no holes in it.
const BATCH_LEN: usize = 64 << 10;

impl Server {
    #[inline(never)]
    pub(super) fn list_history(&mut self) -> Outcome {
        Outcome::Replies(self.history.newest_first().map(Reply::JobFacts).chain([Reply::Done]).collect())
    }

    /// `None` while the job runs.
    #[inline(never)]
    pub(super) fn job_ending(&mut self, id: u64) -> Option<Result<Outcome>> {
        match self.history.find(id) {
            Ok(entry) => entry.facts.end.map(|_| Ok(Outcome::Reply(Reply::JobFacts(entry.facts.clone())))),
            Err(error) => Some(Err(error)),
        }
    }

    /// `None` if the answer has to wait for more output.
    #[inline(never)]
    pub(super) fn read_job(&mut self, id: u64, from: u64, waits: bool) -> Option<Result<Outcome>> {
        let log = match self.history.find(id) {
            Ok(entry) => &entry.log,
            Err(error) => return Some(Err(error)),
        };
        let writer = self.commands.get_mut(id).filter(|command| !command.outputs.is_complete());
        let mut is_final = writer.is_none();
        // Whoever has seen a job end expects all of its output, and the rest is only a few turns away.
        let is_draining = writer.is_some_and(|command| !command.is_running() && !command.has_readers());
        if is_draining || waits && !is_final && log.end() <= from {
            return None;
        }
        let (mut pieces, mut len) = (Vec::new(), 0);
        for (kind, bytes) in log.read(from) {
            if waits && len >= BATCH_LEN {
                is_final = false;
                break;
            }
            len += bytes.len();
            pieces.push((kind, bytes.to_vec()));
        }
        let header = Reply::JobOutput { offset: from.max(log.start()), is_final };
        Some(Ok(Outcome::Output { header, pieces }))
    }

    #[inline(never)]
    pub(super) fn signal_job(&mut self, id: u64, signal: i32) -> Result<Outcome> {
        let ended = || Error::new(Failure::Other, format!("job {id} has ended"));
        // What a job has left in the background may outlive the memory of it.
        let Some(command) = self.commands.get_mut(id).filter(|command| command.job.is_some()) else {
            return self.history.find(id).and_then(|_| Err(ended()));
        };
        let mut others = Vec::new();
        if let Some(cgroup) = command.cgroup() {
            add_members(cgroup, &mut others);
        }
        if !command.is_running() && others.is_empty() {
            return Err(ended());
        } else if signal == libc::SIGKILL {
            return Ok(command.kill(&self.poller)?.map_or(DONE, |watch| Outcome::Wait(Wait::AllKilled(watch))));
        } else if command.is_running() {
            // A signal to the group also reaches a child that is being forked, which no list can have.
            let group = Pid::from_raw(command.pid().cast_signed());
            others.retain(|&pid| rustix::process::getpgid(Some(pid)).ok() != group);
            command.signal(signal, true)?;
        }
        for pid in others {
            // SAFETY: the call takes only numbers.
            unsafe { libc::kill(pid.as_raw_pid(), signal) };
        }
        Ok(DONE)
    }
}

/// Adds the processes of `cgroup`, and of those that a command has made inside it. Any of them may vanish meanwhile.
fn add_members(cgroup: BorrowedFd, members: &mut Vec<Pid>) {
    let open =
        |name: &std::ffi::CStr| rustix::fs::openat(cgroup, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    let mut list = String::new();
    if let Ok(file) = open(c"cgroup.procs") {
        let _ = std::fs::File::from(file).read_to_string(&mut list);
    }
    members.extend(list.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)));
    for entry in Dir::read_from(cgroup).into_iter().flatten().flatten() {
        if entry.file_type() == FileType::Directory
            && ![c".", c".."].contains(&entry.file_name())
            && let Ok(inner) = open(entry.file_name())
        {
            add_members(inner.as_fd(), members);
        }
    }
}
