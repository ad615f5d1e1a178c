//! The script that bundles a guest's commits, with the real git on both sides.

use super::*;

const REPOSITORY: &str =
    "git init -qb main; git config user.name a; git config user.email a@b; echo 0 >a; git add a; commit";

/// Runs `work` in the guest and then the script for `folder`, with `path` as its PATH.
fn bundle(work: &str, folder: &str, path: &str) -> (Bench, std::process::Output) {
    let bench = Bench::new(REPOSITORY);
    bench.sh("guest", work);
    bench.sh(".", "mkdir no-git; ln -s $(type -P cat) no-git");
    let mut script = Command::new("/bin/sh");
    script.args(["-c", bundle::SCRIPT, "sh", "bundle"]).arg(bench.path(folder)).arg(path);
    let output = script.env_clear().env("PATH", bench.path("no-git")).output().unwrap();
    (bench, output)
}

fn with_git() -> String {
    format!("{}:", std::env::var("PATH").unwrap())
}

#[test]
fn every_stash_and_every_worktrees_head_comes_back() {
    let work = "for n in 1 2 3; do echo $n >a; git stash -q; done
        git worktree add -q --detach side; cd side; echo 4 >a; git add a; commit";
    let (bench, output) = bundle(work, "guest", &with_git());
    let mut pack = output.stdout.as_slice();
    let header = bundle::Header::read(&mut pack).unwrap_or_else(|| panic!("{output:?}")).render();
    std::fs::write(bench.path("bundle"), [header.as_bytes(), pack].concat()).unwrap();
    let show = "git fetch -q ../bundle 'refs/*:refs/got/*'
        for ref in $(git for-each-ref --format='%(refname)' refs/got); do git show $ref:a; done | sort";
    assert_eq!(bench.sh("host", show), "1 2 3 4");
}

#[test]
fn without_a_new_commit_nothing_is_printed_even_if_there_is_no_git() {
    for (work, folder, path) in [
        ("git worktree add -q side", "guest/side", with_git()),
        ("git branch other; git gc -q", "guest", with_git()),
        ("git branch other", "guest", String::new()),
        ("mkdir -p fixture/.git", "guest/fixture", with_git()),
    ] {
        let (_, output) = bundle(work, folder, &path);
        assert!(output.status.success() && output.stdout.is_empty(), "{work}: {output:?}");
    }
}

#[test]
fn commits_that_git_cannot_pack_are_an_error() {
    let work = "git switch -qc deep/side; echo 1 >a; git add a; commit; git switch -q main";
    for (work, path) in [(work.into(), String::new()), (format!("{work}; echo [ >>.git/config"), with_git())] {
        let (_, output) = bundle(&work, "guest", &path);
        assert!(!output.status.success() && !output.stderr.is_empty(), "{work}: {output:?}");
    }
}
