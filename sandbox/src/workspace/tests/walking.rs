//! What goes in.

use super::*;

#[test]
fn ignored_and_special_files_stay_out_and_symlinks_are_not_followed() {
    let bench = Bench::new(
        r"mkdir -p build sub/deep ../outside; mkfifo fifo; ln -s ../outside link
        touch a.log keep.log build/x sub/{b.log,c.tmp,deep/c.tmp} c.tmp secret $'caf\xe9' .env x '{x,y}' ../outside/x
        printf '\xef\xbb\xbf*.log\r\n!keep.log\r\nbuild/\n.env\n{x,y}\n[z-a]\ncaf\xe9\n' >.gitignore
        printf '!b.log\n/c.tmp' >sub/.gitignore
        printf '\xff\xfe' >.cinderboxignore; printf 'secret\r\n!.env' | iconv -t UTF-16LE >>.cinderboxignore",
    );
    let expected = ".cinderboxignore .env .gitignore c.tmp keep.log link sub/.gitignore sub/b.log sub/deep/c.tmp x";
    assert_eq!(bench.names("guest"), expected);
    assert_eq!(bench.sh("guest", "readlink link"), "../outside");
    assert_eq!(bench.diff(), (String::new(), Changes::default()));
}

#[test]
fn the_rules_of_the_repository_hold_in_its_subfolder_and_none_from_beyond() {
    let bench = Bench::within(
        "host/repo/sub",
        "echo a >.gitignore; git init -q repo; cd repo; mkdir sub; touch sub/{a,b,c,d,e}
        printf 'b\n/sub/c\ne\n' >.gitignore; echo d >>.git/info/exclude; git add -f sub/e",
    );
    assert_eq!(bench.sh("guest", "ls -A"), ".git a e");
}

#[test]
fn git_works_in_the_guest_with_tracked_files_that_match_a_rule_and_without_credentials() {
    for (init, version) in [("", 2), ("", 4), ("--object-format=sha256", 2)] {
        let bench = Bench::new(&format!(
            "git init -q {init}; mkdir -p out/in; touch out/{{in/tracked,in/tracked2,other}} a.log b.log later
            printf 'out/\n*.log\n' >.gitignore; git add .gitignore; git add -f out/in a.log; commit
            git add -N later; git update-index --index-version {version}
            git remote add origin https://me:hunter2@example.org/x; git config http.extraHeader hunter2
            echo hunter2 | tee .git/FETCH_HEAD .git/hooks/pre-push .git/objects/info/alternates"
        ));
        assert_eq!(bench.names("guest"), ".gitignore a.log later out/in/tracked out/in/tracked2");
        assert_eq!(bench.sh("guest", "git status --short; git log --format=%s; grep -rl hunter2 . || :"), "A later a");
    }
}

#[test]
fn history_stays_out_if_it_holds_a_file_that_is_kept_out() {
    for (rules, expected) in [("key", "a"), ("key\n!.git", ".git a"), (".git", "a key")] {
        let bench = Bench::new(&format!("git init -q; touch a key; git add .; echo '{rules}' >.cinderboxignore"));
        assert_eq!(bench.sh("guest", "ls -AI .cinderboxignore"), expected);
    }
}

#[test]
fn the_store_is_no_part_of_a_workspace() {
    let mut bench = Bench::new("touch a; mv ../store .; touch store/key; ln -s host/store ../store");
    assert_eq!(bench.names("guest"), "a");
    bench.sh("guest", "mkdir store; touch store/planted");
    assert_eq!(bench.apply().unwrap(), Changes::default());
    bench.sh("host", "git init -q");
    for (path, problem) in [("store", "store"), ("host/a", "not a folder"), ("host/.git/hooks", ".git folder")] {
        assert!(resolve(&bench.workspace.store, &bench.path(path)).unwrap_err().summary().contains(problem));
    }
}

#[test]
fn a_file_that_is_too_large_is_refused_before_it_is_read() {
    let (bench, mut stream) = (Bench::new(""), Vec::new());
    bench.sh("host", "truncate -s 1T huge");
    let error = bench
        .workspace
        .write_tree(&mut stream, &explain, &GitEnvironment::default(), None, None)
        .err()
        .unwrap()
        .to_string();
    assert!(error.contains("with huge") && error.contains("--disk") && stream.is_empty(), "{error}");
}
