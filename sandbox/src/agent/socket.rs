//! A socket on which a deadline covers all reads and writes together, so that a trickle cannot stretch it.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

#[derive(Clone, Debug)]
pub struct TimedSocket {
    pub socket: Arc<UnixStream>,
    pub deadline: Option<Instant>,
}

impl TimedSocket {
    /// Runs `call`, whose argument says whether it may block.
    fn attempt(&self, ready: PollFlags, mut call: impl FnMut(bool) -> rustix::io::Result<usize>) -> io::Result<usize> {
        loop {
            let left = match self.deadline {
                Some(deadline) => Some(deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?),
                None => None,
            };
            match call(left.is_none()) {
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => {
                    let left = left.and_then(|left| Timespec::try_from(left).ok());
                    let _ = rustix::event::poll(&mut [PollFd::new(&self.socket, ready)], left.as_ref());
                }
                result => return Ok(result?),
            }
        }
    }

    /// Like `read`, but it fails with `WouldBlock` if nothing has arrived.
    pub fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::retry_on_intr(|| rustix::net::recv(&self.socket, &mut *buffer, RecvFlags::DONTWAIT))?.0)
    }
}

impl Read for TimedSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.attempt(PollFlags::IN, |block| {
            let flags = if block { RecvFlags::empty() } else { RecvFlags::DONTWAIT };
            rustix::net::recv(&self.socket, &mut *buffer, flags).map(|(len, _)| len)
        })
    }
}

impl Write for TimedSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(PollFlags::OUT, |block| {
            let flags = if block { SendFlags::NOSIGNAL } else { SendFlags::NOSIGNAL | SendFlags::DONTWAIT };
            rustix::net::send(&self.socket, bytes, flags)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
