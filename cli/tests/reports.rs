//! Where a report goes. The store is empty, so each run fails to start, and reports that.

use std::process::Command;

/// Runs `script` in an empty folder, and returns its output.
#[track_caller]
fn sh(script: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new("bash");
    command.args(["-ec", &format!("run() {{ \"$0\" run \"$@\" true || test $? = 125; }}\n{script}")]);
    command
        .arg(env!("CARGO_BIN_EXE_cinderbox"))
        .current_dir(&folder)
        .env("CINDERBOX_HOME", folder.path().join(".store"));
    let output = command.env_remove("CINDERBOX_EMULATE").output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_report_to_an_open_stream_keeps_what_that_has_already() {
    for line in [
        "/dev/stderr 2>>log",
        "/dev/stdout >>log",
        "- >>log",
        "/dev/fd/3 3>>log",
        "/proc/self/fd/2 2>>log",
        "log 2>>log",
        "/dev/stdout | cat >>log",
    ] {
        let script = format!("echo earlier >log; run --report {line}; head -n 1 log; grep -c '\"ending\"' log; ls");
        assert_eq!(sh(&script), "earlier\n1\nlog\n", "{line}");
    }
    assert_eq!(sh("seq 9999 >file; run --report file; tail -n 1 file"), "}\n");
}

#[test]
fn a_dash_never_names_a_file() {
    assert_eq!(sh("run --trace - --report - >/dev/null; run --audit - 2>&1 | grep -c 'audit'; ls").lines().count(), 1);
}

#[test]
fn a_workspace_that_a_later_one_replaces_is_named() {
    let script = "mkdir a b; run --workspace a --workspace b --workspace b 2>&1 | grep ignored";
    assert_eq!(
        sh(script),
        "cinderbox: the workspace a is ignored: a sandbox has only one, and the last --workspace wins\n"
    );
}
