//! A flipped bit in each kind of stored file, and then all that copies stored bytes.
//!
//! Each flip is aimed at text that the guest can show, so that wrong data in a result is sure to be seen.

use std::fs;

use crate::Seeded;
use crate::harness::{Home, Scratch, alter};
use crate::oci::{Registry, tool};

/// A root that is small enough to verify, export and push many times.
const SMALL_ROOT: &str = "echo IN_THE_IMAGE >/fixed; set -- /usr/bin/{bash,cat,head,sync,uname}
    tar -ch /fixed $@ $(ldd $@ | grep -o '/[^ :]*' | sort -u) 2>/dev/null";
const MACHINE: [&str; 6] = ["--image", "small", "--memory", "96M", "--disk", "64M"];
/// The markers are spelled in parts, so that a command's own text is no copy of them.
const WRITE: &str =
    "printf ON_THE_%s DISK >/disk; sync; echo 3 >/proc/sys/vm/drop_caches; printf IN_%s MEMORY >/dev/shm/memory";
const SHOW: &str = "cat /fixed /disk /dev/shm/memory /proc/version; echo $MARK";

/// Where the files are, and the text in them.
const KINDS: [(&str, &str); 10] = [
    ("snapshots/base/layer-*", "ON_THE_DISK"),
    ("snapshots/base/layer-*", "IN_MEMORY"),
    ("snapshots/base/state", "IN_THE_SETTINGS"),
    ("tags/small/image", "IN_THE_IMAGE"),
    ("tags/small/info", "IN_THE_SETTINGS"),
    ("tags/small/templates/*/layer-*", " version %s ("),
    ("tags/small/templates/*/state", "IN_THE_SETTINGS"),
    ("kernel/vmlinux", " version %s ("),
    ("programs/initramfs-*", "/dev/shm"),
    ("sandboxes/running/record", "IN_THE_SETTINGS"),
];

#[test]
fn no_result_verifies_while_it_holds_wrong_data_of_a_snapshot_or_an_image() {
    flip_each(&KINDS[..5]);
}

#[test]
fn no_result_verifies_while_it_holds_wrong_data_of_a_template_a_kernel_or_a_record() {
    flip_each(&KINDS[5..]);
}

fn flip_each(kinds: &[(&str, &str)]) {
    let scratch = Scratch::new();
    let layer = scratch.file("root.tar", &Home::shared().sh(&[], SMALL_ROOT).finish().exited(0).stdout);
    let root = scratch.path("layout");
    let image = format!("{root}:small");
    tool("umoci", &["init", "--layout", &root]);
    tool("umoci", &["new", "--image", &image]);
    tool("umoci", &["raw", "add-layer", "--image", &image, &layer]);
    tool("umoci", &["config", "--image", &image, "--config.env", "MARK=IN_THE_SETTINGS"]);
    let registry = Registry::start(&scratch.path("registry"), &[]);
    let mut random = Seeded(13);
    // With no flip, every result has to verify.
    assert_eq!(trial(&root, &registry, |_| {}).1, 0);
    for (pattern, marker) in kinds {
        let (at, mask) = (usize::try_from(random.below(marker.len() as u64)).unwrap(), 1 << random.below(5));
        let (sound, refused) = trial(&root, &registry, |home| {
            let files = scratch.sh(&format!("ls -d {}/{pattern}", home.root().display()));
            let flipped: usize = files.lines().map(|file| alter(file.as_ref(), marker.as_bytes(), at, mask)).sum();
            assert!(flipped > 0, "{pattern} has no {marker}");
        });
        println!("{pattern}, {marker:?}: {sound} results were sound, and {refused} steps were refused");
    }
}

/// Returns how many results verified and were right, and how many steps failed.
fn trial(root: &str, registry: &Registry, damage: impl FnOnce(&Home)) -> (usize, usize) {
    let home = Home::without_templates();
    let time = fs::metadata(home.kernel()).unwrap().modified().unwrap();
    home.detach(&home.kernel()).set_modified(time).unwrap();
    home.cinderbox(&["image", "import", root, "small"]).ok();
    let running = home.create(&[&MACHINE[..], &["--name", "running"]].concat());
    running.sh(WRITE);
    running.save("base");
    let expected = home.sh(&["--from", "base"], SHOW).ok();
    damage(&home);

    let mut refused = 0;
    let mut attempt = |words: &[&str]| {
        let outcome = home.cinderbox(words).finish();
        refused += usize::from(!outcome.status.success());
        outcome.status.success().then(|| outcome.text().trim().to_owned())
    };
    let starts = [&["--from", "base"][..], &MACHINE, &[&MACHINE[..], &["--cold"]].concat()];
    let mut guests = vec![running];
    for start in starts {
        let Some(name) = attempt(&[&["create"], start].concat()) else { continue };
        attempt(&["exec", &name, "bash", "-ec", if start[0] == "--from" { ":" } else { WRITE }]);
        guests.push(home.guest(&name));
    }
    let mut results = Vec::new();
    for (index, guest) in guests.iter().enumerate() {
        // Enough for compaction to copy the layers that it started with.
        for step in 0..9 {
            let (name, fill) = (format!("saved-{index}-{step}"), format!("head -c 2M /dev/urandom >/dev/shm/{step}"));
            attempt(&["exec", &guest.name, "bash", "-ec", &fill]);
            results.extend(attempt(&["snapshot", "save", &guest.name, &name]).filter(|_| step % 4 == 0).map(|_| name));
        }
        if let Some(fork) = attempt(&["fork", &guest.name]).map(|name| home.guest(&name)) {
            let name = format!("forked-{index}");
            results.extend(attempt(&["snapshot", "save", &fork.name, &name]).map(|_| name));
        }
    }
    drop(guests);
    let scratch = Scratch::new();
    for name in ["base", "saved-1-0", "saved-2-8"] {
        let (file, reference) = (scratch.path(name), format!("{}/{name}:1", registry.host));
        let (imported, pulled) = (format!("imported-{name}"), format!("pulled-{name}"));
        if attempt(&["snapshot", "export", name, &file]).is_some() {
            results.extend(attempt(&["snapshot", "import", &file, &imported]).map(|_| imported));
        }
        if attempt(&["snapshot", "push", name, &reference]).is_some() {
            results.extend(attempt(&["snapshot", "pull", &reference, &pulled]).map(|_| pulled));
        }
    }
    results.retain(|name| attempt(&["snapshot", "verify", name]).is_some());
    for name in &results {
        assert_eq!(home.sh(&["--from", name], SHOW).ok(), expected, "{name}");
    }
    (results.len(), refused)
}
