//! Carries bytes between a command and its connection.
//!
//! Small amounts are copied, so that they share a packet with their neighbours. Large ones are spliced: they stay
//! in the kernel, whose pipe and socket buffers then provide the back-pressure.

mod backlog;
mod input;
mod output;

use std::os::fd::{AsFd, BorrowedFd};

use cinderbox_protocol::TerminalSize;
use rustix::io;
use rustix::termios::Winsize;

pub use input::Input;
pub use output::{Output, Outputs};

/// The most bytes that are copied at once. Anything larger counts as bulk.
pub const COPY_LIMIT: usize = 16 << 10;

/// Reads at most `limit` bytes onto the end of `buffer`, touching no memory beyond them.
pub fn read_onto(from: impl AsFd, buffer: &mut Vec<u8>, limit: usize) -> io::Result<usize> {
    buffer.reserve(limit);
    let len = io::read(from, &mut buffer.spare_capacity_mut()[..limit])?.0.len();
    // SAFETY: the read initialized the first `len` bytes of the spare capacity.
    unsafe { buffer.set_len(buffer.len() + len) };
    Ok(len)
}

pub fn resize_terminal(master: BorrowedFd, TerminalSize { rows, columns }: TerminalSize) -> io::Result<()> {
    rustix::termios::tcsetwinsize(master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })
}

/// Grows `pipe` the first time that it carries bulk data. If the kernel refuses, the pipe is merely slower.
fn enlarge_once(pipe: impl AsFd, size: &mut Option<usize>) {
    if let Some(size) = size.take() {
        let _ = rustix::pipe::fcntl_setpipe_size(pipe, size);
    }
}

#[cfg(test)]
mod tests;
