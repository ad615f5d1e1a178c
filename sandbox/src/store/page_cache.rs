//! Hints to the host on how to cache a layer. They save time, and change no byte.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use cinderbox_snapshot::{HUGE_PAGES, byte_len};
use rustix::fs::FallocateFlags;
use rustix::mm::{self, MapFlags, ProtFlags};

/// Since Linux 6.1.
const MADV_COLLAPSE: libc::c_int = 25;
/// Making a huge page may have to compact memory or wait for other CPUs. From here on, small pages would be quicker.
const SLOWEST_COLLAPSE: Duration = Duration::from_millis(2);

/// Asks the host to cache a layer in huge pages, which makes restores faster for as long as they stay cached.
/// tmpfs and file systems with large folios can. So can others, where Linux has huge pages for program code.
pub fn use_huge_pages(layer: &File) -> io::Result<()> {
    let len = layer.metadata()?.len();
    rustix::fs::fadvise(layer, 0, None, rustix::fs::Advice::DontNeed)?;
    advise(layer, 0..len, &[libc::MADV_HUGEPAGE, libc::MADV_POPULATE_READ, MADV_COLLAPSE])
}

/// Allocates the `span` of one huge page at once, where the file system would do so page by page as it is written.
/// An error means that further calls are not worth their time.
pub fn reserve(layer: &File, span: Range<u64>) -> io::Result<()> {
    match rustix::fs::fstatfs(layer)?.f_type {
        libc::EXT4_SUPER_MAGIC => {
            Ok(rustix::fs::fallocate(layer, FallocateFlags::empty(), span.start, span.end - span.start)?)
        }
        libc::TMPFS_MAGIC => {
            // Linux makes a huge page only within the file, and only where there is a small one.
            layer.write_all_at(&[0], span.end - 1)?;
            let began = Instant::now();
            advise(layer, span, &[MADV_COLLAPSE])?;
            if began.elapsed() < SLOWEST_COLLAPSE { Ok(()) } else { Err(io::ErrorKind::TimedOut.into()) }
        }
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}

/// Gives each piece of `advice` for the whole huge pages in `bytes`, and returns what came of the last.
fn advise(file: &File, bytes: Range<u64>, advice: &[libc::c_int]) -> io::Result<()> {
    let huge_page = byte_len(HUGE_PAGES);
    let len = usize::try_from(bytes.end - bytes.start).map_err(io::Error::other)? / huge_page * huge_page;
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let room =
        unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len + huge_page, ProtFlags::empty(), MapFlags::PRIVATE) }?;
    let (aligned, flags) = (room.map_addr(|at| at.next_multiple_of(huge_page)), MapFlags::PRIVATE | MapFlags::FIXED);
    // SAFETY: this replaces a part of `room`, and its contents are never touched here.
    let map = |protection| unsafe { mm::mmap(aligned, len, protection, flags, file, bytes.start) };
    let mapped = map(ProtFlags::READ | ProtFlags::EXEC).or_else(|_| map(ProtFlags::READ));
    let mut outcome = mapped.map(drop).map_err(io::Error::from);
    for &advice in advice.iter().filter(|_| mapped.is_ok()) {
        // SAFETY: this module's advice never changes what the mapping holds.
        let status = unsafe { libc::madvise(aligned, len, advice) };
        outcome = if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    }
    // SAFETY: nothing refers to the mapping.
    unsafe { mm::munmap(room, len + huge_page) }?;
    outcome
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::sync::Mutex;

    use cinderbox_snapshot::{LayerId, LayerWriter, PAGE, Reserve, checksum};

    use super::*;

    fn in_each_place(reserve: Reserve, test: impl Fn(LayerWriter)) {
        for place in [std::env::temp_dir(), "/dev/shm".into()] {
            let folder = tempfile::tempdir_in(place).unwrap();
            test(LayerWriter::create(folder.path(), LayerId(1)).unwrap().reserving(reserve));
        }
    }

    #[test]
    fn a_layer_has_just_its_own_bytes_and_reserves_until_that_fails() {
        static MEBIBYTES: Mutex<Vec<Range<u64>>> = Mutex::new(Vec::new());
        let fails_at_8_mib: Reserve = |layer, span| {
            MEBIBYTES.lock().unwrap().push(span.start >> 20..span.end >> 20);
            let _ = reserve(layer, span.clone());
            if span.start < 8 << 20 { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
        };
        for (pages, reserved) in [(1024, vec![]), (1539, vec![4..6, 6..8]), (2607, vec![4..6, 6..8, 8..10])] {
            let bytes: Vec<u8> = (0..=250).cycle().take(byte_len(pages)).collect();
            in_each_place(fails_at_8_mib, |mut writer| {
                // A short part waits in a batch. Such a part crosses page 1024, and a long one page 1536.
                for part in bytes.chunks(byte_len(93)) {
                    let (short, long) = part.split_at(part.len().min(byte_len(3)));
                    writer.append(short).and_then(|()| writer.append(long)).unwrap();
                }
                let (layer, file) = writer.finish().unwrap().unwrap();
                assert_eq!([checksum(&file).unwrap(), layer.crc32], [crc32fast::hash(&bytes); 2]);
                assert_eq!(std::mem::take(&mut *MEBIBYTES.lock().unwrap()), reserved);
            });
        }
    }

    #[test]
    fn holes_stay_holes() {
        in_each_place(reserve, |mut writer| {
            for _ in 0..512 {
                writer.append(&[1; 4096]).and_then(|()| writer.append_zeros(15)).unwrap();
            }
            let (_, file) = writer.finish().unwrap().unwrap();
            let pages = file.metadata().unwrap().blocks() * 512 / PAGE;
            assert!(pages < 4 * 512, "512 pages take the room of {pages}");
        });
    }
}
