//! What each version of the format stored opens in every release. Never change the fixtures: add new ones beside them.
//!
//! All hold the machine state of a real guest, with four pages in place of its memory and disk.

use std::fs;
use std::path::Path;

use cinderbox_sandbox::{ErrorKind, Store};
use cinderbox_snapshot::machine::Machine;
use cinderbox_snapshot::{Snapshot, Space};
use tempfile::TempDir;

const EXPORT: &[u8] = include_bytes!("format-1.export");
const EXPORT_2: &[u8] = include_bytes!("format-2.export");
const EXPORT_2_WITH_MOUNTS: &[u8] = include_bytes!("format-2-with-mounts.export");

fn empty_store() -> (TempDir, Store) {
    let root = TempDir::new().unwrap();
    let store = Store::at(root.path()).unwrap();
    (root, store)
}

fn store_with(fixture: &str) -> (TempDir, Store) {
    let (root, store) = empty_store();
    let folder = root.path().join("snapshots/s");
    fs::create_dir_all(&folder).unwrap();
    for file in
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(fixture)).unwrap().map(Result::unwrap)
    {
        fs::copy(file.path(), folder.join(file.file_name())).unwrap();
    }
    (root, store)
}

#[track_caller]
fn assert_whole(store: &Store) {
    store.verify_snapshot("s").unwrap();
    let info = store.snapshot("s").unwrap();
    assert_eq!((&*info.image, info.cpus, info.memory_bytes, info.disk_bytes), ("default", 1, 256 << 20, 4 << 30));

    let Snapshot { manifest, contents, .. } = Snapshot::open(&store.root().join("snapshots/s")).unwrap();
    let pages = [
        (Space::Memory, 16, 1),
        (Space::Memory, 17, 4),
        (Space::Memory, 18, 0),
        (Space::Disk, 0, 3),
        (Space::Disk, 9, 5),
    ];
    for (space, page, fill) in pages {
        let mut bytes = [0xff; 4096];
        contents.read(space, page, &mut bytes).unwrap();
        assert_eq!(bytes, [fill; 4096], "{space:?} {page}");
    }
    assert_eq!(manifest.guest.image.env, ["LANG=C.UTF-8"]);
    assert_eq!(manifest.guest.working_sets[0].written.iter().next(), Some(17..18));
    let machine = Machine::from_bytes(&manifest.machine).unwrap();
    assert_eq!((machine.vcpus[0].xsave.len(), machine.transports[2].queues.len()), (4096, 3));
    assert_eq!(machine.to_bytes(), manifest.machine);
}

#[test]
fn a_snapshot_of_format_1_opens_whole() {
    assert_whole(&store_with("format-1").1);
}

#[test]
fn an_export_of_format_1_imports_whole() {
    let (_root, store) = empty_store();
    store.import_snapshot(EXPORT, "s").unwrap();
    assert_whole(&store);
}

#[test]
fn a_snapshot_of_format_1_exports_whole_without_its_overwritten_page() {
    let ((_old_root, old), (_new_root, new), mut export) = (store_with("format-1"), empty_store(), Vec::new());
    old.export_snapshot("s", &mut export).unwrap();
    new.import_snapshot(&export[..], "s").unwrap();
    assert_whole(&new);
    assert_eq!(new.snapshot("s").unwrap().format, 1);
    assert_eq!([&old, &new].map(|store| store.snapshot("s").unwrap().total_bytes / 4096), [5, 4]);
}

#[track_caller]
fn assert_whole_with_mount(store: &Store) {
    assert_whole(store);
    let info = store.snapshot("s").unwrap();
    assert_eq!((info.format, &*info.architecture, info.mounts), (2, "x86_64", vec!["data:/data".parse().unwrap()]));
    let folder = store.root().join("snapshots/s");
    assert_eq!(fs::read(folder.join("mount-0")).unwrap(), [6; 4096]);
    let machine = Machine::from_bytes(&Snapshot::open(&folder).unwrap().manifest.machine).unwrap();
    assert_eq!((machine.device_layout, machine.transports.len()), (2, 4));
}

#[test]
fn a_snapshot_of_format_2_opens_whole() {
    assert_whole_with_mount(&store_with("format-2").1);
}

#[test]
fn an_export_of_format_2_imports_whole_with_its_mount_or_the_stores() {
    let (_root, store) = empty_store();
    assert_eq!(store.import_snapshot(EXPORT_2, "s").unwrap_err().kind(), ErrorKind::NotFound);
    store.import_snapshot(EXPORT_2_WITH_MOUNTS, "whole").unwrap();
    store.import_snapshot(EXPORT_2, "s").unwrap();
    store.remove_snapshot("whole").unwrap();
    assert_whole_with_mount(&store);
}

#[test]
fn a_bad_export_is_refused_by_name_of_the_cause_and_stores_nothing() {
    let plain = zstd::decode_all(EXPORT).unwrap();
    let with_mount = zstd::decode_all(EXPORT_2_WITH_MOUNTS).unwrap();
    let packed = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    let patched = |bytes: &[u8], at: usize| [&bytes[..at], &[bytes[at] ^ 2], &bytes[at + 1..]].concat();
    let cases = [
        (Vec::new(), "truncated"),
        (EXPORT[..EXPORT.len() / 2].to_vec(), "truncated"),
        (EXPORT[..EXPORT.len() - 1].to_vec(), "truncated"),
        (packed(&plain[..plain.len() - 1]), "truncated"),
        (patched(EXPORT, EXPORT.len() - 1), "altered"),
        (packed(&patched(&plain, 100)), "altered: its state"),
        (packed(&patched(&plain, plain.len() - 5000)), "altered: its layer"),
        (packed(&patched(&plain, plain.len() - 1)), "altered: its image"),
        (packed(&patched(&plain, 8)), "too new"),
        (packed(&[&plain[..], b"more"].concat()), "goes on after"),
        (packed(&with_mount[..with_mount.len() - 1]), "truncated"),
        (packed(&patched(&with_mount, with_mount.len() - 1)), "altered: its mount-0"),
        (packed(&[&with_mount[..], b"more"].concat()), "goes on after"),
        (b"PK\x03\x04 an archive of another kind".to_vec(), "not a cinderbox snapshot"),
        (packed(b"compressed, but of another kind"), "not a cinderbox snapshot"),
    ];
    let (root, store) = empty_store();
    for (bytes, cause) in cases {
        let error = store.import_snapshot(&bytes[..], "s").unwrap_err();
        assert!(error.kind() == ErrorKind::Snapshot && error.to_string().contains(cause), "{cause}: {error}");
    }
    assert!(store.snapshots().unwrap().is_empty());
    assert_eq!(fs::read_dir(root.path().join("tmp")).unwrap().count(), 0);
}
