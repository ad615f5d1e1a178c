//! Git in a workspace, and the way back for its commits. The library's own tests cover each kind of checkout.

use crate::harness::{Home, Scratch, sh};

const REPOSITORY: &str = "git init -qb main base; cd base; echo 0 >a; git add .; git commit -qm one; cd ..";

/// The lines that cinderbox has told its user to run.
fn fetch_lines(stderr: &str) -> String {
    stderr.lines().filter(|line| line.starts_with("  git ")).collect::<Vec<_>>().join("\n")
}

#[test]
fn commits_in_a_worktree_with_lfs_come_back_by_the_printed_line() {
    let project = Scratch::new();
    project.sh(&format!(
        "{REPOSITORY}; cd base; git lfs install --local; git lfs track '*.bin'; echo real >model.bin
         git add .; git commit -qm lfs; git worktree add -qb topic \"../it's\""
    ));
    let survey = "find base/.git -type f -exec cksum {} + | sort; cat \"it's/.git\"";
    let before = project.sh(survey);
    let script = r#"git status --short; git branch --show-current; echo spoilt >model.bin; git checkout -q .
        git switch -qc 'side$(reboot)'; echo side >b.bin; git add b.bin; git commit -qm side; git switch -q topic
        echo 1 >a; git commit -qam topic"#;
    let outcome = sh(&["--workspace", &project.path("it's"), "--apply"], script).with_git_user().reported().finish();
    assert_eq!(outcome.exited(0).said("gets the history of HEAD from").text(), "topic\n");
    assert_eq!(project.sh(survey), before);
    assert_eq!(project.sh("cd it*; cat a model.bin"), "1\nreal\n");

    let (line, bundle) = (fetch_lines(&outcome.stderr), outcome.report["apply"]["bundle"].as_str().unwrap());
    assert!(line.contains(bundle) && line.contains("transfer.fsckObjects=true") && !line.contains("reboot"), "{line}");
    outcome.said(&format!("copy what is in {bundle}.lfs"));
    let objects = format!("cp -R {bundle}.lfs/. base/.git/lfs/objects");
    let format = "%(refname:lstrip=3) %(subject) %(authorname)";
    let fetched = project.sh(&format!(
        "{line}; {objects}; rm -r $(dirname {bundle}); git -C base for-each-ref --format '{format}' refs/cinderbox"
    ));
    assert_eq!(fetched, "heads/side$(reboot) side Ann\nheads/topic topic Ann\n");
    assert_eq!(
        project.sh("cd base; git checkout -q $(git rev-parse --glob='refs/cinderbox/*/side*'); cat b.bin"),
        "side\n"
    );
}

#[test]
fn a_run_without_commits_has_no_bundle_and_a_failed_one_keeps_its_commits() {
    let project = Scratch::new();
    project.sh(REPOSITORY);
    let options = ["--workspace", &project.path("base"), "--apply"];
    let quiet = sh(&options, "git branch other; echo 1 >a").reported().finish();
    quiet.ok();
    assert_eq!(quiet.report["apply"].get("bundle"), Some(&serde_json::Value::Null));

    let options = [&options[..], &["-e", "PATH=/opt:/bin"]].concat();
    let failed = sh(&options, "mv /bin/git /opt; git switch -q --detach; git commit -qam lost; exit 3")
        .with_git_user()
        .reported()
        .finish();
    let (line, bundle) = (fetch_lines(&failed.exited(3).stderr), failed.report["apply"]["bundle"].as_str().unwrap());
    let log = format!("{line}; rm -r $(dirname {bundle}); git -C base log --format=%s --glob=refs/cinderbox");
    assert_eq!(project.sh(&log), "lost\none\n");
}

#[test]
fn a_named_sandbox_bundles_the_commits_of_each_repository() {
    let (home, project) = (Home::shared(), Scratch::new());
    project.sh(&format!(
        "{REPOSITORY}; git clone -q base top; git -C top -c protocol.file.allow=always submodule -q add ../base lib"
    ));
    let created = home.cinderbox(&["create", "--workspace", &project.path("top")]).with_git_user().ok();
    let guest = home.guest(created.trim());
    let bundle = || home.cinderbox(&["diff", "--bundle", &project.path("commits"), &guest.name]).finish();
    bundle().exited(0).said("no commit");
    guest.sh("echo 1 >lib/a; git -C lib commit -qam inner; git commit -qam outer");
    let script = "ls; for at in top top/lib; do git -C $at log -1 --format=%s --glob=refs/cinderbox; done";
    let lines = fetch_lines(&bundle().exited(0).stderr);
    assert_eq!(project.sh(&format!("{lines}\n{script}")), "base\ncommits\ncommits.1\ntop\nouter\ninner\n");
}
