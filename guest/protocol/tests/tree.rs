//! Trees that an honest sender sends arrive as they were, and where `cp` would put them.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use cinderbox_protocol::tree::{self, Destination, MAX_CHUNK, MAX_DEPTH, Source, Summary, Trust};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, Timespec, Timestamps};
use tempfile::TempDir;

const WARY: Trust = Trust::None { limit: 64 << 20 };

/// A folder that holds `src/`, with the file `f` in it, and the empty `dst/`.
struct Scene(TempDir);

impl Scene {
    fn new() -> Self {
        let scene = Self(TempDir::new().unwrap());
        fs::create_dir(scene.at("src")).unwrap();
        fs::create_dir(scene.at("dst")).unwrap();
        fs::write(scene.at("src/f"), "new").unwrap();
        scene
    }

    fn at(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.at(path)).unwrap()
    }

    fn copy(&self, from: &str, to: &str) -> tree::Result<Summary> {
        self.copy_with(WARY, from, to)
    }

    fn copy_with(&self, trust: Trust, from: &str, to: &str) -> tree::Result<Summary> {
        let (from, mut stream) = (self.at(from), Vec::new());
        let sent = Source::open(&from)?.send(&mut stream);
        let mut unread = stream.as_slice();
        let stored =
            tree::receive(&mut unread, &Destination { path: &self.at(to), name: tree::name_of(&from), trust })?;
        assert_eq!((&sent.unwrap(), unread.len()), (&stored, 0));
        Ok(stored)
    }
}

fn trusting() -> Trust {
    Trust::Full { uid: rustix::process::geteuid(), gid: rustix::process::getegid() }
}

/// All that a copy must keep of the tree at `path`.
fn describe(path: &Path) -> Vec<String> {
    let metadata = path.symlink_metadata().unwrap();
    let contents = metadata.is_file().then(|| fs::read(path).unwrap());
    let (name, target) = (path.file_name(), path.read_link().ok());
    let (mode, time) = (metadata.mode(), metadata.modified().unwrap());
    let mut lines = vec![format!("{name:?} {mode:o} {time:?} {target:?} {contents:?}")];
    if metadata.is_dir() {
        let mut children: Vec<_> = path.read_dir().unwrap().map(|child| child.unwrap().path()).collect();
        children.sort();
        lines.extend(children.iter().flat_map(|child| describe(child)));
    }
    lines
}

