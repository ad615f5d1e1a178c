//! The guest's buffers of one request, as one run of bytes however the guest spread them over descriptors.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use vm_memory::VolatileSlice;

/// The most parts that one system call takes.
const MAX_VECTORS: usize = 1024;

/// Every operation consumes the bytes that it moved from the front.
#[derive(Default)]
pub struct Buffers<'m> {
    slices: VecDeque<VolatileSlice<'m>>,
    len: usize,
}

impl<'m> Buffers<'m> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether one system call could still reach everything if `parts` more were added.
    pub fn has_room_for(&self, parts: usize) -> bool {
        self.slices.len() + parts <= MAX_VECTORS
    }

    pub fn push(&mut self, slice: VolatileSlice<'m>) {
        if !slice.is_empty() {
            self.len += slice.len();
            self.slices.push_back(slice);
        }
    }

    /// Moves the first `len` bytes, or all if there are fewer, to the end of `other`.
    pub fn move_to(&mut self, len: usize, other: &mut Self) {
        self.consume(len, |slice| other.push(slice));
    }

    /// Splits off the first `len` bytes, or all if there are fewer.
    pub fn take(&mut self, len: usize) -> Self {
        let mut front = Self::default();
        self.move_to(len, &mut front);
        front
    }

    /// Fills `bytes`. False if there are too few.
    #[must_use]
    pub fn read(&mut self, bytes: &mut [u8]) -> bool {
        let mut at = 0;
        self.consume(bytes.len(), |slice| at += slice.copy_to(&mut bytes[at..]));
        at == bytes.len()
    }

    /// Writes as much of `bytes` as fits.
    pub fn write(&mut self, mut bytes: &[u8]) {
        self.consume(bytes.len(), |slice| {
            slice.copy_from(bytes);
            bytes = &bytes[slice.len()..];
        });
    }

    pub fn fill_with_zeros(mut self) {
        static ZEROS: [u8; 4096] = [0; 4096];
        while !self.is_empty() {
            self.write(&ZEROS);
        }
    }

    /// Fills all buffers from `file`.
    pub fn read_from(self, file: &File, offset: u64) -> io::Result<()> {
        // SAFETY: the vectors describe guest memory, which stays mapped and which no Rust reference covers.
        self.transfer_all(offset, |vectors, count, at| unsafe { libc::preadv(file.as_raw_fd(), vectors, count, at) })
    }

    /// Writes all buffers to `file`.
    pub fn write_to(self, file: &File, offset: u64) -> io::Result<()> {
        // SAFETY: as in `read_from`.
        self.transfer_all(offset, |vectors, count, at| unsafe { libc::pwritev(file.as_raw_fd(), vectors, count, at) })
    }

    /// Receives what `socket` has, without waiting.
    pub fn receive(&mut self, socket: BorrowedFd<'_>) -> io::Result<usize> {
        // SAFETY: as in `read_from`.
        self.transfer(|vectors| unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message(vectors), libc::MSG_DONTWAIT) })
    }

    /// Sends what `socket` takes, without waiting.
    pub fn send(&mut self, socket: BorrowedFd<'_>) -> io::Result<usize> {
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: as in `read_from`.
        self.transfer(|vectors| unsafe { libc::sendmsg(socket.as_raw_fd(), &message(vectors), flags) })
    }

    fn transfer_all(mut self, mut offset: u64, call: impl Fn(*const libc::iovec, i32, i64) -> isize) -> io::Result<()> {
        while !self.is_empty() {
            let at = i64::try_from(offset).map_err(io::Error::other)?;
            match self.transfer(|vectors| call(vectors.as_ptr(), i32::try_from(vectors.len()).unwrap_or(0), at))? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                moved => offset += moved as u64,
            }
        }
        Ok(())
    }

    fn transfer(&mut self, call: impl Fn(&mut [libc::iovec]) -> isize) -> io::Result<usize> {
        let vector = |slice: &VolatileSlice<'_>| libc::iovec {
            iov_base: slice.ptr_guard_mut().as_ptr().cast(),
            iov_len: slice.len(),
        };
        let mut vectors: Vec<libc::iovec> = self.slices.iter().take(MAX_VECTORS).map(vector).collect();
        let moved = loop {
            match usize::try_from(call(&mut vectors)).map_err(|_| io::Error::last_os_error()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => break result?,
            }
        };
        self.consume(moved, drop);
        Ok(moved)
    }

    fn consume(&mut self, len: usize, mut each: impl FnMut(VolatileSlice<'m>)) {
        let mut left = len.min(self.len);
        self.len -= left;
        while left > 0
            && let Some(mut slice) = self.slices.pop_front()
        {
            if left < slice.len()
                && let Ok((front, rest)) = slice.split_at(left)
            {
                self.slices.push_front(rest);
                slice = front;
            }
            left -= slice.len();
            each(slice);
        }
    }
}

fn message(vectors: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: zeros are a valid `msghdr`, with no address and no control data.
    let empty: libc::msghdr = unsafe { std::mem::zeroed() };
    libc::msghdr { msg_iov: vectors.as_mut_ptr(), msg_iovlen: vectors.len(), ..empty }
}
