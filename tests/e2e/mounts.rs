//! `--mount`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use crate::harness::{Home, Scratch};

/// Stores an image whose file `word` holds `word`, beside `padding` bytes of zeros.
fn import(home: &Home, name: &str, word: &str, padding: usize) {
    let scratch = Scratch::new();
    scratch.sh(&format!("mkdir root; echo {word} >root/word; head -c {padding} /dev/zero >root/zeros"));
    home.cinderbox(&["image", "import", &scratch.path("root"), name]).ok();
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn one_template_serves_every_image_and_keeps_none() {
    let home = Home::without_templates();
    import(&home, "localhost:5000/data:1", "old", 0);
    let mount = ["--mount", "localhost:5000/data:1:/new/folder"];
    assert_eq!(home.run(&mount, &["cat", "/new/folder/word"]).ok(), "old\n");

    import(&home, "localhost:5000/data:1", "new", 1 << 20);
    let script = "cat /new/folder/word; cksum </new/folder/zeros; ls /dev/vd*
        if touch /new/folder/file; then exit 1; fi 2>&1
        blockdev --setrw /dev/vdc; if dd if=/dev/zero of=/dev/vdc count=8 oflag=direct; then exit 1; fi 2>/dev/null";
    let expected = "new\n3018728591 1048576\n/dev/vda\n/dev/vdb\n/dev/vdc\n\
                    touch: cannot touch '/new/folder/file': Read-only file system\n";
    let mut job = home.sh(&mount, &format!("{script}; echo done; sleep 300")).spawn();
    expected.lines().chain(["done"]).for_each(|line| job.expect_line(line));

    // Not even the monitor could write to it, and no template has a link to it.
    let image = fs::canonicalize(home.root().join("tags/localhost:5000%2fdata:1/image")).unwrap();
    let descriptors = fs::read_dir(format!("/proc/{}/fd", job.monitor().pid)).unwrap().map(|fd| fd.unwrap().path());
    let held = descriptors.filter(|fd| fs::read_link(fd).is_ok_and(|file| file == image));
    assert_eq!(held.map(|fd| fd.symlink_metadata().unwrap().mode() & 0o600).collect::<Vec<_>>(), [0o400]);
    assert_eq!((home.templates().len(), image.metadata().unwrap().nlink()), (1, 1));
}

#[test]
fn a_snapshot_takes_more_mounts_and_keeps_them_without_their_images() {
    let (home, scratch) = (Home::without_templates(), Scratch::new());
    import(&home, "a", "one", 0);
    import(&home, "b", "two", 0);
    home.create(&["--cold", "--mount", "a:/a"]).save("first");
    let log = scratch.path("audit");
    let guest = home.create(&["--from", "first", "--mount", "a:/a", "--mount", "b:/lib/b", "--audit", &log]);
    home.cinderbox(&["image", "rm", "a", "b"]).ok();
    guest.save("second");

    let both = json!([{"image": "a", "path": "/a"}, {"image": "b", "path": "/lib/b"}]);
    assert_eq!([&guest.inspect()["mounts"], &home.json(&["snapshot", "inspect", "second"])["mounts"]], [&both; 2]);
    let start: Value = serde_json::from_str(fs::read_to_string(log).unwrap().lines().next().unwrap()).unwrap();
    assert_eq!(start["mounts"], json!(["a:/a", "b:/lib/b"]));
    let fork = guest.fork(1).remove(0);
    drop(guest);
    home.cinderbox(&["snapshot", "rm", "first"]).ok();
    assert_eq!(fork.sh("cat /a/word /usr/lib/b/word"), "one\ntwo\n");

    import(&home, "c", "three", 0);
    let run = |mount, argv| home.run(&["--from", "second", "--mount", mount], argv);
    assert_eq!(run("c:/c", &["cat", "/a/word", "/lib/b/word", "/c/word"]).ok(), "one\ntwo\nthree\n");
    run("c:/usr/lib/b", &["true"]).finish().failed("leads into another mount", "another path");
    run("c:/etc/passwd", &["true"]).finish().failed("not a folder", "another path");
    let in_workspace =
        ["--from", "second", "--mount", "c:/workspace/c", "--workspace", scratch.root().to_str().unwrap()];
    home.run(&in_workspace, &["true"]).finish().failed("the workspace is there", "outside /workspace");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn eight_mounts_work_from_every_kind_of_start() {
    let home = Home::with_template();
    (0..8).for_each(|index| import(&home, &format!("d{index}"), &index.to_string(), index << 16));
    let flags: Vec<_> = (0..8).map(|index| format!("--mount=d{index}:/mnt/{index}")).collect();
    let flags: Vec<_> = flags.iter().map(String::as_str).collect();
    home.create(&[]).save("plain");
    for start in [&["--cpus", "2"][..], &["--cold"], &["--from", "plain"]] {
        let (options, script) = ([start, &flags].concat(), "cat /mnt/*/word | xargs; cat /mnt/*/zeros | wc -c");
        assert_eq!(home.sh(&options, script).ok(), "0 1 2 3 4 5 6 7\n1835008\n", "{start:?}");
        assert_eq!(home.create(&options).fork(1)[0].sh(script), "0 1 2 3 4 5 6 7\n1835008\n", "{start:?}");
    }
}
