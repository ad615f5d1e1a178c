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

#[test]
fn a_bad_input_or_output_is_refused_before_the_store_is_looked_at() {
    for (flags, cause) in [
        ("--in gone:/a", "cannot read the input gone: no such file"),
        ("--in file/:/a", "cannot read the input file/: not a directory"),
        ("--in <(echo):/a", "is a device, a pipe or a socket"),
        ("--in=-:/a", "cannot use standard input"),
        ("--in file", "does not name two paths"),
        ("--out /a:b:c", "has several colons"),
        ("--out /a:file/b", "cannot write the output file/b: not a directory"),
    ] {
        let output = sh(&format!("echo kept >file; run --report - --out /b:file {flags}; cat file"));
        assert!(output.contains(cause) && output.ends_with("}\nkept\n"), "{flags}: {output}");
    }
}
