//! Runs learn their working sets, which are never more than hints.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::{Home, Scratch, has_linux};

/// A program that no template has run, and whose answer depends on the snapshot's memory.
const SUM: &[&str] = &["cksum", "/dev/shm/numbers"];

/// A store with the snapshot `saved`, and what [`SUM`] prints there.
fn prepared() -> (Home, String) {
    let home = Home::with_template();
    let guest = home.create(&[]);
    let sum = guest.sh("seq 100000 >/dev/shm/numbers; cksum /dev/shm/numbers");
    guest.save("saved");
    home.cinderbox(&["rm", "--force", &guest.name]).ok();
    drop(guest);
    (home, sum)
}

fn learned(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    files.filter(|path| !path.ends_with("seen")).collect()
}

/// The faults of the guest in a run. Linux before 5.14 does not tell.
fn faults(home: &Home, options: &[&str], argv: &[&str]) -> Option<u64> {
    let scratch = Scratch::new();
    let path = scratch.path("trace");
    home.run(&[options, &["--trace", &path]].concat(), argv).ok();
    let trace: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    trace["otherData"]["kvm"]["pf_taken"].as_u64()
}

#[test]
fn a_later_run_from_a_snapshot_or_a_template_finds_its_pages_mapped() {
    let (home, _) = prepared();
    let sets = [home.root().join("working-sets/saved"), home.templates()[0].join("working-sets")];
    let before = home.listing();
    for (start, folder) in [&["--from", "saved"][..], &[]].into_iter().zip(sets) {
        let argv = &["git", "--version"];
        let unlearned = faults(&home, &[start, &["--no-learning"]].concat(), argv);
        assert!(!folder.exists());
        let [_, _, third] = [(); 3].map(|()| faults(&home, start, argv));
        assert_eq!(learned(&folder).is_empty(), !has_linux(5, 14));
        if has_linux(6, 11) {
            assert!(third.unwrap() * 2 < unlearned.unwrap(), "{third:?} faults, and {unlearned:?} without learning");
        }
    }
    assert_eq!(home.listing(), before, "the snapshot's or the template's own files changed");
}

#[test]
fn a_damaged_working_set_or_a_read_only_folder_changes_no_result() {
    let (home, sum) = prepared();
    let (folder, run) = (home.root().join("working-sets/saved"), || home.run(&["--from", "saved"], SUM));
    assert_eq!([run().ok(), run().ok()], [&*sum; 2]);
    for file in learned(&folder) {
        let bytes = fs::read(&file).unwrap();
        fs::write(&file, &bytes[..bytes.len() / 2]).unwrap();
    }
    let read_only = format!("mkdir -p {0}; mount --bind -o ro {0} {0}", folder.display());
    assert_eq!([run().after_mounting(&read_only).ok(), run().ok(), run().ok()], [&*sum; 3]);
}

#[test]
fn working_sets_go_with_their_snapshot() {
    let (home, _) = prepared();
    let folder = home.root().join("working-sets/saved");
    home.run(&["--from", "saved"], SUM).ok();
    [&folder, &folder.with_file_name("orphan")].into_iter().try_for_each(fs::create_dir_all).unwrap();
    home.cinderbox(&["gc"]).ok();
    assert!(folder.exists() && !folder.with_file_name("orphan").exists());
    home.cinderbox(&["snapshot", "rm", "saved"]).ok();
    assert!(!folder.exists());
}

#[test]
fn a_command_learns_once_wherever_its_workspace_is() {
    let home = Home::with_template();
    let counts = [(); 3].map(|()| {
        home.run(&["--workspace", &Scratch::new().path("")], &["ls"]).ok();
        learned(&home.templates()[0].join("working-sets")).len()
    });
    assert_eq!(counts, [counts[0]; 3]);
}
