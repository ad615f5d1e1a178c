//! The store under kills, a full disk and many users at once.

use std::fs;
use std::time::Instant;

use cinderbox_snapshot::Snapshot;
use rustix::process::Signal;

use crate::harness::{Call, Home, wait_until};

const EXPORT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../sandbox/tests/format-1.export");
const KILLS: u32 = 6;

/// Times one whole `call`, and then kills others at moments spread over that time. Returns the rounds that succeeded.
fn kill_throughout(mut call: impl FnMut(u32) -> Call) -> Vec<u32> {
    let (first, began) = (call(0), Instant::now());
    first.ok();
    let (time, mut acknowledged) = (began.elapsed(), vec![0]);
    for round in 1..=KILLS {
        let mut job = call(round).spawn();
        std::thread::sleep(time * round / (KILLS + 1));
        job.signal(Signal::KILL);
        acknowledged.extend(job.wait().success().then_some(round));
    }
    acknowledged
}

/// Every snapshot is whole, those in `acknowledged` exist, and `gc` leaves nothing else.
#[track_caller]
fn assert_sound(home: &Home, acknowledged: impl IntoIterator<Item = String>) {
    // A supervisor may still be finishing what its killed client asked for.
    wait_until("gc has reclaimed everything", || {
        home.cinderbox(&["gc"]).ok();
        fs::read_dir(home.root().join("tmp")).unwrap().next().is_none()
    });
    let listed = home.names(&["snapshot", "ls"]);
    assert_eq!(listed.len(), fs::read_dir(home.root().join("snapshots")).unwrap().count());
    acknowledged.into_iter().for_each(|name| assert!(listed.contains(&name), "{name} was lost"));
    let mut checked = std::collections::BTreeSet::new();
    for name in listed {
        let Snapshot { manifest, contents, .. } = Snapshot::open(&home.root().join("snapshots").join(&name)).unwrap();
        for layer in manifest.layers.iter().filter(|layer| checked.insert(layer.id)) {
            assert_eq!(cinderbox_snapshot::checksum(contents.file(layer.id)).unwrap(), layer.crc32, "{name}");
        }
    }
}

#[test]
fn a_killed_save_or_fork_spoils_neither_the_store_nor_the_sandbox() {
    let home = Home::with_template();
    let guest = home.create(&[]);
    guest.sh("echo kept > /file");
    let saved = kill_throughout(|round| home.cinderbox(&["snapshot", "save", &guest.name, &format!("s{round}")]));
    kill_throughout(|_| home.cinderbox(&["fork", &guest.name]));
    assert_sound(&home, saved.iter().map(|round| format!("s{round}")));
    for sandbox in home.names(&["ls"]).iter().map(|name| home.guest(name)) {
        assert_eq!(sandbox.sh("cat /file"), "kept\n");
    }
    assert_eq!(home.run(&["--from", "s0"], &["cat", "/file"]).ok(), "kept\n");
    home.wait_until_no_process_remains();
}

#[test]
fn a_supervisor_killed_while_it_saves_loses_no_earlier_snapshot() {
    let home = Home::with_template();
    let first = home.create(&[]);
    let began = Instant::now();
    first.save("first");
    let (time, mut acknowledged) = (began.elapsed(), vec!["first".to_owned()]);
    for round in 1..=KILLS {
        let (guest, name) = (home.create(&["--from", "first"]), format!("s{round}"));
        let victim = guest.pid(if round % 2 == 0 { "monitor" } else { "supervisor" });
        let mut job = home.cinderbox(&["snapshot", "save", &guest.name, &name]).spawn();
        std::thread::sleep(time * round / (KILLS + 1));
        rustix::process::kill_process(victim, Signal::KILL).unwrap();
        acknowledged.extend(job.wait().success().then_some(name));
    }
    assert_sound(&home, acknowledged);
}

