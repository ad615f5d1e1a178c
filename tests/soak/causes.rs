//! Failures and waits that take a timeout to show.

use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Signal, kill_process};

use crate::harness::{Home, Scratch, wait_until};

#[test]
fn a_sandbox_that_a_full_disk_has_ended_says_so() {
    let (home, small) = (Home::without_templates(), Scratch::new());
    let script = r#"
        mount -t tmpfs -o size=400m none "$CINDERBOX_HOME"; cp -R "$SOURCE"/* "$CINDERBOX_HOME"
        cinderbox create --name a --cold --memory 96M --ttl 10m >/dev/null
        cat /dev/zero >"$CINDERBOX_HOME/filler" 2>/dev/null || true
        cinderbox exec a sh -c 'head -c 4M /dev/urandom >/file; sync; sleep 300' 2>/dev/null || true
        flock "$CINDERBOX_HOME/sandboxes/a/lock" true"#;
    let call = home.cinderbox(&["inspect", "a"]).env("SOURCE", home.root()).env("CINDERBOX_HOME", small.root());
    let info: serde_json::Value = serde_json::from_str(&call.after_mounting(script).ok()).unwrap();
    assert!(info["reason"].as_str().unwrap().contains("no space left"), "{info}");
}

#[test]
fn commands_and_copies_wait_for_a_save_that_outlasts_their_timeout() {
    let (home, scratch) = (Home::with_template(), Scratch::new());
    let guest = home.guest("a");
    home.cinderbox(&["create", "--name", "a"]).env("CINDERBOX_START_TIMEOUT", "10").ok();
    let (monitor, layers) =
        (guest.pid("monitor"), || home.listing().iter().filter(|line| line.starts_with("sandboxes/a/layer-")).count());
    let before = layers();
    kill_process(monitor, Signal::STOP).unwrap();
    let mut save = home.cinderbox(&["snapshot", "save", "a", "slow"]).spawn();
    wait_until("the save has begun", || layers() > before);
    let mut exec = guest.exec(&[], &["echo", "waited"]).spawn();
    let mut copy = home.cinderbox(&["cp", &scratch.file("large", vec![1; 4 << 20]), "a:/"]).spawn();
    sleep(Duration::from_secs(35));
    kill_process(monitor, Signal::CONT).unwrap();
    assert_eq!([&mut save, &mut exec, &mut copy].map(|job| job.finish().ok()), ["", "waited\n", ""]);
}

#[test]
fn a_save_or_a_fork_gives_up_on_a_stopped_supervisor() {
    let home = Home::with_template();
    let guest = home.create(&[]);
    let supervisor = guest.pid("supervisor");
    kill_process(supervisor, Signal::STOP).unwrap();
    for words in [&["snapshot", "save", &guest.name, "never"][..], &["fork", &guest.name]] {
        home.cinderbox(words).finish().failed("does not answer", "cinderbox rm");
    }
    kill_process(supervisor, Signal::CONT).unwrap();
    guest.save("later");
    assert_eq!(home.names(&["snapshot", "ls"]), ["later"]);
}
