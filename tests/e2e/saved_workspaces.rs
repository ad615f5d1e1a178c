//! A workspace that came with a snapshot: `diff` against it, and `--update-workspace`.

use crate::harness::{Guest, Home, Scratch};

/// Saves the snapshot `env`, with a workspace in which things have been installed.
fn prepare<'a>(home: &'a Home, project: &Scratch) -> Guest<'a> {
    project.sh("mkdir web; echo 0 | tee same changed gone kept.log; printf '.venv\n*.log\n' >.gitignore
        echo node_modules >web/.gitignore; git init -q; git add -f .; git commit -qm first; touch -d @1000 same");
    let guest = home.create(&["--workspace", &project.path("")]);
    guest.sh("mkdir .venv web/node_modules .cache; echo 0 | tee {.venv,web/node_modules,.cache}/a; echo '*' >.cache/.gitignore");
    guest.save("env");
    guest
}

#[test]
fn a_snapshots_workspace_is_compared_with_and_updated_in_place() {
    let (home, project) = (Home::with_template(), Scratch::new());
    let _first = prepare(&home, &project);
    let (task, path) = (home.create(&["--from", "env"]), project.path(""));
    task.sh("cd /workspace; rm gone; echo 1 | tee changed new kept.log new.log {.venv,web/node_modules,.cache}/a");
    let patch = home.cinderbox(&["diff", &task.name]).ok();
    project.sh(&format!("git apply <<'END'\n{patch}END"));
    assert_eq!(project.sh("git status --short --ignored"), " M changed\n D gone\n M kept.log\n?? new\n");
    home.cinderbox(&["apply", &task.name]).finish().failed("no workspace to apply", "git apply");

    let updated = home.create(&["--from", "env", "--workspace", &path, "--update-workspace"]);
    let seen = updated.sh("echo *; cat changed {.venv,web/node_modules,.cache}/a; stat -c %Y same; echo 2 >same");
    assert_eq!(seen, "changed kept.log new same web\n1\n0\n0\n0\n1000\n");
    assert_eq!(home.cinderbox(&["apply", &updated.name]).ok(), "0 added, 1 changed, 0 removed\n");

    home.sh(&["--from", "env", "--update-workspace"], "true").finish().failed("no folder", "--workspace");
    home.sh(&["--workspace", &path, "--update-workspace"], "true").finish().failed("only a snapshot", "--from");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn forks_compare_with_the_snapshot_after_it_has_been_exported_and_removed() {
    let (home, project, scratch) = (Home::with_template(), Scratch::new(), Scratch::new());
    drop(prepare(&home, &project));
    home.cinderbox(&["snapshot", "export", "env", &scratch.path("export")]).ok();
    home.cinderbox(&["snapshot", "import", &scratch.path("export"), "copy"]).ok();
    let task = home.create(&["--from", "copy"]);
    home.cinderbox(&["snapshot", "rm", "env", "copy"]).ok();
    let stat = |guest: &Guest| home.cinderbox(&["diff", "--stat", &guest.name]).ok();
    assert_eq!(stat(&task), "");
    task.sh("echo 1 >/workspace/changed");
    let fork = task.fork(1).remove(0);
    drop(task);
    fork.sh("cd /workspace; echo new >>.gitignore; touch new; git -c user.name=a -c user.email=a@b commit -qam second");
    assert_eq!(stat(&fork), ".gitignore | +1 -0\nchanged    | +1 -1\nnew        | +0 -0\n3 files changed, +2 -1\n");
    let bundled = home.cinderbox(&["diff", "--bundle", &scratch.path("bundle"), &fork.name]).finish();
    project.sh(bundled.exited(0).stderr.lines().last().unwrap());
    assert_eq!(project.sh("git log --all --format=%s | sort"), "first\nsecond\n");

    fork.save("later");
    assert_eq!(stat(&home.create(&["--from", "later"])), "");
    home.create(&[]).save("plain");
    let plain = home.create(&["--from", "plain"]);
    home.cinderbox(&["diff", &plain.name]).finish().failed("has no workspace", "--workspace");
    let options = ["--from", "plain", "--workspace", &project.path(""), "--update-workspace"];
    assert_eq!(home.sh(&options, "cat same").ok(), "0\n");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn an_update_for_another_user_gives_it_the_files_and_their_changes_still_merge() {
    let (home, project) = (Home::with_template(), Scratch::new());
    project.sh("seq 20 >long");
    drop(prepare(&home, &project));
    project.sh("git rm -q gone; git commit -qm second; touch same");
    let options = ["--from", "env", "--workspace", &project.path(""), "--update-workspace"];
    let script = "git log --format=%s; git status --short; stat -c %u . web; stat -c '%u %Y' same
        cat {.venv,web/node_modules,.cache}/a; test ! -e gone; test ! -e /.cinderbox-*; echo 1 >web/new";
    let seen = home.sh(&[&options[..], &["-u", "1234", "--apply"]].concat(), script).ok();
    assert_eq!(seen, "second\nfirst\n1234\n1234\n1234 1000\n0\n0\n0\n");
    assert_eq!(project.sh("git status --short --ignored"), "?? web/new\n");

    let guest = home.create(&options);
    let fork = guest.fork(1).remove(0);
    fork.sh("sed -i 20d long");
    project.sh("sed -i 1d long");
    assert_eq!(
        home.cinderbox(&["apply", "--merge", &fork.name]).ok(),
        "0 added, 1 changed (1 by a merge), 0 removed\n"
    );
}
