//! Guests that try to reach `.git` or the outside, or never to end.

use cinderbox_protocol::frame;
use cinderbox_protocol::tree::{Entry, Item, Time};

use super::*;

fn entry(name: &str) -> Entry {
    let time = Time { seconds: 0, nanoseconds: 0 };
    Entry { name: name.as_bytes().to_vec().into(), mode: 0o755, accessed: time, modified: time }
}

fn stream(items: &[Item]) -> Vec<u8> {
    let mut stream = Vec::new();
    items.iter().for_each(|item| frame::encode(item, &mut stream));
    stream
}

/// A stream without an end.
struct Repeated(io::Cursor<Vec<u8>>);

impl Read for Repeated {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.set_position(self.0.position() % self.0.get_ref().len() as u64);
        self.0.read(buffer)
    }
}

#[test]
fn nothing_is_written_under_git_by_any_name() {
    let mut bench = Bench::new("git init -q; mv .git real; ln -s real .git; mkdir sub; git init -q sub/nested");
    let before = bench.survey("host");
    bench.sh(
        "guest",
        r#"for d in .git .GIT sub/.Git '.git. ' GIT~1 $'.g\xe2\x80\x8cit' sub/nested/.git real; do
            mkdir -p "$d/hooks"; touch "$d"/{config,hooks/pre-commit}
        done; mkdir file; echo gitdir: /x >file/.git"#,
    );
    assert!(bench.names("guest").contains("real/hooks/pre-commit"));
    assert_eq!(bench.apply().unwrap(), Changes::default());
    assert_eq!(bench.survey("host"), before);
}

#[test]
fn no_symlink_of_either_side_is_written_through() {
    let mut bench = Bench::new(
        "mkdir ../outside dir; echo 0 | tee ../outside/a dir/a; ln -s ../outside old; ln -s ../outside/a file",
    );
    bench.sh("guest", "rm old file; mkdir old; echo 1 | tee old/a file; ln -s ../outside new");
    bench.apply().unwrap();
    bench.sh("guest", "rm new; mkdir new; echo 1 >new/a");
    bench.apply().unwrap();
    assert_eq!(bench.survey("host"), bench.survey("guest"));

    bench.sh("host", "rm -r dir; ln -s ../outside dir");
    bench.sh("guest", "echo 1 | tee dir/a dir/b");
    assert_eq!(words(&bench.diff().1.conflicts), "dir/a dir/b");
    bench.sh("guest", "rm -r dir");
    bench.apply().unwrap();
    assert_eq!(bench.sh("outside", "ls; cat a"), "a 0");

    bench.sh(".", "mv host moved; ln -s outside host");
    assert!(bench.apply().unwrap_err().summary().contains("replaced by a symlink"));
}

#[test]
fn a_tree_that_no_folder_could_hold_is_refused() {
    let (bench, link) = (Bench::new(""), |name, target: &[u8]| Item::Symlink(entry(name), target.to_vec().into()));
    let named = ["..", ".", "", "a/b", "/a", "a\0"].map(|name| (vec![Item::Folder(entry(name))], "a name that"));
    let others = [
        (vec![link("a", b"b"), Item::Folder(entry("a"))], "one name twice"),
        (vec![link("a", b"")], "a target that"),
        (vec![Item::File(entry("a")), Item::Hole(u64::MAX)], "larger than the sandbox's disk"),
        (vec![Item::File(entry("a")), Item::File(entry("b"))], "inside a file"),
        (vec![Item::Failed("\x1b[2J\n".into())], "\\u{1b}[2J\\n"),
        (vec![], "cannot talk"),
    ];
    for (items, expected) in named.into_iter().chain(others) {
        let bytes = [stream(&[Item::Folder(entry(""))]), stream(&items)].concat();
        let error = bench.read(bytes.as_slice()).err().unwrap().to_string();
        assert!(error.contains(expected), "{items:?}: {error}");
    }
}

#[test]
fn an_endless_or_slow_tree_ends() {
    let (bench, folder) = (Bench::new(""), |name| Item::Folder(entry(name)));
    for (start, repeated, expected) in [
        (vec![folder("")], folder("a"), "256 names"),
        (vec![folder("")], folder(".git"), "too deep"),
        (vec![folder("")], Item::Skipped(vec![b'a'; 200].into()), "too large"),
        (vec![folder(""), Item::File(entry("a"))], Item::Hole(0), "too large"),
        (vec![folder(""), Item::File(entry("a"))], Item::Hole(1 << 20), "larger than"),
    ] {
        let endless = io::Cursor::new(stream(&start)).chain(Repeated(io::Cursor::new(stream(&[repeated]))));
        let error = bench.read(endless).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let whole = stream(&[folder(""), Item::End]);
    let late = bench.read_tree(Stream::new(&mut whole.as_slice(), &drop, &explain, ROOM, Duration::ZERO));
    assert!(late.err().unwrap().summary().contains("too slow"));
}
