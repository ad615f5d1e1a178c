//! Patches, applies and conflicts.

use super::*;

const BEFORE: &str = r#"
    seq 100 >lines; seq 9 >gone; printf a >open; echo a >closed; echo a >mode; echo a >both; echo a >emptied
    printf 'a\r\nb\rc\r\n' >mixed; printf 'a\r\n' >dos; printf '\0a' >binary; printf '\0' >binary-gone; touch empty-gone
    ln -s lines link; ln -s lines to-file; echo a >to-link; echo a >to-folder; mkdir -p from-folder/in old/er
    echo a >from-folder/in/a; echo a >old/er/a; echo a >'with space'; echo a >'odd "mode'; seq 5 >top"#;
const CHANGE: &str = r#"
    sed -i '1d; 20s/$/x/; 50,52d; 80a new' lines; rm -r gone binary-gone empty-gone old; echo a >open; printf a >closed
    chmod +x mode both 'odd "mode'; echo b >>both; : >emptied; echo d >>mixed; printf 'b\r\n' >>dos; sed -i '1i 0' top
    head -c 70000 /dev/urandom >>binary; seq 1300000 >large; touch empty 'empty too'; truncate -s 1M holes
    ln -sf open link; rm to-file; echo a >to-file; ln -sf /nowhere to-link; rm to-folder; mkdir to-folder
    echo a >to-folder/a; rm -r from-folder; echo a >from-folder; echo b >'with space'; ln -s $'\e[2J' loud
    echo a >$'q"\\\n\t\e\xff\xc3\xa9'; printf 'shown\e[2J\xe2\x80\xae\xff\n' >escape; echo '-- a/x' >./-dash"#;

#[test]
fn git_apply_and_apply_both_give_the_guests_tree() {
    for init in ["", "git init -q --object-format=sha256"] {
        let mut bench = Bench::new(&format!("{init}\n{BEFORE}"));
        let before = bench.survey("host");
        bench.sh("guest", CHANGE);
        let (patch, changes) = bench.diff();
        assert_eq!(bench.survey("host"), before);
        let shown = patch.replace("\r\n", "\n");
        assert!(printable(shown.as_bytes()) == shown && shown.contains("\n# +shown\\u{1b}[2J"));
        assert!(patch.contains("@@ -17,7 +16,7 @@\n 17\n 18\n 19\n-20\n+20x\n") && patch.contains(" a\r\n+b\r\n"));
        std::fs::write(bench.path("patch"), patch).unwrap();
        bench.sh(".", "cp -a host patched; cd patched; git apply ../patch");
        assert_eq!(bench.survey("patched"), bench.survey("guest"));

        assert_eq!(bench.apply().unwrap(), changes);
        assert_eq!(bench.survey("host"), bench.survey("guest"));
        assert!(!bench.path("host/old").exists());
        assert_eq!(bench.diff(), (String::new(), Changes::default()));
    }
}

