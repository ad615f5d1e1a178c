//! The release's images and snapshots, in its store, in a file and in a registry.

use std::fs;

use crate::harness::{Guest, Home, Scratch};
use crate::oci::{Layer, Layout, Registry};
use crate::release::{self, ByRelease};
use crate::{assert_keeps, counter};

/// Reads what [`add_files`] wrote, and not from the guest's page cache.
const CHECKSUMS: &str = "sync; echo 3 >/proc/sys/vm/drop_caches; cksum /file-* /dev/shm/file-*";

/// Writes new files to the guest's disk and to its memory, and returns the checksums of all so far.
fn add_files(guest: &Guest<'_>, name: &str) -> String {
    let write = format!("for folder in / /dev/shm; do head -c 1M /dev/urandom >$folder/file-{name}; done");
    release::sh(guest, &format!("{write}; {CHECKSUMS}"))
}

/// A root tarball with only the programs that these tests run. The emulator takes minutes to compress the default image.
fn small_root(home: &Home) -> Vec<u8> {
    let script = "programs=$(type -P bash cksum head mkfifo sync)
        tar -ch --hard-dereference $programs $(ldd $programs | grep -o '/[^ ]* ' | sort -u) 2>/dev/null";
    home.sh(&[], script).by_release().finish().exited(0).stdout.clone()
}

/// Has the release make the snapshot `counting`, whose counter is at 1, in two saves. Returns its files' checksums.
fn save_small_snapshot(home: &Home) -> String {
    home.cinderbox(&["image", "import", "-", "small"]).input(small_root(home)).by_release().ok();
    let guest = release::create(home, &["--image", "small", "--memory", "128M", "--cold"]);
    release::sh(&guest, counter::START);
    add_files(&guest, "first");
    release::save(&guest, "earlier");
    assert_eq!(release::sh(&guest, counter::ASK), "1");
    let checksums = add_files(&guest, "second");
    release::save(&guest, "counting");
    release::remove(guest);
    checksums
}

#[track_caller]
fn assert_whole(home: &Home, snapshot: &str, next_count: usize, checksums: &str) {
    assert_eq!(home.cinderbox(&["snapshot", "verify", snapshot]).ok(), format!("{snapshot}: ok\n"));
    let output = home.sh(&["--from", snapshot], &format!("{}; echo; {CHECKSUMS}", counter::ASK)).ok();
    assert_eq!(output, format!("{next_count}\n{checksums}"));
}

#[test]
fn the_default_image_and_an_imported_one_run() {
    let (home, scratch) = (release::store(), Scratch::new());
    let layout = Layout(scratch.path("layout"));
    let layers = [Layer(tar::Builder::new(small_root(&home))), Layer::new().file("greet", "echo $WORD $UID $PWD")];
    let settings = "--config.env WORD=image --config.user 7 --config.workingdir /usr \
                    --config.entrypoint bash --config.cmd /greet";
    layout.add("1", layers, &settings.split(' ').collect::<Vec<_>>());
    home.cinderbox(&["image", "import", &layout.0, "imported"]).by_release().ok();
    assert_keeps(&home.json(&["image", "ls"]), &release::json(&home, &["image", "ls"]));

    // An upgrade leaves the release's kernel in the store until the next `setup`.
    assert_eq!(home.run(&[], &["python3", "-c", "print(6 * 7)"]).ok(), "42\n");
    assert_eq!(home.run(&["--image", "imported", "--cold"], &[]).ok(), "image 7 /usr\n");

    // This is what `setup` does to the kernel. It outdates every template, and no image may go with them.
    fs::remove_file(home.kernel()).unwrap();
    fs::copy(Home::shared().kernel(), home.kernel()).unwrap();
    home.cinderbox(&["gc"]).ok();
    assert_eq!(home.sh(&["--cold", "-u", "user"], "echo $LANG $HOME").ok(), "C.UTF-8 /home/user\n");
    assert_eq!(home.run(&["--image", "imported"], &[]).ok(), "image 7 /usr\n");
}

#[test]
fn each_snapshot_of_a_chain_restores_its_own_moment_and_the_chain_goes_on() {
    let home = release::store();
    let mut guest = release::create(&home, &[]);
    release::sh(&guest, counter::START);
    let mut checksums = Vec::new();
    for step in ["1", "2", "3", "4"] {
        assert_eq!(release::sh(&guest, counter::ASK), step);
        checksums.push(add_files(&guest, step));
        release::save(&guest, step);
        // A chain also grows through restores.
        if step == "2" {
            release::remove(guest);
            guest = release::create(&home, &["--from", step]);
        }
    }
    release::remove(guest);
    let released = release::json(&home, &["snapshot", "ls"]);
    assert!(released[3]["layers"].as_u64() >= Some(4), "the last is no chain: {released}");

    home.cinderbox(&["gc"]).ok();
    assert_keeps(&home.json(&["snapshot", "ls"]), &released);
    for (step, checksums) in (1..).zip(&checksums) {
        assert_whole(&home, &step.to_string(), step + 1, checksums);
    }

    let guest = home.create(&["--from", "4"]);
    assert_eq!(guest.sh(counter::ASK), "5");
    guest.save("5");
    drop(guest);
    home.cinderbox(&["snapshot", "rm", "1", "2", "3", "4"]).ok();
    assert_whole(&home, "5", 6, &checksums[3]);
    let mounting = home.run(&["--from", "5", "--mount", "default:/mnt"], &["true"]);
    mounting.finish().failed("too old for --mount", "save the snapshot anew");
}

#[test]
fn an_export_runs_in_an_empty_store() {
    let (home, empty, scratch) = (release::store(), Home::empty(), Scratch::new());
    let checksums = save_small_snapshot(&home);
    home.cinderbox(&["snapshot", "export", "counting", &scratch.path("export")]).by_release().ok();
    drop(home);

    empty.cinderbox(&["snapshot", "import", &scratch.path("export"), "imported"]).ok();
    assert_whole(&empty, "imported", 2, &checksums);
}

#[test]
fn a_pushed_snapshot_runs_in_an_empty_store() {
    let (home, empty, scratch) = (release::store(), Home::empty(), Scratch::new());
    let checksums = save_small_snapshot(&home);
    let registry = Registry::start(&scratch.path("registry"), &[]);
    let reference = format!("{}/counting:1", registry.host);
    home.cinderbox(&["snapshot", "push", "counting", &reference]).by_release().ok();
    drop(home);

    empty.cinderbox(&["snapshot", "pull", &reference, "pulled"]).ok();
    assert_whole(&empty, "pulled", 2, &checksums);
}
