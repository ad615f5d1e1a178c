//! `setup`, `doctor` and the help.

use std::os::unix::fs::PermissionsExt;

use crate::harness::Home;

/// The names of the checks whose line begins with `verdict`.
fn checks<'a>(output: &'a str, verdict: &str) -> Vec<&'a str> {
    output.lines().filter_map(|line| line.strip_prefix(verdict)?.split_whitespace().next()).collect()
}

/// The scripts have filled the cache, so nothing is built.
#[test]
fn setup_makes_a_working_store_for_its_owner_alone() {
    let home = Home::empty();
    assert!(home.cinderbox(&["setup"]).ok().contains(home.root().to_str().unwrap()));
    assert_eq!(home.root().metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert_eq!(home.run(&["--cold"], &["echo", "hi"]).ok(), "hi\n");
}

#[test]
fn a_second_setup_changes_nothing() {
    let home = Home::with_template();
    let before = home.listing();
    home.cinderbox(&["setup"]).ok();
    assert_eq!(home.listing(), before);
}

#[test]
fn doctor_passes_a_working_host() {
    let output = Home::shared().cinderbox(&["doctor"]).ok();
    // `virtualization` warns in an emulated host, as doctor.rs checks.
    for check in ["kvm", "backend", "kernel", "image"] {
        assert!(checks(&output, "ok").contains(&check), "{output}");
    }
}

#[test]
fn doctor_names_each_missing_part_with_its_remedy() {
    let output = Home::empty().cinderbox(&["doctor"]).finish().exited(125).text();
    assert_eq!(checks(&output, "FAIL"), ["kernel", "image"], "{output}");
    assert_eq!(output.matches("cinderbox setup").count(), 2, "{output}");
}

#[test]
fn help_and_version_need_no_store() {
    let home = Home::empty();
    assert!(home.cinderbox(&["run", "--help"]).ok().contains("--timeout"));
    assert_eq!(home.cinderbox(&["--version"]).ok(), format!("cinderbox {}\n", env!("CARGO_PKG_VERSION")));
    assert!(!home.root().exists());
}