#[test]
fn a_killed_import_or_removal_leaves_each_thing_whole_or_absent() {
    let home = Home::with_template();
    let import = |name: &str| home.cinderbox(&["snapshot", "import", EXPORT, name]);
    let imported = kill_throughout(|round| import(&format!("kept{round}")));
    kill_throughout(|round| {
        import(&format!("doomed{round}")).ok();
        home.cinderbox(&["snapshot", "rm", &format!("doomed{round}")])
    });
    kill_throughout(|round| {
        home.cinderbox(&["create", "--name", &format!("doomed{round}")]).ok();
        home.cinderbox(&["rm", &format!("doomed{round}")])
    });
    for name in home.names(&["ls"]) {
        home.cinderbox(&["rm", &name]).ok();
    }
    assert_sound(&home, imported.iter().map(|round| format!("kept{round}")));
    assert!(fs::read_dir(home.root().join("sandboxes")).unwrap().next().is_none());
    home.wait_until_no_process_remains();
}

#[test]
fn a_full_disk_fails_a_save_and_loses_nothing() {
    let (home, small) = (Home::without_templates(), crate::harness::Scratch::new());
    let script = r#"
        mount -t tmpfs -o size=400m none "$CINDERBOX_HOME"; cp -R "$SOURCE"/* "$CINDERBOX_HOME"
        cinderbox create --name a --cold --memory 128M --ttl 10m >/dev/null
        cinderbox exec a sh -c 'echo before > /file; sync'
        cinderbox snapshot save a before
        cinderbox exec a sh -c 'head -c 4M /dev/urandom > /dev/shm/big; cd /dev/shm; md5sum big > sum'
        fallocate -l $(($(df -B1 --output=avail "$CINDERBOX_HOME" | tail -1) - 1048576)) "$CINDERBOX_HOME/filler"
        for command in "snapshot save a during" "fork a"; do cinderbox $command 2>&1 | grep -c 'no space left'; done
        cat /dev/zero >> "$CINDERBOX_HOME/filler" 2>/dev/null || true
        cinderbox snapshot import "$EXPORT" during 2>&1 | grep -c 'no space left'
        cinderbox exec a sh -c 'head -c 1M /dev/zero | tr "\0" x > /late; sync' &
        until cinderbox logs a | grep -q "disk is full"; do sleep 0.2; done
        rm "$CINDERBOX_HOME/filler"
        wait $!
        cinderbox exec a sh -c 'echo 3 > /proc/sys/vm/drop_caches; tr -cd x < /late | wc -c'
        cinderbox snapshot save a after
        cinderbox rm a
        ls "$CINDERBOX_HOME/snapshots" "$CINDERBOX_HOME/tmp" | grep -v /
        cinderbox run --from before cat /file"#;
    let call = home.run(&["--from", "after", "-w", "/dev/shm"], &["md5sum", "-c", "sum"]);
    let call = call.env("SOURCE", home.root()).env("EXPORT", EXPORT).env("CINDERBOX_HOME", small.root());
    assert_eq!(call.after_mounting(script).ok(), "1\n1\n1\n1048576\nafter\nbefore\n\nbefore\nbig: OK\n");
}

#[test]
fn twenty_commands_at_once_do_not_corrupt_the_store() {
    let home = Home::with_template();
    let guest = home.create(&[]);
    guest.save("base");
    let mut lines = vec![format!("snapshot save {} contested", guest.name); 2];
    for round in 0..2 {
        lines.extend([
            format!("snapshot save {} saved{round}", guest.name),
            format!("snapshot import {EXPORT} imported{round}"),
            format!("fork {}", guest.name),
            format!("exec {} true", guest.name),
            "create --from base".into(),
            "run --from base true".into(),
            "snapshot ls".into(),
            "ls".into(),
            "gc".into(),
        ]);
    }
    let start = |line: &String| home.cinderbox(&line.split(' ').collect::<Vec<_>>()).spawn();
    let outcomes: Vec<_> = lines.iter().map(start).collect::<Vec<_>>().iter_mut().map(|job| job.finish()).collect();
    let sandboxes: Vec<_> = home.names(&["ls"]).iter().map(|name| home.guest(name)).collect();
    outcomes[2..].iter().for_each(|outcome| drop(outcome.ok()));
    let losers: Vec<_> = outcomes[..2].iter().filter(|outcome| !outcome.status.success()).collect();
    assert!(losers.len() == 1 && losers[0].stderr.contains("already"), "{losers:?}");
    assert_eq!(sandboxes.len(), 5);
    assert_sound(&home, ["base", "contested", "saved0", "saved1", "imported0", "imported1"].map(String::from));
}
