//! `snapshot save --keep-defaults` and `--replace`.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::harness::{Home, Scratch};

const SHOW: &str = r#"echo "$A ${TOKEN-none} ${SSL_CERT_FILE-none} $(id -u) $PWD""#;

#[test]
fn a_snapshot_keeps_the_defaults_when_asked_and_gives_up_its_name_when_asked() {
    let home = Home::with_template();
    let guest = home.create(&["-e", "A=hidden", "-e", "PATH=/usr/bin:/bin", "-u", "1234", "-w", "/tmp"]);
    let save = |options: &[&str]| home.cinderbox(&[&["snapshot", "save"], options, &[&guest.name, "env"]].concat());
    assert_eq!(save(&["--replace"]).finish().exited(0).stderr, "");
    assert_eq!(home.sh(&["--from", "env"], SHOW).ok(), " none none 0 /\n");
    save(&["--keep-defaults"]).finish().failed("already", "snapshot rm");

    let saved = save(&["--keep-defaults", "--replace"]).finish();
    assert!(
        saved.exited(0).stderr.ends_with(": LANG, SHELL, A, PATH\n") && !saved.stderr.contains("hidden"),
        "{}",
        saved.stderr
    );
    assert_eq!(home.sh(&["--from", "env"], SHOW).ok(), "hidden none none 1234 /tmp\n");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn kept_defaults_hold_no_grant_and_pass_through_forks_saves_and_exports() {
    let (home, scratch) = (Home::with_template(), Scratch::new());
    let options = ["create", "--secret", "TOKEN@example.test", "-e", "A=1", "-w", "/tmp"];
    let guest = home.guest(home.cinderbox(&options).env("TOKEN", "real").ok().trim());
    let saved = home.cinderbox(&["snapshot", "save", "--keep-defaults", &guest.name, "first"]).finish();
    assert!(saved.exited(0).stderr.ends_with(": LANG, SHELL, A\n"), "{}", saved.stderr);
    home.create(&["--from", "first", "-e", "A=2"]).fork(1)[0].save("second");
    home.cinderbox(&["snapshot", "export", "second", &scratch.path("export")]).ok();
    home.cinderbox(&["snapshot", "import", &scratch.path("export"), "third"]).ok();
    assert_eq!(home.sh(&["--from", "third"], SHOW).ok(), "1 none none 0 /tmp\n");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn starts_go_on_while_their_snapshot_is_replaced() {
    let (home, is_done) = (Home::with_template(), AtomicBool::new(false));
    let guests = ["1", "2"].map(|number| home.create(&["-e", &format!("A={number}")]));
    let save = |index: usize| {
        home.cinderbox(&["snapshot", "save", "--keep-defaults", "--replace", &guests[index % 2].name, "env"]).finish()
    };
    guests.iter().for_each(|guest| _ = guest.sh("echo $A >/a"));
    save(0).exited(0);
    let check = "test $A = $(</a)";
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::SeqCst) {
                home.sh(&["--from", "env"], check).ok();
            }
        });
        scope.spawn(|| {
            while !is_done.load(Ordering::SeqCst) {
                home.create(&["--from", "env"]).sh(check);
            }
        });
        let saves: Vec<_> = (1..30).map(save).collect();
        is_done.store(true, Ordering::SeqCst);
        saves.iter().for_each(|save| _ = save.exited(0));
    });
    home.cinderbox(&["snapshot", "verify", "env"]).ok();
}
