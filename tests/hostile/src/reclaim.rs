//! The messages with which a guest gives memory back. Only what it names is lost, and only in its own memory.

use std::sync::Arc;

use cinderbox_snapshot::Table;
use cinderbox_vmm::Pagemap;
use cinderbox_vmm::reclaim::Reclaimer;
use rustix::mm::{MapFlags, ProtFlags};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};
use zerocopy::IntoBytes;

use crate::heap;
use crate::input::Input;

const PAGE: usize = 4096;
/// The first frame and the length of each region. The second ends inside a block.
const REGIONS: [(usize, usize); 2] = [(0, 1024), (1 << 20, 768)];
const PAGES: usize = REGIONS[0].1 + REGIONS[1].1;
const LIST_PAGES: u32 = 2;
const RELEASE: u32 = 3;

pub fn reclaim(bytes: &[u8]) {
    let (input, access) = (&mut Input(bytes), ProtFlags::READ | ProtFlags::WRITE);
    // One page on each side stands for the monitor's own memory.
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let all =
        unsafe { rustix::mm::mmap_anonymous(std::ptr::null_mut(), (PAGES + 2) * PAGE, access, MapFlags::PRIVATE) };
    let all = all.unwrap().cast::<u8>();
    let last_byte = |page: usize| all.wrapping_add((page + 1) * PAGE - 1);
    let mut is_marked: Vec<_> = (0..PAGES + 2).map(|page| page % 3 == 0 || page == PAGES + 1).collect();
    // SAFETY: each byte is in the mapping, to which there is no reference.
    (0..PAGES + 2).filter(|page| is_marked[*page]).for_each(|page| unsafe { last_byte(page).write_volatile(1) });
    let guest = describe(all.wrapping_add(PAGE));
    let mut reclaimer = Reclaimer::new(guest.clone(), Arc::new(Pagemap::open().unwrap()), Table::default());
    for _ in 0..input.below(8) {
        let frame = |input: &mut Input<'_>| {
            let (first, len) = input.pick(&REGIONS);
            let usual = u32::try_from(first + input.below(len + 2)).unwrap();
            input.mostly(usual)
        };
        let runs = input.list(6, |input| [frame(input), input.pick(&[1, 1, 3, 512, 700, u32::MAX, 0])]);
        let (action, count) =
            (input.pick(&[1, LIST_PAGES, RELEASE, RELEASE, 4, 0]), u32::try_from(runs.len()).unwrap());
        let mut message = [[0; 2]; 256];
        (message[0], message[1]) = ([action, input.mostly(count)], [frame(input), input.number()]);
        message[2..][..runs.len()].copy_from_slice(&runs);
        guest.write_slice(message.as_bytes(), GuestAddress(0)).unwrap();
        let is_elsewhere = input.one_in(16);
        heap::within(64 << 10, || reclaimer.serve(if is_elsewhere { u32::MAX - 100 } else { 0 }));
        if action == RELEASE && !is_elsewhere {
            for &[frame, len] in runs.iter().take(message[0][1] as usize) {
                if len == u32::MAX {
                    // It uses up all that one message may release.
                    break;
                }
                pages_of(frame, len).into_iter().flatten().for_each(|page| is_marked[page + 1] = false);
            }
        } else if matches!(action, 1 | LIST_PAGES) && !is_elsewhere {
            guest.read_slice(message.as_mut_bytes(), GuestAddress(0)).unwrap();
            let listed = &message[2..][..message[0][1] as usize];
            assert!(listed.iter().all(|&[frame, len]| pages_of(frame, len).is_some()), "it listed other memory");
        }
    }
    // SAFETY: as above.
    let found: Vec<_> = (0..PAGES + 2).map(|page| unsafe { last_byte(page).read_volatile() } == 1).collect();
    drop((reclaimer, guest));
    // SAFETY: nothing uses the mapping any more.
    unsafe { rustix::mm::munmap(all.cast(), (PAGES + 2) * PAGE) }.unwrap();
    assert!(found == is_marked, "other pages were released than those that were named");
}

fn describe(mut start: *mut u8) -> GuestMemoryMmap {
    let (access, flags) =
        ((ProtFlags::READ | ProtFlags::WRITE).bits().cast_signed(), MapFlags::PRIVATE.bits().cast_signed());
    let regions = REGIONS.map(|(frame, len)| {
        // SAFETY: the regions lie in the mapping, which outlives them.
        let region = unsafe { MmapRegion::build_raw(start, len * PAGE, access, flags) }.unwrap();
        start = start.wrapping_add(len * PAGE);
        GuestRegionMmap::new(region, GuestAddress((frame * PAGE) as u64)).unwrap()
    });
    GuestMemoryMmap::from_regions(regions.into()).unwrap()
}

/// Those of a run that lies in one region.
fn pages_of(frame: u32, len: u32) -> Option<std::ops::Range<usize>> {
    let (frame, len) = (frame as usize, len as usize);
    let index = REGIONS.iter().position(|&(first, size)| first <= frame && frame + len <= first + size)?;
    let start = index * REGIONS[0].1 + frame - REGIONS[index].0;
    Some(start..start + len)
}