#[test]
fn a_change_on_both_sides_stops_the_whole_apply() {
    let mut bench = Bench::new("mkdir dir; for f in a b c same host guest dir/a; do echo 0 >$f; done");
    bench.sh("host", "echo h | tee a b new host dir/extra file; rm c; echo s >same; mkfifo fifo");
    bench.sh("guest", "rm -r b dir; mkdir file; echo g | tee a c new guest dir file/a fifo; echo s >same");
    let (before, changes) = (bench.survey("host"), bench.diff().1);
    assert_eq!((&*words(&changes.conflicts), &*words(&changes.changed)), ("a b c dir fifo file/a new", "guest"));
    assert_eq!(bench.apply().unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(bench.survey("host"), before);

    bench.sh("host", "echo 0 | tee a b c; rm new dir/extra file fifo");
    bench.apply().unwrap();
    assert_eq!(bench.sh("host", "cat a c dir host same; test ! -e b"), "g g g h s");
}

#[test]
fn a_second_apply_brings_only_what_is_new() {
    let mut bench = Bench::new("echo 0 | tee a b");
    bench.sh("guest", "echo 1 | tee a b c");
    bench.apply().unwrap();
    bench.sh("host", "echo host >a; rm c");
    bench.sh("guest", "echo 0 >b");
    assert_eq!(words(&bench.apply().unwrap().changed), "b");
    assert_eq!(bench.sh("host", "cat *"), "host 0");
}

#[test]
fn only_the_hosts_rules_count_and_an_ignored_file_is_never_touched() {
    let mut bench = Bench::new("mkdir dir; echo 0 | tee .env dir/.env dir/a late; printf '.env\nout/\n' >.gitignore");
    bench.sh("host", "echo late >>.gitignore");
    bench.sh("guest", "rm -r dir; mkdir out; echo 1 | tee .env out/a late; echo '!.env' >.cinderboxignore");
    bench.apply().unwrap();
    assert_eq!(bench.names("host"), ".cinderboxignore .env .gitignore dir/.env late");
    // The guest's rule is the host's by now, and still the file stays.
    assert_eq!(bench.apply().unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(bench.sh("host", "cat .env late"), "0 1");
}

#[test]
fn a_file_keeps_the_hosts_mode_gets_no_set_id_bit_and_leaves_its_hard_links_alone() {
    let mut bench = Bench::new("echo 0 | tee a b; chmod 640 a b; ln a ../linked");
    bench.sh("guest", "echo 1 | tee a c; chmod 666 a; chmod 4777 b; chmod 6700 c; ln c d");
    bench.apply().unwrap();
    assert_eq!(bench.sh("host", "stat -c %a:%h a b c d; cat ../linked"), "640:1 750:1 700:1 700:1 0");
}

#[test]
fn what_a_run_cannot_apply_is_saved() {
    for succeeded in [true, false] {
        let (mut bench, mut applied) = (Bench::new("echo 0 | tee a b"), Applied::default());
        bench.sh("host", "echo host >a");
        bench.sh("guest", "mkdir new; echo guest | tee a new/c; rm b");
        let (unapplied, saved) = ((!succeeded).then_some("it failed"), bench.path("store/unapplied/a"));
        let message =
            bench.workspace.settle(&bench.fetch(), &mut bench.baseline, unapplied, &saved, &mut applied).unwrap();
        let saved = applied.saved.unwrap();
        assert!(message.ends_with(&saved) && message.contains("conflict") == succeeded, "{message}");
        assert_eq!(bench.sh("host", &format!("cat a b {saved}/files/{{a,new/c}}")), "host 0 guest guest");
        bench.sh("host", &format!("git apply {saved}/changes.patch"));
        assert_eq!(bench.survey("host"), bench.survey("guest"));
    }
}

#[test]
fn large_ignored_files_are_cut_short_and_their_neighbours_are_not() {
    let mut bench = Bench::new("echo 'junk*' >.gitignore; for d in a b c; do mkdir $d; seq 50000 >$d/kept; done");
    bench.sh("guest", "for d in a b c; do echo >>$d/kept; ln -s kept $d/junk-link; mkdir -p $d/junk/in; done");
    // With its hard links, each of these alone is more than the host would read.
    bench.sh("guest", "head -c 8M /dev/zero >junk; for n in {1..20}; do ln junk a/junk$n; ln junk b/junk/in/$n; done");
    let ((mut input, mut output), (decline, declined)) = (io::pipe().unwrap(), std::sync::mpsc::channel());
    let guest = bench.path("guest");
    let agent = std::thread::spawn(move || {
        Source::open(&guest).unwrap().send_heeding(&mut output, &mut || declined.try_recv().ok()).unwrap()
    });
    let decline = |number| _ = decline.send(number);
    let fetched = bench.read_tree(Stream::new(&mut input, &decline, &explain, ROOM, Duration::MAX)).unwrap();
    assert!(agent.join().unwrap().bytes < 16 << 20);
    bench.workspace.apply(&fetched, &mut bench.baseline, &mut Applied::default()).unwrap();
    bench.sh("guest", "rm -r junk */junk*");
    assert_eq!(bench.survey("host"), bench.survey("guest"));
}
