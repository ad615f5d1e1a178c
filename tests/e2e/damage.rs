//! Damage in the store, and stores from which not everything can be removed. `tests/soak/flips.rs` tries every file.

use std::fs;

use crate::harness::{Home, Scratch, alter};

#[test]
fn a_save_never_gives_a_damaged_page_a_fresh_checksum() {
    let home = Home::with_template();
    let first = home.create(&[]);
    first.sh("printf BALANCE=%s 1000 >/ledger; sync");
    first.save("base");
    let layers = fs::read_dir(home.root().join("snapshots/base")).unwrap().map(|entry| entry.unwrap().path());
    // The others are the template's, which the shared store has too.
    let is_own = |path: &std::path::PathBuf| {
        let name = path.file_name().unwrap();
        name.to_str().unwrap().starts_with("layer-") && !home.templates()[0].join(name).exists()
    };
    let [layer] = &layers.filter(is_own).collect::<Vec<_>>()[..] else { panic!("the save made one layer") };
    assert!(alter(layer, b"BALANCE=1000", 8, b'1' ^ b'9') > 0);

    let guest = home.create(&["--from", "base"]);
    let refused = (0..12).find_map(|step| {
        guest.sh(&format!("head -c 3M /dev/zero | tr '\\0' x >/dev/shm/{step}"));
        let outcome = home.cinderbox(&["snapshot", "save", &guest.name, &format!("s{step}")]).finish();
        // For as long as a snapshot has the damaged layer, it fails `verify`.
        let has_it = home.root().join(format!("snapshots/s{step}")).join(layer.file_name().unwrap()).exists();
        assert_eq!(outcome.status.success(), has_it, "{outcome:?}");
        (!has_it).then_some(outcome)
    });
    refused.expect("a save compacts").failed("damaged data", "cinderbox cp");
    home.cinderbox(&["fork", &guest.name]).finish().failed("damaged data", "cinderbox cp");
    assert_eq!(guest.sh("cat /ledger"), "BALANCE=9000");
}

#[test]
fn verify_drops_a_damaged_template_and_doctor_finds_a_damaged_kernel_and_image() {
    let home = Home::with_template();
    let files = fs::read_dir(&home.templates()[0]).unwrap().map(|entry| entry.unwrap().path());
    let layer = files.filter(|path| path.to_str().unwrap().contains("layer-")).max().unwrap();
    for file in [&layer, &home.kernel()] {
        home.detach(file);
        assert!(alter(file, b"Linux", 0, 1) > 0);
    }
    let outcome = home.cinderbox(&["image", "verify"]).finish();
    let said = outcome.exited(125).said("kernel").said("cinderbox setup").text();
    assert_eq!((&*said, home.templates().len()), ("default: ok; damaged templates removed: 1\n", 0));
    home.run(&[], &["true"]).finish().failed("is damaged", "cinderbox setup");

    let root = Scratch::new();
    root.file("file", "some text");
    home.cinderbox(&["image", "import", &root.path(""), "default"]).ok();
    assert_eq!(alter(&home.image(), b"some text", 0, 1), 1);
    assert_eq!(home.cinderbox(&["doctor"]).finish().exited(125).text().matches("is damaged").count(), 2);
}

#[test]
fn a_store_in_a_lower_layer_of_overlayfs_can_lose_images_and_snapshots() {
    let (home, scratch) = (Home::empty(), Scratch::new());
    let script = r#"
        mount -t tmpfs none "$AT"; cd "$AT"; mkdir low up work merged root; echo 1 >root/file
        export CINDERBOX_HOME=$AT/low
        for name in removed replaced; do cinderbox image import root $name; done
        cinderbox snapshot import "$EXPORT" old
        mount -t overlay -o "${UNPRIVILEGED}lowerdir=low,upperdir=up,workdir=work" none merged
        export CINDERBOX_HOME=$AT/merged
        echo 2 >root/file; cinderbox image import root replaced
        cinderbox image rm removed; cinderbox snapshot rm old; cinderbox gc >/dev/null
        ls merged/images | wc -l; ls merged/snapshots"#;
    let export = concat!(env!("CARGO_MANIFEST_DIR"), "/../sandbox/tests/format-1.export");
    let call = home.cinderbox(&["image", "verify"]).env("AT", scratch.root()).env("EXPORT", export);
    // Before Linux 5.11, only the real root can mount it.
    let call = match rustix::process::geteuid().is_root() {
        true => call.under(&["unshare", "--mount"]).after(script),
        false => call.env("UNPRIVILEGED", "userxattr,").after_mounting(script),
    };
    assert_eq!(call.ok(), "removed\nreplaced\nreplaced\n1\nreplaced: ok\n");
}

#[test]
fn a_leftover_that_cannot_be_removed_fails_no_other_work() {
    let (home, root) = (Home::without_templates(), Scratch::new());
    // A mount point is busy, as an open file is on NFS.
    let script = r#"
        busy=$CINDERBOX_HOME/tmp/leftover/busy; mkdir -p "$busy" "$CINDERBOX_HOME/tmp/other"; mount -t tmpfs none "$busy"
        cinderbox gc 2>&1 | grep -c 'leftover.*busy'; ls "$CINDERBOX_HOME/tmp"; cinderbox image import "$ROOT" new"#;
    root.file("file", "1");
    let call = home.run(&["--memory", "96M"], &["echo", "built"]).env("ROOT", root.root());
    assert_eq!(call.after_mounting(script).ok(), "1\nleftover\nnew\nbuilt\n");
}
