//! Writing, opening and verifying a snapshot's folder.

use std::fs;
use std::io::ErrorKind;

use cinderbox_snapshot::{Contents, Error, IMAGE_FILE, Manifest, STATE_FILE, Snapshot, Space};

use crate::{Folder, fills};

const LAYER_FILE: &str = "layer-0000000000000001";

/// A folder with an image and one layer, and the manifest that would complete it.
fn unfinished() -> (Folder, Manifest) {
    let folder = Folder::new();
    let contents = folder.save(&Contents::default(), &[(Space::Memory, 1, vec![1, 2]), (Space::Disk, 0, vec![3])]);
    fs::write(folder.root.path().join(IMAGE_FILE), b"image").unwrap();
    let [memory, disk] = crate::SPACES.map(|space| contents.table(space).clone());
    let mut manifest = Manifest { layers: contents.layers(), memory, disk, ..crate::state::manifest() };
    manifest.guest.image.crc32 = crc32fast::hash(b"image");
    (folder, manifest)
}

/// Opens a snapshot after `damage` to the file `name`. A file left with no bytes is removed.
fn open_damaged(name: &str, damage: fn(&mut Vec<u8>)) -> Result<Snapshot, Error> {
    let (folder, manifest) = unfinished();
    manifest.write(folder.root.path()).unwrap();
    let path = folder.root.path().join(name);
    let mut bytes = fs::read(&path).unwrap();
    damage(&mut bytes);
    fs::remove_file(&path).unwrap();
    if !bytes.is_empty() {
        fs::write(&path, bytes).unwrap();
    }
    Snapshot::open(folder.root.path())
}

#[test]
fn an_open_snapshot_is_whole_even_after_its_folder_is_removed() {
    let (folder, manifest) = unfinished();
    manifest.write(folder.root.path()).unwrap();
    let snapshot = Snapshot::open(folder.root.path()).unwrap();
    folder.root.close().unwrap();
    snapshot.verify().unwrap();
    assert_eq!(snapshot.manifest, manifest);
    assert_eq!(fills(&snapshot.contents, Space::Memory)[..4], [0, 1, 2, 0]);
    assert_eq!(fills(&snapshot.contents, Space::Disk)[..2], [3, 0]);
}

#[test]
fn a_short_or_missing_file_is_named_as_truncated() {
    for name in [LAYER_FILE, IMAGE_FILE] {
        for result in [open_damaged(name, Vec::clear), open_damaged(name, |bytes| bytes.truncate(bytes.len() - 1))] {
            assert!(matches!(&result, Err(Error::Truncated(why)) if why.contains(name)), "{result:?}");
        }
    }
}

#[test]
fn a_file_that_grew_is_named_as_altered() {
    for name in [LAYER_FILE, IMAGE_FILE, STATE_FILE] {
        let result = open_damaged(name, |bytes| bytes.push(0));
        assert!(matches!(&result, Err(Error::Altered(what)) if what.contains(name)), "{result:?}");
    }
}

#[test]
fn verifying_names_the_file_in_which_a_bit_flipped() {
    for name in [LAYER_FILE, IMAGE_FILE] {
        let result = open_damaged(name, |bytes| *bytes.last_mut().unwrap() ^= 1).unwrap().verify();
        assert!(matches!(&result, Err(Error::Altered(what)) if what.contains(name)), "{result:?}");
    }
}

#[test]
fn a_folder_without_a_state_is_not_found() {
    let result = open_damaged(STATE_FILE, Vec::clear);
    assert!(matches!(&result, Err(Error::Io(error)) if error.kind() == ErrorKind::NotFound), "{result:?}");
}

#[test]
fn a_state_is_never_overwritten() {
    let (folder, manifest) = unfinished();
    manifest.write(folder.root.path()).unwrap();
    assert_eq!(manifest.write(folder.root.path()).unwrap_err().kind(), ErrorKind::AlreadyExists);
}

#[test]
fn a_manifest_that_could_not_be_read_back_is_not_written() {
    let (folder, manifest) = unfinished();
    let oversized = Manifest { machine: vec![0; Manifest::MAX_LEN].into(), ..manifest };
    assert_eq!(oversized.write(folder.root.path()).unwrap_err().kind(), ErrorKind::InvalidData);
    assert_eq!(folder.names(), [IMAGE_FILE, LAYER_FILE]);
}

#[test]
fn only_unused_layers_are_removed() {
    let (folder, manifest) = unfinished();
    folder.save(&Contents::default(), &[(Space::Disk, 0, vec![9])]);
    manifest.write(folder.root.path()).unwrap();
    manifest.remove_unused_layers(folder.root.path()).unwrap();
    assert_eq!(folder.names(), [IMAGE_FILE, LAYER_FILE, STATE_FILE]);
}