#[test]
fn a_tree_keeps_its_names_contents_modes_times_and_symlinks() {
    let scene = Scene::new();
    for name in [&b"\xff\xfe"[..], b"line\nbreak", b"-rf", b"...", &[b'n'; 255]] {
        fs::write(scene.at("src").join(OsStr::from_bytes(name)), name).unwrap();
    }
    for len in [0, MAX_CHUNK - 1, MAX_CHUNK, 2 * MAX_CHUNK + 1] {
        fs::write(scene.at(&format!("src/{len}")), (0..=250).cycle().take(len).collect::<Vec<u8>>()).unwrap();
    }
    fs::create_dir_all(scene.at("src/locked/empty")).unwrap();
    symlink("../nowhere//", scene.at("src/locked/link")).unwrap();
    for (path, tv_sec) in [("src/locked/link", 1), ("src/locked", 1 << 30), ("src/f", -5)] {
        let time = Timespec { tv_sec, tv_nsec: 123_456_789 };
        let times = Timestamps { last_access: time, last_modification: time };
        rustix::fs::utimensat(CWD, scene.at(path), &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
    }
    fs::set_permissions(scene.at("src/f"), Permissions::from_mode(0o417)).unwrap();
    fs::set_permissions(scene.at("src/locked"), Permissions::from_mode(0o555)).unwrap();
    // The second copy meets the first.
    for _ in 0..2 {
        scene.copy("src", "dst").unwrap();
        assert_eq!(describe(&scene.at("dst/src")), describe(&scene.at("src")));
    }
    for path in ["src/locked", "dst/src/locked"] {
        fs::set_permissions(scene.at(path), Permissions::from_mode(0o755)).unwrap();
    }
}

#[test]
fn a_copy_lands_where_cp_would_put_it() {
    for (from, to, expected) in [
        ("src/f", "dst", "dst/f"),
        ("src/f", "dst/", "dst/f"),
        ("src/f", "dst/g", "dst/g"),
        ("src", "dst", "dst/src/f"),
        ("src/", "dst/.", "dst/src/f"),
        ("src/.", "dst", "dst/f"),
        ("src", "dst/new", "dst/new/f"),
        ("src", "dst/new/", "dst/new/f"),
        ("src/.", "dst/new", "dst/new/f"),
    ] {
        let scene = Scene::new();
        scene.copy(from, to).unwrap();
        assert_eq!(scene.read(expected), "new", "{from} to {to}");
    }
}

#[test]
fn an_impossible_copy_says_why_and_changes_nothing() {
    for (from, to, reason) in [
        ("missing", "dst", "no such file"),
        ("src/f/", "dst", "not a directory"),
        ("src/f", "dst/missing/f", "no such file"),
        ("src/f", "dst/missing/", "no such file"),
        ("src/f", "dst/file/", "not a directory"),
        ("src", "dst/file", "it is not a folder"),
        ("src/f", "dst", "it is a folder"),
        ("src/f", "dst/fifo", "a pipe"),
        ("dst/fifo", "dst/other", "a pipe"),
    ] {
        let scene = Scene::new();
        fs::write(scene.at("dst/file"), "old").unwrap();
        fs::create_dir(scene.at("dst/f")).unwrap();
        rustix::fs::mknodat(CWD, scene.at("dst/fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
        let before = describe(&scene.at("dst"));
        let error = scene.copy(from, to).unwrap_err().to_string();
        assert!(error.contains(reason), "{from} to {to}: {error}");
        assert_eq!(describe(&scene.at("dst")), before);
    }
}

#[test]
fn a_merge_replaces_files_and_spares_the_rest() {
    let scene = Scene::new();
    fs::write(scene.at("dst/f"), "old").unwrap();
    fs::hard_link(scene.at("dst/f"), scene.at("dst/other")).unwrap();
    fs::set_permissions(scene.at("dst"), Permissions::from_mode(0o710)).unwrap();
    scene.copy("src/.", "dst").unwrap();
    assert_eq!([scene.read("dst/f"), scene.read("dst/other")], ["new", "old"]);
    assert_eq!(scene.at("dst").metadata().unwrap().mode() & 0o7777, 0o710);
}

#[test]
fn a_symlink_as_the_source_is_followed_only_with_a_slash() {
    let scene = Scene::new();
    symlink("src", scene.at("link")).unwrap();
    scene.copy("link", "dst/plain").unwrap();
    scene.copy("link/", "dst/slash").unwrap();
    assert_eq!(scene.at("dst/plain").read_link().unwrap(), Path::new("src"));
    assert_eq!(scene.read("dst/slash/f"), "new");
}

#[test]
fn a_symlink_as_the_destination_is_followed_only_with_a_slash_or_trust() {
    let scene = Scene::new();
    symlink("dst", scene.at("link")).unwrap();
    assert!(scene.copy("src/f", "link").unwrap_err().to_string().contains("it is a symlink"));
    assert!(!scene.at("dst/f").exists());
    scene.copy("src/f", "link/").unwrap();
    scene.copy_with(trusting(), "src", "link").unwrap();
    assert_eq!([scene.read("dst/f"), scene.read("dst/src/f")], ["new", "new"]);
}

#[test]
fn set_id_bits_are_kept_only_with_trust() {
    let scene = Scene::new();
    for (trust, from, to, mode) in
        [(WARY, "src/f", "a", 0o755), (WARY, "src", "b", 0o755), (trusting(), "src/f", "c", 0o6755)]
    {
        fs::set_permissions(scene.at(from), Permissions::from_mode(0o6755)).unwrap();
        scene.copy_with(trust, from, to).unwrap();
        assert_eq!(scene.at(to).metadata().unwrap().mode() & 0o7777, mode);
    }
}

#[test]
fn holes_stay_holes_and_cost_nothing() {
    let scene = Scene::new();
    let file = File::create(scene.at("src/f")).unwrap();
    file.write_all_at(b"middle", 1 << 30).and_then(|()| file.set_len(2 << 30)).unwrap();
    scene.copy("src/f", "dst").unwrap();
    let (copy, mut found) = (File::open(scene.at("dst/f")).unwrap(), [1; 8]);
    copy.read_exact_at(&mut found, (1 << 30) - 1).unwrap();
    assert_eq!((&found, copy.metadata().unwrap().len()), (b"\0middle\0", 2 << 30));
    assert!(copy.metadata().unwrap().blocks() < 10_000);
}

#[test]
fn a_fifo_is_skipped_and_named() {
    let scene = Scene::new();
    rustix::fs::mknodat(CWD, scene.at("src/fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    let expected = Summary { entries: 2, bytes: 3, skipped: 1, first_skipped: vec!["fifo".into()] };
    assert_eq!(scene.copy("src", "dst").unwrap(), expected);
    assert!(!scene.at("dst/src/fifo").exists());
}

#[test]
fn folders_nest_up_to_the_limit_however_long_their_path() {
    let scene = Scene::new();
    let mut folder = rustix::fs::open(scene.at("src"), OFlags::DIRECTORY, Mode::empty()).unwrap();
    let mut deepen = || {
        rustix::fs::mkdirat(&folder, "a-rather-long-name", Mode::RWXU).unwrap();
        folder = rustix::fs::openat(&folder, "a-rather-long-name", OFlags::DIRECTORY, Mode::empty()).unwrap();
    };
    (1..MAX_DEPTH).for_each(|_| deepen());
    assert_eq!(scene.copy("src", "dst").unwrap().entries, MAX_DEPTH as u64 + 1);
    deepen();
    assert!(matches!(scene.copy("src", "dst"), Err(tree::Error::Sender(why)) if why.contains("at most 512 deep")));
}
