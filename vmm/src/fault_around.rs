//! Turns fault-around off, so that the page tables show what a guest has touched and not its neighbours too.
//!
//! Linux maps up to 16 pages around a fault in a file, except in memory that is registered with a userfaultfd.
//! No page is ever write-protected here, so no fault is ever reported.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::mm::UserfaultfdFlags;

/// `_IOWR(0xaa, 0x3f, struct uffdio_api)`
const UFFDIO_API: libc::c_ulong = 0xc018_aa3f;
/// `_IOWR(0xaa, 0x00, struct uffdio_register)`
pub const UFFDIO_REGISTER: libc::c_ulong = 0xc020_aa00;

pub struct FaultAround(OwnedFd);

impl FaultAround {
    /// Call it before the filters. It needs Linux 6.7, and a container may forbid it.
    pub fn open() -> io::Result<Self> {
        const USER_MODE_ONLY: UserfaultfdFlags = UserfaultfdFlags::from_bits_retain(1);
        const API: u64 = 0xaa;
        // Only with this feature can any file be registered.
        const WP_ASYNC: u64 = 1 << 15;
        // SAFETY: the descriptor never resolves a fault, and so changes no memory.
        let this = Self(unsafe { rustix::mm::userfaultfd(USER_MODE_ONLY | UserfaultfdFlags::CLOEXEC) }?);
        this.control(UFFDIO_API, [API, WP_ASYNC, 0, 0]).map(|()| this)
    }

    pub fn stop_in(self, addresses: Range<u64>) {
        const MODE_WP: u64 = 2;
        if self.control(UFFDIO_REGISTER, [addresses.start, addresses.end - addresses.start, MODE_WP, 0]).is_ok() {
            // Closing it would undo that.
            std::mem::forget(self);
        }
    }

    fn control(&self, request: libc::c_ulong, mut argument: [u64; 4]) -> io::Result<()> {
        // SAFETY: both requests read and write no more than `argument`.
        let result = unsafe { libc::ioctl(self.0.as_raw_fd(), request, argument.as_mut_ptr()) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}
