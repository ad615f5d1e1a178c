//! The stream of a save, from a monitor that was taken over. It acts as on a byte array or is refused, leaves earlier
//! saves alone, and stores no more than the machine holds.

use cinderbox_snapshot::{Caps, Contents, LayerId, LayerWriter, PAGE, Shape, Space, byte_len, changes};

use crate::heap;
use crate::input::Input;

const PAGES: u64 = 72;
const SHAPE: Shape = Shape { cpus: 1, memory: PAGES * PAGE, disk: PAGES * PAGE };
const ZEROS: u64 = 4;

pub fn changes(input: &mut Input<'_>) {
    let folder = tempfile::tempdir().unwrap();
    let mut writers = (0..).map(|id| LayerWriter::create(folder.path(), LayerId(id)).unwrap());
    // Memory and then disk, as the byte that fills each page.
    let mut saves = vec![(Contents::default(), vec![0; usize::try_from(2 * PAGES).unwrap()])];
    for _ in 0..=input.below(4) {
        let (base, mut model) = saves[saves.len() - 1].clone();
        let (mut stream, is_valid) = any_stream(input, &mut model);
        let is_damaged = input.one_in(4) && input.damage(&mut stream);
        let (writer, files) = (writers.next().unwrap(), folder.path().read_dir().unwrap().count());
        let received = heap::within(2 << 20, || changes::receive(&mut &stream[..], SHAPE, &base, writer));
        assert!(is_damaged || received.is_ok() == is_valid, "{received:?}");
        let Ok(mut contents) = received else {
            assert_eq!(folder.path().read_dir().unwrap().count(), files - 1, "a refused save left its layer");
            continue;
        };
        if input.one_in(3) {
            let caps = Caps { layers: 2, extents: 2 + input.below(3) };
            contents = contents.compact(caps, writers.next().unwrap()).unwrap();
            assert!(!contents.exceeds(caps));
        }
        assert!(contents.layers().iter().all(|layer| layer.pages <= 2 * PAGES), "a layer outgrew the machine");
        for space in [Space::Memory, Space::Disk] {
            contents.table(space).check(PAGES, &contents.layers()).unwrap();
        }
        if !is_damaged {
            saves.push((contents, model));
        }
    }
    let mut page = vec![0; byte_len(1)];
    for (contents, model) in &saves[1..] {
        let places = [Space::Memory, Space::Disk].into_iter().flat_map(|space| (0..PAGES).map(move |at| (space, at)));
        for ((space, at), &fill) in places.zip(model) {
            contents.read(space, at, &mut page).unwrap();
            assert!(page[0] == fill && page[1..] == page[..page.len() - 1], "page {at} of {space:?} is wrong");
        }
    }
}

/// A stream, and whether it keeps the rules. If it does, `model` has its changes.
fn any_stream(input: &mut Input<'_>, model: &mut [u8]) -> (Vec<u8>, bool) {
    let (mut stream, mut reached) = (Vec::new(), (1, 0));
    for _ in 0..input.below(6) {
        let (space, from) = if reached.0 == 1 && input.one_in(3) { (2, 0) } else { reached };
        let (zeros, count) = input.pick(&[(0, 1), (0, 2), (0, 3), (0, 5), (0, 1), (ZEROS, 16), (ZEROS, 15), (0, 66)]);
        let start = from + input.pick(&[0, 1, 3, 16]);
        let [kind, start, count] = [space | zeros, start, count].map(|usual| input.mostly(usual));
        stream.extend([kind, start, count].map(u64::to_le_bytes).as_flattened());
        let (space, has_data) = (kind & !ZEROS, kind & ZEROS == 0);
        let fits = start.checked_add(count).is_some_and(|end| end <= PAGES);
        if !(matches!(space, 1 | 2) && fits && (space, start) >= reached && count >= if has_data { 1 } else { 16 }) {
            stream.extend([0; 24]);
            return (stream, kind == 0);
        }
        reached = (space, start + count);
        let fills = [input.pick(&[1, 2, 0]), input.pick(&[1, 2, 0])];
        for (page, fill) in (start..start + count).zip(fills.into_iter().cycle()) {
            model[usize::try_from((space - 1) * PAGES + page).unwrap()] = if has_data { fill } else { 0 };
            stream.extend_from_slice(&vec![fill; byte_len(has_data.into())]);
        }
    }
    changes::Sender::new(&mut stream, Contents::default()).finish().unwrap();
    (stream, true)
}
