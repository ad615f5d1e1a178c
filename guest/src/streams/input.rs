//! A command's standard input.

use std::os::fd::{AsFd, OwnedFd};

use cinderbox_protocol::frame::Kind;
use rustix::io::Errno;
use rustix::termios::SpecialCodeIndex;

use super::{COPY_LIMIT, enlarge_once};
use crate::connection::{Connection, Incoming};

/// How many reads and writes one call makes before other connections get their turn.
const STEPS_PER_TURN: usize = 32;

pub enum Input {
    /// Whatever the host still sends is discarded.
    Closed,
    Pipe {
        fd: OwnedFd,
        bulk_size: Option<usize>,
    },
    Terminal {
        master: OwnedFd,
        is_mid_line: bool,
        /// End-of-file characters that are yet to be typed.
        ends_left: u8,
    },
}

impl Input {
    pub fn pipe(fd: OwnedFd, bulk_size: usize) -> Self {
        Self::Pipe { fd, bulk_size: Some(bulk_size) }
    }

    pub fn terminal(master: OwnedFd) -> Self {
        Self::Terminal { master, is_mid_line: false, ends_left: 0 }
    }

    /// The connection will send no more. A terminal stays open for the next one.
    pub fn hang_up(&mut self) {
        if matches!(self, Self::Pipe { .. }) {
            *self = Self::Closed;
        }
    }

    pub fn is_open(&self) -> bool {
        !matches!(self, Self::Closed)
    }

    /// Ends the input. Returns false if a terminal is too full for that yet.
    pub fn close(&mut self) -> bool {
        if !matches!(self, Self::Terminal { ends_left: 1.., .. }) {
            self.end();
        }
        self.type_ends()
    }

    /// Passes on what the host has sent. Returns whether to call again without waiting for an event.
    pub fn receive(&mut self, connection: &mut Connection) -> bool {
        (0..STEPS_PER_TURN).all(|_| self.type_ends() && self.step(connection))
    }

    /// Returns whether anything moved.
    fn step(&mut self, connection: &mut Connection) -> bool {
        if let Self::Pipe { fd, bulk_size } = self
            && connection.unread_payload(Kind::Stdin) > COPY_LIMIT
        {
            enlarge_once(&*fd, bulk_size);
            match connection.splice_to(fd.as_fd()) {
                Ok(1..) => {}
                Err(Errno::AGAIN) => return false,
                Ok(0) | Err(_) => *self = Self::Closed,
            }
            return true;
        }
        match connection.next_in_stream() {
            Incoming::Payload(Kind::Stdin, []) => self.end(),
            Incoming::Payload(Kind::Stdin, bytes) => match self.write(bytes) {
                Some(len) => connection.consume(len),
                None => return false,
            },
            Incoming::Payload(_, bytes) => {
                let len = bytes.len();
                connection.consume(len);
            }
            Incoming::Nothing => return false,
            Incoming::Ended => {
                self.hang_up();
                return false;
            }
        }
        true
    }

    /// How many of `bytes` are dealt with, or `None` if the process must read first.
    pub fn write(&mut self, bytes: &[u8]) -> Option<usize> {
        let (Self::Pipe { fd, .. } | Self::Terminal { master: fd, .. }) = self else { return Some(bytes.len()) };
        match rustix::io::write(fd, bytes) {
            Ok(0) | Err(Errno::AGAIN) => None,
            Ok(len) => {
                if let Self::Terminal { is_mid_line, .. } = self {
                    *is_mid_line = !b"\n\r".contains(&bytes[len - 1]);
                }
                Some(len)
            }
            Err(_) => {
                *self = Self::Closed;
                Some(bytes.len())
            }
        }
    }

    fn end(&mut self) {
        match self {
            // In the middle of a line, the first such character only delivers the line.
            Self::Terminal { is_mid_line, ends_left, .. } => *ends_left = 1 + u8::from(std::mem::take(is_mid_line)),
            _ => *self = Self::Closed,
        }
    }

    /// Returns false if the terminal is too full to take them.
    fn type_ends(&mut self) -> bool {
        while let Self::Terminal { master, ends_left: ends_left @ 1.., .. } = self {
            let typed = rustix::termios::tcgetattr(&*master)
                .and_then(|modes| rustix::io::write(&*master, &[modes.special_codes[SpecialCodeIndex::VEOF]]));
            if typed == Err(Errno::AGAIN) {
                return false;
            }
            *ends_left -= 1;
        }
        true
    }
}
