//! `--workspace`, `diff` and `apply`.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Home, Scratch, python, sh, wait_until};

fn events(log: &str, kind: &str) -> Vec<Value> {
    let lines = fs::read_to_string(log).unwrap();
    lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).filter(|it| it["event"] == kind).collect()
}

#[test]
fn a_run_works_in_a_copy_that_comes_back_only_with_apply() {
    let (project, logs) = (Scratch::new(), Scratch::new());
    let (path, log) = (project.path(""), logs.path("audit"));
    project.sh("echo 0 | tee a gone .env; echo .env >.gitignore; git init -q; git add .");
    let script = "echo 1 | tee a new .env >.git/config.new; rm gone; pwd; stat -c %u . a; git diff --name-status";
    let seen = sh(&["--workspace", &path, "-u", "1234"], &format!("test ! -e .env; {script}")).ok();
    assert_eq!(seen, "/workspace\n1234\n1234\nM\ta\nD\tgone\n");
    assert_eq!(project.sh("cat *"), "0\n0\n");

    let options = ["--workspace", &path, "--apply", "--audit", &log, "-w", "/tmp"];
    assert!(sh(&options, &format!("pwd; cd /workspace; {script}")).ok().starts_with("/tmp\n"));
    assert_eq!(project.sh("ls; cat a new .env; test ! -e .git/config.new"), "a\nnew\n1\n1\n0\n");
    assert_eq!(events(&log, "workspace")[0]["path"], project.root().to_str().unwrap());
    let applied = &events(&log, "apply")[0];
    assert_eq!([&applied["added"], &applied["changed"], &applied["removed"]], [1, 1, 1]);

    sh(&["--apply"], "true").finish().failed("no workspace", "--workspace");
    sh(&["--workspace", &project.path("a")], "true").finish().failed("not a folder", "--workspace");
    let small = ["--workspace", &path, "--apply", "--cold", "--memory", "96M", "--disk", "16M"];
    // These links are more than the host would read, so the agent must leave them out.
    sh(&small, "head -c 8M /dev/zero >.env; for n in {1..12}; do ln .env .git/$n; done; echo 2 >a").ok();
    assert_eq!(project.sh("cat a new"), "2\n1\n");
    project.sh("head -c 15900K /dev/zero >large");
    sh(&small, "true").finish().failed("no space left", "--disk");
}

#[test]
fn the_work_of_a_run_that_fails_times_out_or_conflicts_is_saved() {
    let project = Scratch::new();
    let path = project.path("");
    for (limit, ending, status, cause) in [
        ("1h", "exit 3", 3, "the command failed"),
        ("5s", "sleep 300", 124, "time limit"),
        ("1h", "until test -e /done; do sleep 0.1; done", 125, "both the host and the sandbox changed a"),
    ] {
        project.file("a", "0\n");
        let script = format!("trap 'touch /done' USR1; echo guest | tee a b >/dev/null; echo ready; {ending}");
        let mut job = sh(&["--workspace", &path, "--apply", "--timeout", limit], &script).spawn();
        job.expect_line("ready");
        project.file("a", "host\n");
        if status == 125 {
            job.signal(Signal::USR1);
        }
        let outcome = job.finish();
        let saved = outcome.exited(status).said(cause).stderr.rsplit_once("saved in ").unwrap().1.trim();
        assert_eq!(project.sh(&format!("cat * {saved}/files/*; rm -r {saved}")), "host\nguest\nguest\n");
    }
}

#[test]
fn an_interrupt_ends_a_run_whose_changes_do_not_come() {
    let project = Scratch::new();
    let program =
        "import os; open('0', 'wb').write(b'a' * 2**23); [os.link('0', str(n)) for n in range(1, 500)]; print()";
    let mut job = python(&["--workspace", &project.path(""), "--apply"], program).spawn();
    job.expect_line("");
    let (monitor, mut processes) = (job.monitor(), job.processes().into_iter());
    let supervisor = processes.find(|process| process.name == "cinderbox").unwrap();
    let is_spool =
        |file: &PathBuf| file.starts_with(Home::shared().root()) && file.to_string_lossy().ends_with("(deleted)");
    wait_until("the changes are being read", || supervisor.open_files().iter().any(is_spool));
    monitor.signal(Signal::STOP);
    job.signal(Signal::INT);
    job.finish().exited(125).said("changes are lost: a signal came");
    assert_eq!(project.sh("ls"), "");
}

