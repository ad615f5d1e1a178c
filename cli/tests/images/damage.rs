//! Damage to stored files is found, is never passed on, and is mended. `tests/e2e/damage.rs` adds real guests.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{World, noise, ok};
use crate::oci::tool;
use crate::snapshots::{pull, push, world};

/// Flips the bit that `seed` picks, in place. A second call undoes it.
fn flip(path: &Path, seed: usize) {
    let number = u32::from_be_bytes(*noise()[seed * 8..].first_chunk().unwrap());
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    let (about, bit) = (file.metadata().unwrap(), number % 8);
    let offset = u64::from(number / 8) % about.len();
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1 << bit], offset).unwrap();
    // A disk's fault leaves the time alone.
    file.set_modified(about.modified().unwrap()).unwrap();
}

fn files_in(folder: &str) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn succeeds(mut command: Command) -> bool {
    let status = command.output().unwrap().status;
    assert!(matches!(status.code(), Some(0 | 125)), "{command:?}: {status}");
    status.success()
}

#[test]
fn no_flipped_bit_of_a_snapshot_verifies_or_leaves_by_an_export_or_a_push() {
    let world = world();
    let registry = world.registry_with(&[]);
    let source = |arguments: &[&str]| {
        let mut command = world.cinderbox(arguments);
        command.env("CINDERBOX_HOME", world.path("source"));
        command
    };
    // From here on the store has notes of the older files' digests, and the registry has their blobs.
    ok(&mut push(&world, "one", &format!("{}/known:1", registry.host)));
    let files = files_in(&world.path("source/snapshots/two"));
    for (seed, file) in files.iter().cycle().take(3 * files.len()).enumerate() {
        flip(file, seed);
        assert!(!succeeds(source(&["snapshot", "verify", "two"])), "{file:?} {seed}");
        assert!(!succeeds(source(&["snapshot", "export", "two", &world.path("export")])), "{file:?} {seed}");
        for repository in ["known", "new"] {
            assert!(!succeeds(push(&world, "two", &format!("{}/{repository}:2", registry.host))), "{file:?} {seed}");
        }
        flip(file, seed);
    }
    assert!(!Path::new(&world.path("export")).exists());

    for (seed, note) in files_in(&world.path("source/digests")).iter().enumerate() {
        flip(note, seed);
    }
    let reference = format!("{}/known:3", registry.host);
    ok(&mut push(&world, "two", &reference));
    ok(&mut pull(&world, &reference, "copy"));
    tool("diff", &["-r", &world.path("source/snapshots/two"), &world.path("store/snapshots/copy")]);
}

#[test]
fn pulling_a_snapshot_again_mends_it_and_shares_no_damaged_file() {
    let world = world();
    let registry = world.registry_with(&[]);
    let reference = format!("{}/warm:1", registry.host);
    ok(&mut push(&world, "two", &reference));
    ok(&mut pull(&world, &reference, "copy"));
    for (seed, file) in files_in(&world.path("store/snapshots/copy")).iter().enumerate() {
        if file.ends_with("state") {
            continue;
        }
        flip(file, seed);
        for name in [&format!("other{seed}"), "copy"] {
            ok(&mut pull(&world, &reference, name));
            tool("diff", &["-r", &world.path("source/snapshots/two"), &world.path(&format!("store/snapshots/{name}"))]);
        }
    }
}

#[test]
fn a_damaged_image_fails_verify_until_it_is_pulled_or_imported_again() {
    let world = World::new();
    let registry = world.registry();
    let reference = format!("{}/app:1", registry.host);
    let import = ["image", "import", &world.layout.0, "it"];
    for (name, fetch) in [(&*reference, &["image", "pull", &reference][..]), ("it", &import)] {
        ok(&mut world.cinderbox(fetch));
        for (seed, file) in ["image", "info", "image", "info"].into_iter().enumerate() {
            assert_eq!(ok(&mut world.cinderbox(&["image", "verify", name])), format!("{name}: ok"));
            flip(&world.image_folder(name).join(file), seed);
            world.refuses(&mut world.cinderbox(&["image", "verify", name]), "is damaged", "pull or import it again");
            assert!(!succeeds(world.cinderbox(&["image", "verify"])), "{file}");
            ok(&mut world.cinderbox(fetch));
            world.assert_has(name);
        }
    }
    assert_eq!(ok(&mut world.cinderbox(&["image", "verify"])).matches(": ok").count(), 2);
    world.refuses(&mut world.cinderbox(&["image", "verify", "absent"]), "no image absent", "");
}

#[test]
fn a_sandbox_whose_record_is_lost_is_dead_and_can_be_removed() {
    let world = World::new();
    for (name, record) in [("a", Some(&b""[..])), ("b", Some(b"\0\0\0\0")), ("c", None)] {
        fs::create_dir_all(world.path(&format!("store/sandboxes/{name}"))).unwrap();
        for (file, bytes) in record.into_iter().flat_map(|bytes| [("record", bytes), ("status", b""), ("lock", b"")]) {
            world.file(&format!("store/sandboxes/{name}/{file}"), bytes);
        }
    }
    let listed: Vec<serde_json::Value> = serde_json::from_str(&ok(&mut world.cinderbox(&["ls", "--json"]))).unwrap();
    assert_eq!(listed.iter().map(|it| it["state"].as_str().unwrap()).collect::<Vec<_>>(), ["dead"; 3]);
    assert!(listed[0]["reason"].as_str().unwrap().contains("loss of power"));
    world.refuses(&mut world.cinderbox(&["exec", "a", "true"]), "is dead", "cinderbox rm");
    ok(&mut world.cinderbox(&["rm", "a"]));
    ok(&mut world.cinderbox(&["rm", "-f", "b"]));
    ok(&mut world.cinderbox(&["gc"]));
    assert_eq!(files_in(&world.path("store/sandboxes")), [] as [PathBuf; 0]);
}
