//! A command's standard output and error, or its terminal.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cinderbox_protocol::frame::{Kind, MAX_PAYLOAD};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::backlog::Backlog;
use super::{COPY_LIMIT, enlarge_once, read_onto};
use crate::connection::Connection;

/// More than a terminal can hold. Unlike a pipe, it does not tell how much it holds.
const TERMINAL_CAPACITY: usize = 128 << 10;
const ABSORB_LIMIT: usize = 64 << 10;

/// All output of one command.
pub struct Outputs {
    streams: [Option<Output>; 2],
    /// The stream that sends next. They take turns, and a turn lasts until its frame is complete.
    turn: usize,
    pub backlog: Backlog,
}

impl Outputs {
    pub fn new(stdout: Output, stderr: Option<Output>) -> Self {
        Self { streams: [Some(stdout), stderr], turn: 0, backlog: Backlog::default() }
    }

    pub fn terminal(&self) -> Option<BorrowedFd<'_>> {
        self.iter().find(|output| output.is_terminal).map(|output| output.fd.as_fd())
    }

    pub fn notice(&mut self, kind: Kind, events: EventFlags) {
        if let Some(output) = self.iter_mut().find(|output| output.kind == kind) {
            output.readable |= events.contains(EventFlags::IN);
            output.hung_up = events.contains(EventFlags::HUP);
        }
    }

    /// Draws the line at the main process's exit: what is written from now on is not the command's output.
    pub fn mark_end(&mut self) {
        self.iter_mut().for_each(Output::mark_end);
    }

    /// Whether everything before the line has left.
    pub fn is_complete(&self) -> bool {
        self.iter().all(Output::is_complete)
    }

    /// Sends at most one frame of each stream. Returns whether to call again without waiting for an event.
    pub fn send(&mut self, connection: &mut Connection) -> bool {
        for _ in 0..self.streams.len() {
            if self.streams[self.turn].as_mut().is_some_and(|output| !output.send(connection)) {
                return false;
            }
            self.turn = (self.turn + 1) % self.streams.len();
        }
        self.iter().any(|output| output.readable && !output.is_complete())
    }

    /// Whether a message may be sent now.
    pub fn is_between_frames(&self) -> bool {
        self.iter().all(|output| output.frame_left == 0)
    }

    /// Forgets a half-sent frame, whose remaining bytes are still in their pipe.
    pub fn detach(&mut self) {
        self.iter_mut().for_each(|output| output.frame_left = 0);
    }

    /// Whether there is output that no connection will take.
    pub fn needs_absorbing(&self, is_attached: bool) -> bool {
        self.iter().any(|output| output.needs_absorbing(is_attached))
    }

    /// Reads some of that output, so that its writers go on: into the backlog, or from beyond the line into nothing.
    pub fn absorb(&mut self, is_attached: bool) {
        for output in self.streams.iter_mut().flatten().filter(|output| output.needs_absorbing(is_attached)) {
            let is_wanted = !output.is_complete();
            let mut bytes = Vec::new();
            output.read(&mut bytes, ABSORB_LIMIT);
            if is_wanted {
                self.backlog.push(output.kind, &bytes);
            }
        }
    }

    /// Like `absorb` with no connection attached, but `receive` takes the place of the backlog.
    pub fn drain(&mut self, mut receive: impl FnMut(Kind, Vec<u8>)) {
        for output in self.iter_mut().filter(|output| output.readable) {
            let (is_wanted, mut bytes) = (!output.is_complete(), Vec::new());
            output.read(&mut bytes, ABSORB_LIMIT);
            if is_wanted {
                receive(output.kind, bytes);
            }
        }
    }

    /// Closes the streams that are empty and have no writer left. Returns whether all are closed.
    pub fn close_spent(&mut self) -> bool {
        for stream in &mut self.streams {
            stream.take_if(|output| output.is_spent());
        }
        self.iter().next().is_none()
    }

    fn iter(&self) -> impl Iterator<Item = &Output> {
        self.streams.iter().flatten()
    }

    fn iter_mut(&mut self) -> impl Iterator<Item = &mut Output> {
        self.streams.iter_mut().flatten()
    }
}

