use rustix::mm::{Advice, madvise};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

use super::*;
use crate::to_usize;

/// More than one batch of `read`.
const PAGES: u64 = 9000;

struct Mapping(MmapRegion);

impl Mapping {
    /// A private mapping of `file`, or of zeros.
    fn new(file: Option<File>) -> Self {
        let flags = libc::MAP_PRIVATE | if file.is_none() { libc::MAP_ANONYMOUS } else { 0 };
        let (file, protection) = (file.map(|file| FileOffset::new(file, 0)), libc::PROT_READ | libc::PROT_WRITE);
        let mapping = Self(MmapRegion::build(file, to_usize(PAGES * PAGE), protection, flags).unwrap());
        // A kernel without huge pages refuses this, and does not need it.
        let _ = mapping.advise(0..PAGES, Advice::LinuxNoHugepage);
        mapping
    }

    fn of_file() -> Self {
        let file = tempfile::tempfile().unwrap();
        file.set_len(PAGES * PAGE).unwrap();
        Self::new(Some(file))
    }

    fn advise(&self, pages: Range<u64>, advice: Advice) -> rustix::io::Result<()> {
        let start = self.0.as_ptr().wrapping_add(to_usize(pages.start * PAGE));
        // SAFETY: the pages are in the mapping, to which no reference exists.
        unsafe { madvise(start.cast(), to_usize((pages.end - pages.start) * PAGE), advice) }
    }

    fn write(&self, pages: &[u64]) {
        pages.iter().for_each(|page| self.0.as_volatile_slice().write_obj(1u8, to_usize(page * PAGE)).unwrap());
    }

    fn read(&self, page: u64) {
        std::hint::black_box(self.0.as_volatile_slice().read_obj::<u8>(to_usize(page * PAGE)).unwrap());
    }

    /// The pages with `backing`. `find` scans where the host can, and must agree with plain reading.
    fn pages(&self, backing: Backing) -> Vec<u64> {
        let (pagemap, start) = (Pagemap::open().unwrap(), self.0.as_ptr().addr() as u64);
        let addresses = start..start + PAGES * PAGE;
        let [found, read] = [pagemap.find(addresses.clone(), backing), pagemap.read(addresses, backing)]
            .map(|runs| runs.unwrap().into_iter().flatten().collect::<Vec<_>>());
        assert_eq!(found, read);
        found
    }
}

#[test]
fn an_untouched_mapping_has_no_pages() {
    let mapping = Mapping::of_file();
    assert_eq!([Backing::File, Backing::Private].map(|backing| mapping.pages(backing).len()), [0, 0]);
}

#[test]
fn exactly_the_written_pages_are_private() {
    let written = [0, 1, 700, 8191, 8192, PAGES - 1];
    for mapping in [Mapping::of_file(), Mapping::new(None)] {
        mapping.write(&written);
        assert_eq!(mapping.pages(Backing::Private), written);
    }
}

#[test]
fn a_page_that_was_only_read_still_belongs_to_the_file() {
    let mapping = Mapping::of_file();
    mapping.read(40);
    mapping.write(&[41]);
    let of_file = mapping.pages(Backing::File);
    assert!(of_file.contains(&40) && !of_file.contains(&41), "{of_file:?}");
    assert_eq!(mapping.pages(Backing::Private), [41]);
}

#[test]
fn more_runs_than_one_scan_returns_are_all_found() {
    for count in [255, 256, 257, 3000] {
        let (mapping, written) = (Mapping::new(None), (0..count).map(|run| 3 * run).collect::<Vec<_>>());
        mapping.write(&written);
        assert_eq!(mapping.pages(Backing::Private), written);
    }
}

#[test]
fn a_page_that_a_system_call_filled_is_private() {
    let mapping = Mapping::of_file();
    let mut source = File::open("/dev/zero").unwrap();
    mapping.0.as_volatile_slice().read_exact_volatile_from(to_usize(5 * PAGE), &mut source, 8).unwrap();
    assert_eq!(mapping.pages(Backing::Private), [5]);
}

#[test]
fn a_discarded_page_is_no_longer_private() {
    let mapping = Mapping::of_file();
    mapping.write(&[3, 4]);
    mapping.advise(3..4, Advice::LinuxDontNeed).unwrap();
    assert_eq!(mapping.pages(Backing::Private), [4]);
}

#[test]
fn even_root_learns_no_physical_address() {
    const PRESENT: u64 = 1 << 63;
    const FRAME: u64 = (1 << 55) - 1;
    let (mapping, mut entry) = (Mapping::new(None), 0u64);
    mapping.write(&[0]);
    let offset = mapping.0.as_ptr().addr() as u64 / PAGE * 8;
    Pagemap::open().unwrap().0.read_exact_at(entry.as_mut_bytes(), offset).unwrap();
    assert_eq!(entry & (PRESENT | FRAME), PRESENT);
}
