//! Each kind of checkout that git can make is a working repository in the guest, and no stranger's folder pulls one in.

use super::*;

/// Makes `base`, with a secret on a branch of its own, and gives the user a name.
const BASE: &str = r#"
    git config --global user.name 'Ann "A" Ng'; git config --global include.path more
    printf '[includeIf "gitdir:%s/"]\npath = work\n' "$PWD" >~/more; printf '[user]\nemail = ann@work.test\n' >~/work
    git config --global protocol.file.allow always; git config --global init.defaultBranch main
    git init -q $INIT base; cd base; mkdir sub; echo 1 | tee a b sub/c sub/d >/dev/null; git add .; git commit -qm one
    git tag -am note v1; git switch -qc private; echo hunter2 >secret; git add .; git commit -qm hunter2; git switch -q main
    echo 2 >a; git commit -qam two; git remote add origin https://me:hunter2@example.org/x; cd ..
"#;
const DIRTY: &str = "echo staged >b; git add b; echo unstaged >>b; touch untracked";
const ALL_OBJECTS: &str = "git cat-file --batch-all-objects --batch | grep -ac hunter2 || :";

/// Checks that the checkout `w`, which `script` makes, looks the same in the guest and takes a commit there.
#[track_caller]
fn works(init: &str, script: &str) -> Bench {
    let bench = Bench::within("host/w", &format!("INIT='{init}'; {BASE}\n{script}; cd ~/host/w; {DIRTY}"));
    let look = "git status --short; git branch --show-current; git log --format='%H %s'; git diff; git diff --cached";
    assert_eq!(bench.sh("guest", look), bench.sh("host/w", look), "{script}");
    let commit =
        "git commit -qam three; git fsck --no-dangling --no-progress; git log -1 --format='%an %ae'; git remote";
    assert_eq!(bench.sh("guest", commit), r#"Ann \"A\" Ng ann@work.test"#, "{script}");
    assert_eq!(bench.sh("guest", "grep -rl example.org . || :"), "");
    bench
}

#[test]
fn repositories_inside_the_folder_go_in_whole_and_without_a_word() {
    for (init, script) in [
        ("", "mv base w"),
        ("--object-format=sha256", "mv base w; git -C w gc -q"),
        ("", "mv base w; git -C w switch -q --detach; git -C w update-index --split-index"),
        ("", "mv base w; git -C w sparse-checkout set --sparse-index other"),
        ("", "git clone -q --depth 1 file://$PWD/base w"),
        ("", "mv base w; mv w/.git w/.store; echo gitdir: .store >w/.git; echo .store >>w/.store/info/exclude"),
    ] {
        assert_eq!(works(init, script).warnings, [""; 0], "{script}");
    }
}

#[test]
fn from_outside_the_folder_comes_only_the_history_of_head_and_its_source_is_named() {
    for (init, script) in [
        ("", "git -C base worktree add -q -b topic ../w"),
        ("--object-format=sha256", "git -C base gc -q; git -C base worktree add -q --detach ../w"),
        ("", "git clone -q --bare base base.git; git -C base.git worktree add -q ../w main"),
        ("", "git -C base worktree add -q ../w; git -C w sparse-checkout set other"),
        ("", "git clone -q --shared base w"),
        ("", "git clone -q --separate-git-dir base.git base w; git -C w config core.worktree ../w"),
    ] {
        let bench = works(init, script);
        assert_eq!(bench.sh("guest", &format!("{ALL_OBJECTS}; git tag")), "0 v1", "{script}");
        let [warning] = &bench.warnings[..] else { panic!("{script}: {:?}", bench.warnings) };
        assert!(warning.contains("history of HEAD from") && warning.contains("host/base"), "{warning}");
    }
}

#[test]
fn refs_in_a_reftable_become_files() {
    // Older gits cannot make one, and their users have none.
    let help = Command::new("git").args(["init", "-h"]).output().unwrap();
    let knows_reftables = String::from_utf8_lossy(&help.stdout).contains("--ref-format");
    let init = if knows_reftables { "--ref-format=reftable" } else { "" };
    for script in ["mv base w", "git -C base worktree add -q -b topic ../w"] {
        assert_eq!(works(init, script).sh("guest", "git tag; test ! -e .git/reftable"), "v1");
    }
}

#[test]
fn an_unfinished_merge_goes_on() {
    let bench = works("", "mv base w; git -C w merge -q --no-commit private 2>/dev/null");
    assert_eq!(bench.sh("guest", "git log -1 --format=%p | wc -w"), "2");
}

#[test]
fn submodules_and_nested_repositories_are_repositories_too() {
    let add = "git init -q top; cd top; touch b; echo '*.o' >.gitignore; git submodule -q add ../base lib
        (cd lib; touch kept.o; git add -f kept.o; git commit -qm o); git add .; git commit -qm top; cd ..";
    for script in [
        "mv top w; git clone -q base w/nested; echo dirt >>w/lib/a",
        "git -C top worktree add -q ../w; git clone -q top/lib w/lib",
    ] {
        let bench = works("", &format!("{add}\n{script}"));
        let look = "git -C lib status --short; git -C lib log --format=%s; git submodule status | cut -c -1,43-45";
        assert_eq!(bench.sh("guest", look), bench.sh("host/w", &format!("git submodule -q init; {look}")), "{script}");
    }
    let inner = Bench::within("host/top/lib", &format!("INIT=; {BASE}\n{add}"));
    assert_eq!(inner.sh("guest", &format!("git log --format=%s; git status --short; {ALL_OBJECTS}")), "o two one 0");
}

#[test]
fn a_subfolder_gets_one_commit_of_itself_and_the_rules_from_above() {
    let script = "cd base; git merge -q private -m hunter2; printf '*.o\n/s*/x\n/hunter2\n' >.gitignore
        echo '*.txt eol=crlf' >.gitattributes; cd sub; echo t >t.txt; git add ..; git commit -qm hunter2
        rm t.txt; git checkout -q t.txt; echo 3 >c; git add c; rm d; touch new";
    let bench = Bench::within("host/base/sub", &format!("INIT=; {BASE}\n{script}"));
    let look = "touch x y.o; git status --short .";
    assert_eq!(bench.sh("guest", look), bench.sh("host/base/sub", look));
    assert_eq!(
        bench.sh("guest", &format!("git rev-list --all --count; {ALL_OBJECTS}; grep -rl hunter2 . || :")),
        "1 0"
    );
    bench.sh("guest", "git commit -qam more; git fsck --no-dangling --no-progress");
    assert_eq!(bench.warnings, [""; 0]);
    assert_eq!(Bench::within("host/data", "git init -q; mkdir data; touch data/a").sh("guest", "ls -A"), "a");
}

#[test]
fn a_strangers_folder_gets_no_repository_by_naming_it_and_runs_nothing() {
    for script in [
        "echo gitdir: ../base/.git >w/.git",
        "ln -s ../base/.git w/.git",
        "git -C base worktree add -q ../mine; echo gitdir: ../base/.git/worktrees/mine >w/.git",
        "mkdir w/.git; echo ref: refs/heads/private >w/.git/HEAD; echo ../../base/.git >w/.git/commondir",
        "mkdir w/own; echo gitdir: own >w/.git; echo $PWD/w/.git >w/own/gitdir; echo ../../base/.git >w/own/commondir",
    ] {
        let bench = Bench::within("host/w", &format!("INIT=; {BASE}\nmkdir w; {script}"));
        assert_eq!(bench.sh("guest", "ls -A"), "", "{script}");
        assert!(bench.warnings[0].contains("git will not work") && bench.warnings[0].contains("does not point back"));
    }
    let script = "git init -q w; cd w; echo ../../../base/.git/objects >.git/objects/info/alternates
        ln -s ../../../../base/.git/refs/heads/private .git/refs/heads/main
        git update-index --add --cacheinfo 100644,$(git -C ../base rev-parse private:secret),loot
        echo hunter2 >~/key; git config core.excludesFile ~/key; git config include.path ~/key
        for key in core.fsmonitor core.pager uploadpack.packObjectsHook; do git config $key 'touch ~/ran'; done";
    let bench = Bench::within("host/w", &format!("INIT=; {BASE}\n{script}"));
    assert_eq!(bench.sh("guest", &format!("{ALL_OBJECTS}; grep -rl hunter2 . || :; test ! -e ../ran")), "0");
}

#[test]
fn no_link_among_a_strangers_objects_leads_to_another_repository() {
    for (script, words) in [
        (
            "ln -s ../../../base/.git .git/objects/p; echo ../../../base/.git/objects >.git/objects/info/alternates",
            "p is",
        ),
        (
            "mkdir pool; ln -s ../../base/.git/objects/pack pool; echo ../../pool >.git/objects/info/alternates",
            "pack is",
        ),
    ] {
        let head = "echo ref: borrowed/p/refs/heads/private >.git/refs/heads/main";
        let bench = Bench::within("host/w", &format!("INIT=; {BASE}\ngit init -q w; cd w; {script}; {head}"));
        assert_eq!(bench.sh("guest", "find . -name .git"), "");
        assert!(bench.warnings[0].contains(&format!("{words} a symlink")), "{:?}", bench.warnings);
    }
}

#[test]
fn no_repository_inside_the_folder_gets_a_history_that_is_kept_out() {
    let worktree = "git worktree add -q --detach inner main";
    for script in [
        "git init -q ..; cd ..; printf '/.git\nbase' >.cinderboxignore; mkdir x; echo gitdir: ../base/.git >x/.git",
        "echo /.git >.cinderboxignore; mkdir x; echo gitdir: ../.git >x/.git",
        &format!("echo /.git >.cinderboxignore; {worktree}"),
        &format!("git switch -q private; echo /secret >.cinderboxignore; {worktree}"),
    ] {
        let root = if script.contains("cd ..") { "host" } else { "host/base" };
        let bench = Bench::within(root, &format!("INIT=; {BASE}\ncd base; {script}"));
        assert_eq!(bench.sh("guest", "find . -name .git"), "", "{script}");
    }
    assert_eq!(works("", &format!("mv base w; cd w; {worktree}")).sh("guest/inner", "git log -1 --format=%s"), "two");
}

#[test]
fn a_history_that_is_too_large_shrinks_and_does_not_fail_the_start() {
    let grow =
        |size| format!("git init -q; head -c {size} /dev/urandom >a; git add a; commit; echo 1 >a; git add a; commit");
    for (script, folder) in [(grow("33M"), "guest"), (format!("mkdir in; cd in; {}", grow("12M")), "guest/in")] {
        let bench = Bench::new(&script);
        assert_eq!(bench.sh(folder, "git status --short; git rev-list --count HEAD"), "1");
        assert_eq!(
            bench.warnings,
            ["the history is too large for the sandbox's disk, so git there gets only the last commit"]
        );
    }
}

#[test]
fn the_users_own_ignore_file_holds_for_status() {
    let bench = works("", "mv base w; mkdir -p ~/.config/git; echo .idea >~/.config/git/ignore; touch w/.idea");
    assert_eq!(bench.sh("guest", "ls .idea"), ".idea");
}

#[test]
fn lfs_files_are_clean_come_back_after_a_checkout_and_never_become_pointers() {
    let lfs = "git lfs install >/dev/null; cd base; git lfs track '*.bin' >/dev/null; echo old >sub/m.bin; git add .
        git commit -qm old; echo real >sub/m.bin; git commit -qam real; cd ..";
    for (root, script) in [("base", ":"), ("w", "git -C base worktree add -q ../w"), ("base/sub", ":")] {
        let mut bench = Bench::within(&format!("host/{root}"), &format!("INIT=; {BASE}\n{lfs}\n{script}"));
        let file = if root.ends_with("sub") { "m.bin" } else { "sub/m.bin" };
        let work = format!("echo spoilt >{file}; git checkout -q .; git status --short; cat {file}");
        assert_eq!(bench.sh("guest", &work), "real");
        bench.sh("guest", &format!("git show HEAD:{file} >{file}"));
        assert_eq!(bench.apply().unwrap(), Changes::default());

        let pointer =
            bench.sh("guest", &format!("echo new >{file}; git commit -qam new; git show HEAD:{file} | tee {file}"));
        assert!(pointer.ends_with("size 4") && pointer.contains(&bench.sh("guest", "echo new | sha256sum")[..64]));
        assert!(bench.apply().unwrap_err().to_string().contains("only a pointer of Git LFS"));
        assert_eq!(bench.sh(&format!("host/{root}"), &format!("cat {file}")), "real");
    }
}

#[test]
fn what_cannot_work_is_said() {
    for (script, words) in [
        ("echo gitdir: gone >.git", "leads nowhere"),
        ("git init -q; touch key; git add key; echo key >.cinderboxignore", "would reveal key"),
        ("git init -q; git config filter.crypt.clean x", "filter crypt does not run"),
        (
            "git init -q; git config --global filter.nb.clean x; echo '* filter=nb' >.gitattributes",
            "filter nb does not",
        ),
        ("git init -q; git lfs install --local; git config lfs.storage ~/elsewhere", "lfs.storage"),
        (
            &format!("cd ..; INIT=; {BASE}git clone -qs base host; cd host; git checkout origin/private ."),
            "staged files",
        ),
    ] {
        assert!(Bench::new(script).warnings[0].contains(words), "{script}");
    }
}