/// The agent's end of one stream.
pub struct Output {
    fd: OwnedFd,
    kind: Kind,
    is_terminal: bool,
    bulk_size: Option<usize>,
    /// Stays set until the stream is seen empty: a writer that blocks on a pipe that was not empty causes no event.
    readable: bool,
    hung_up: bool,
    /// Bytes that a header has announced and that are still in the pipe.
    frame_left: usize,
    /// Once the main process has exited, the bytes that are still to be sent or kept.
    owed: Option<usize>,
}

impl Output {
    pub fn pipe(fd: OwnedFd, kind: Kind, bulk_size: usize) -> Self {
        let bulk_size = Some(bulk_size);
        Self { fd, kind, is_terminal: false, bulk_size, readable: false, hung_up: false, frame_left: 0, owed: None }
    }

    pub fn terminal(master: OwnedFd) -> Self {
        Self { is_terminal: true, bulk_size: None, ..Self::pipe(master, Kind::Stdout, 0) }
    }

    fn is_complete(&self) -> bool {
        self.owed == Some(0)
    }

    fn is_spent(&self) -> bool {
        self.hung_up && !self.readable
    }

    fn needs_absorbing(&self, is_attached: bool) -> bool {
        self.readable && (!is_attached || self.is_complete())
    }

    fn mark_end(&mut self) {
        let owed = match self.is_terminal {
            true => TERMINAL_CAPACITY,
            false if self.is_spent() => 0,
            false => self.pipe_len(),
        };
        self.owed = Some(owed);
        self.readable = owed > 0;
    }

    fn pipe_len(&self) -> usize {
        rustix::io::ioctl_fionread(&self.fd).ok().and_then(|len| len.try_into().ok()).unwrap_or(0)
    }

    /// Sends one frame, or the rest of one. Returns false if the connection must first take more.
    fn send(&mut self, connection: &mut Connection) -> bool {
        if self.frame_left == 0 && self.readable && !self.is_complete() {
            if !connection.make_room() {
                return false;
            }
            self.begin_frame(connection);
        }
        while self.frame_left > 0 {
            let Some(len) = connection.splice_from(self.fd.as_fd(), self.frame_left) else { return false };
            self.frame_left -= len;
            self.count(len);
        }
        true
    }

    fn begin_frame(&mut self, connection: &mut Connection) {
        let len = if self.is_terminal { COPY_LIMIT } else { self.pipe_len().min(self.owed.unwrap_or(usize::MAX)) };
        if len == 0 {
            self.found_empty();
        } else if len <= COPY_LIMIT {
            connection.queue_frame(self.kind, |payload| self.read(payload, len));
        } else {
            enlarge_once(&self.fd, &mut self.bulk_size);
            self.frame_left = len.min(MAX_PAYLOAD);
            connection.queue_header(self.kind, self.frame_left);
        }
    }

    /// Appends at most `limit` bytes to `buffer`, all from the same side of the line.
    fn read(&mut self, buffer: &mut Vec<u8>, limit: usize) {
        let mut left = self.owed.filter(|&owed| owed > 0).map_or(limit, |owed| owed.min(limit));
        while left > 0 {
            match read_onto(&self.fd, buffer, left) {
                Ok(len @ 1..) => {
                    left -= len;
                    self.count(len);
                }
                outcome => {
                    // A terminal that nobody has open answers EIO.
                    self.hung_up = outcome != Err(Errno::AGAIN);
                    return self.found_empty();
                }
            }
        }
    }

    fn count(&mut self, len: usize) {
        self.owed = self.owed.map(|owed| owed.saturating_sub(len));
        if self.hung_up && self.is_complete() {
            self.readable = false;
        }
    }

    fn found_empty(&mut self) {
        self.readable = false;
        self.owed = self.owed.map(|_| 0);
    }
}
