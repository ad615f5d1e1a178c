//! Finds the pages that a guest has touched, from the monitor's own page tables.
//!
//! A page of a private mapping stops being file-backed when anyone writes to it. Unlike KVM's dirty log, that
//! costs the running guest nothing, and it catches what the devices write too.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use cinderbox_snapshot::PAGE;
use cinderbox_snapshot::changes::runs;
use rustix::thread::CapabilitySet;
use zerocopy::IntoBytes;

/// `_IOWR('f', 16, struct pm_scan_arg)`, since Linux 6.7.
pub const PAGEMAP_SCAN: libc::c_ulong = 0xc060_6610;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    /// Mapped, and still the page of the file.
    File,
    /// Present or swapped out, and this process's own.
    Private,
}

/// `struct pm_scan_arg`
#[repr(C)]
#[derive(Default)]
struct ScanArguments {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    regions: u64,
    regions_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

pub struct Pagemap(File);

impl Pagemap {
    /// Drops this thread's `CAP_SYS_ADMIN`. A file opened with it would show the host's physical addresses for good.
    pub fn open() -> io::Result<Self> {
        let mut capabilities = rustix::thread::capabilities(None)?;
        if capabilities.effective.contains(CapabilitySet::SYS_ADMIN) {
            capabilities.effective.remove(CapabilitySet::SYS_ADMIN);
            rustix::thread::set_capabilities(None, capabilities)?;
        }
        File::open("/proc/self/pagemap").map(Self)
    }

    /// The runs of pages with `backing`, in order and numbered from the start of `addresses`.
    pub(crate) fn find(&self, addresses: Range<u64>, backing: Backing) -> io::Result<Vec<Range<u64>>> {
        match self.scan(addresses.clone(), backing) {
            Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => self.read(addresses, backing),
            result => result,
        }
    }

    /// Whether a huge page is mapped at `address`. Linux before 6.7 cannot tell.
    pub fn is_huge(&self, address: u64) -> bool {
        const HUGE: u64 = 1 << 6;
        let query = ScanArguments { category_mask: HUGE, ..Default::default() };
        self.query(address..address + PAGE, query).is_ok_and(|found| !found.is_empty())
    }

    /// Skips empty page tables, so its cost follows what was touched and not the size of memory.
    fn scan(&self, addresses: Range<u64>, backing: Backing) -> io::Result<Vec<Range<u64>>> {
        const FILE: u64 = 1 << 2;
        const PRESENT_OR_SWAPPED: u64 = 1 << 3 | 1 << 4;
        let query = ScanArguments {
            category_inverted: if backing == Backing::Private { FILE } else { 0 },
            category_mask: FILE,
            category_anyof_mask: PRESENT_OR_SWAPPED,
            ..Default::default()
        };
        self.query(addresses, query)
    }

    /// The pages in the categories that `query` names.
    fn query(&self, addresses: Range<u64>, query: ScanArguments) -> io::Result<Vec<Range<u64>>> {
        let mut regions = [[0u64; 3]; 64];
        let mut found = Vec::new();
        let mut arguments = ScanArguments {
            size: size_of::<ScanArguments>() as u64,
            start: addresses.start,
            end: addresses.end,
            regions_len: regions.len() as u64,
            return_mask: query.category_mask,
            ..query
        };
        while arguments.start < addresses.end {
            arguments.regions = regions.as_mut_ptr().expose_provenance() as u64;
            // SAFETY: the kernel writes only to `arguments` and to at most `regions_len` entries of `regions`.
            let count = unsafe { libc::ioctl(self.0.as_raw_fd(), PAGEMAP_SCAN, &raw mut arguments) };
            let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
            let page = |address: u64| (address - addresses.start) / PAGE;
            found.extend(regions[..count].iter().map(|&[start, end, _]| page(start)..page(end)));
            arguments.start = arguments.walk_end;
        }
        Ok(found)
    }

    fn read(&self, addresses: Range<u64>, backing: Backing) -> io::Result<Vec<Range<u64>>> {
        const FILE: u64 = 1 << 61;
        const PRESENT_OR_SWAPPED: u64 = 1 << 63 | 1 << 62;
        const BATCH: usize = 8192;
        let matches =
            |entry: &u64| entry & PRESENT_OR_SWAPPED != 0 && (entry & FILE != 0) == (backing == Backing::File);
        let pages = (addresses.end - addresses.start) / PAGE;
        let (mut found, mut entries) = (Vec::new(), vec![0u64; BATCH]);
        for first in (0..pages).step_by(BATCH) {
            let entries = &mut entries[..BATCH.min(crate::to_usize(pages - first))];
            self.0.read_exact_at(entries.as_mut_bytes(), (addresses.start / PAGE + first) * 8)?;
            found.extend(runs(entries.iter().map(matches)).map(|run| first + run.start..first + run.end));
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests;
