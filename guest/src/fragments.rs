//! Takes scattered free pages out of use, until memory runs short.
//!
//! Linux hands out the smallest free pieces first, and those lie among pages that a template shares with its clones. The
//! host would copy each 2 MiB in which a command writes to many. Side by side, the same pages need far fewer copies.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::error::{Context, Result};

const PAGE: usize = 4096;
const HUGE_ORDER: usize = 9;
const HUGE_PAGES: usize = 1 << HUGE_ORDER;

#[cold]
pub fn set_aside() -> Result<()> {
    occupy().or_cannot("set scattered pages aside")
}

fn occupy() -> io::Result<()> {
    let scattered = count(&fs::read_to_string("/proc/zoneinfo")?, &fs::read_to_string("/proc/buddyinfo")?);
    let (pagemap, len) = (File::open("/proc/self/pagemap")?, (scattered + HUGE_PAGES) * PAGE);
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let start = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, protection, MapFlags::PRIVATE) }?;
    // SAFETY: it is never unmapped, and nothing else refers to it.
    let pages = unsafe { std::slice::from_raw_parts_mut(start.cast::<u8>(), len) }.chunks_mut(PAGE);
    for (index, page) in pages.enumerate() {
        *std::hint::black_box(&mut page[0]) = 0;
        if index >= scattered && frame_of(page, &pagemap)?.is_multiple_of(HUGE_PAGES) {
            // The template now stores the 2 MiB that come next. If they were all zero, an idle clone's first write
            // there would cost it a whole huge page.
            page[0] = 1;
            break;
        }
    }
    // SAFETY: the contents are not used again. The agent's forks do without them, and the kernel may take them back.
    unsafe {
        mm::madvise(start, len, Advice::LinuxDontFork).and_then(|()| mm::madvise(start, len, Advice::LinuxFree))
    }?;
    Ok(())
}

fn frame_of(page: &[u8], pagemap: &File) -> io::Result<usize> {
    let mut entry = [0; 8];
    pagemap.read_exact_at(&mut entry, (page.as_ptr().addr() / PAGE * size_of::<u64>()) as u64)?;
    Ok(usize::from_ne_bytes(entry) & ((1 << 55) - 1))
}

/// The free pages on the CPUs' own lists, and in pieces smaller than a huge page.
fn count(zoneinfo: &str, buddyinfo: &str) -> usize {
    let number = |word: &str| word.trim().parse::<usize>().unwrap_or(0);
    let on_lists = zoneinfo.lines().filter_map(|line| line.trim_start().strip_prefix("count:")).map(number);
    let by_order = buddyinfo.lines().flat_map(|line| line.split_whitespace().skip(4).take(HUGE_ORDER).enumerate());
    on_lists.chain(by_order.map(|(order, pieces)| number(pieces) << order)).sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn whole_huge_pages_do_not_count() {
        let zoneinfo = "  pagesets\n    cpu: 0\n              count: 2365\n              high:  6959\n";
        let buddyinfo =
            "Node 0, zone    DMA32      2      1      0      0      0      0      0      0      3      3    113 \n";
        assert_eq!(super::count(zoneinfo, buddyinfo), 2365 + 2 + 2 + 3 * 256);
    }
}