#[test]
fn a_sandbox_and_its_fork_have_the_workspace_and_a_restore_only_its_files() {
    let (home, project, other) = (Home::with_template(), Scratch::new(), Scratch::new());
    let (path, log) = (project.path(""), other.path("audit"));
    project.sh("echo 0 | tee a b");
    let guest = home.create(&["--workspace", &path, "--audit", &log]);
    let call = |action, name: &str| home.cinderbox(&[action, name]);
    guest.sh("echo 1 >a");
    assert!(call("diff", &guest.name).ok().ends_with("--- a/a\n+++ b/a\n@@ -1,1 +1,1 @@\n-0\n+1\n"));
    assert_eq!(call("apply", &guest.name).ok(), "0 added, 1 changed, 0 removed\n");

    let fork = guest.fork(1).remove(0);
    fork.sh("echo fork | tee a b");
    assert_eq!(call("apply", &fork.name).ok(), "0 added, 2 changed, 0 removed\n");
    assert_eq!(call("diff", &guest.name).ok(), "");
    guest.sh("echo parent | tee b c");
    for action in ["diff", "apply"] {
        call(action, &guest.name).finish().exited(1).said("both the host and the sandbox changed b");
    }
    assert_eq!(project.sh("cat *"), "fork\nfork\n");
    let conflicts: Vec<_> = events(&log, "apply").into_iter().map(|it| it["conflicts"].clone()).collect();
    assert_eq!((conflicts, events(&log, "workspace").len()), (vec![0.into(), 0.into(), 1.into()], 2));

    guest.save("saved");
    let restored = home.create(&["--from", "saved"]);
    assert_eq!(restored.sh("ls /workspace"), "a\nb\nc\n");
    call("apply", &restored.name).finish().failed("has no workspace", "--workspace");
    assert_eq!(home.sh(&["--from", "saved", "--workspace", &other.path("")], "ls").ok(), "audit\n");
}

#[test]
fn apply_takes_some_paths_and_merges_and_diff_sums_up() {
    let (home, project) = (Home::shared(), Scratch::new());
    project.sh("mkdir dir; seq 50 | tee apart overlap dir/a >gone");
    let guest = home.create(&["--workspace", &project.path("")]);
    let call = |words: &[&str]| home.cinderbox(&[&words[..1], &[&guest.name], &words[1..]].concat());
    guest.sh(r"sed -i '50s/.*/guest/' apart overlap dir/a; rm gone; printf '\0' >binary");
    project.sh("sed -i '1s/.*/host/' apart; sed -i '50s/.*/host/' overlap");
    let stat = "apart   | +2 -2 (conflict)\nbinary  | binary\ndir/a   | +1 -1\ngone    | +0 -50\noverlap | +1 -1 (conflict)\n\
                5 files changed, +4 -54\n";
    assert_eq!(call(&["diff", "--stat"]).finish().exited(1).text(), stat);

    call(&["apply", "typo"]).finish().failed("has no typo", "diff --stat");
    assert_eq!(call(&["apply", "./dir/", "gone"]).ok(), "0 added, 1 changed, 1 removed\n");
    call(&["apply", "--merge"]).finish().exited(1).said("changed overlap\n");
    assert_eq!(project.sh("ls; tail -qn 1 apart dir/a"), "apart\ndir\noverlap\n50\nguest\n");
    assert_eq!(call(&["apply", "--merge", "apart"]).ok(), "0 added, 1 changed (1 by a merge), 0 removed\n");

    // A later merge starts from the one before, in a fork too.
    let fork = guest.fork(1).remove(0);
    fork.sh("sed -i '25s/.*/fork/' apart");
    home.cinderbox(&["apply", "--merge", &fork.name, "apart"]).ok();
    assert_eq!(project.sh("grep -n [a-z] apart; wc -l <apart"), "1:host\n25:fork\n50:guest\n50\n");
}

#[test]
fn an_interrupted_apply_makes_no_conflict_of_its_own_writes() {
    let (home, project) = (Home::shared(), Scratch::new());
    project.sh("echo 0 | tee a z");
    let guest = home.create(&["--workspace", &project.path("")]);
    guest.sh("echo 1 | tee a z m{1..300}");
    let mut job = home.cinderbox(&["apply", &guest.name]).spawn();
    while fs::read(project.path("a")).unwrap() != b"1\n" {
        assert!(!job.processes().is_empty(), "{:?}", job.finish());
    }
    job.signal(Signal::KILL);
    job.wait();
    guest.sh("echo 2 | tee *");
    home.cinderbox(&["apply", &guest.name]).ok();
    assert_eq!(project.sh("cat $(ls -A) | uniq -c | xargs"), "302 2\n");
}
