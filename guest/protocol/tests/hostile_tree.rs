//! Whatever a sender sends, the receiver stays inside its destination and its limits.

use std::fs;
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use cinderbox_protocol::frame::{self, Kind};
use cinderbox_protocol::tree::{self, Destination, Entry, Error, Item, MAX_CHUNK, MAX_DEPTH, Summary, Time, Trust};
use tempfile::TempDir;

const LIMIT: u64 = 4 << 20;

/// A folder that holds the empty `dst/`, and `outside/` with one file.
struct Scene(TempDir);

impl Scene {
    fn new() -> Self {
        let scene = Self(TempDir::new().unwrap());
        fs::create_dir(scene.at("dst")).unwrap();
        fs::create_dir(scene.at("outside")).unwrap();
        fs::write(scene.at("outside/precious"), "old").unwrap();
        scene
    }

    fn at(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    /// Also checks that nothing outside has changed.
    fn receive(&self, name: Option<&str>, mut stream: impl Read) -> tree::Result<Summary> {
        let state_outside = || {
            ["", "outside", "outside/precious"]
                .map(|path| self.at(path).metadata().unwrap())
                .map(|metadata| (metadata.modified().unwrap(), metadata.permissions()))
        };
        let (before, path, trust) = (state_outside(), self.at("dst"), Trust::None { limit: LIMIT });
        let outcome = tree::receive(&mut stream, &Destination { path: &path, name: name.map(str::as_bytes), trust });
        assert_eq!(state_outside(), before);
        assert_eq!([self.list(""), self.list("outside")], ["dst outside", "precious"]);
        assert_eq!(fs::read(self.at("outside/precious")).unwrap(), b"old");
        outcome
    }

    /// Sends `entries` as the contents of a folder that is merged into `dst/`.
    fn merge(&self, entries: &[Vec<u8>]) -> tree::Result<Summary> {
        self.receive(None, folder("", entries).as_slice())
    }

    fn list(&self, path: &str) -> String {
        let entries = self.at(path).read_dir().unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names.join(" ")
    }
}

fn entry(name: &str) -> Entry {
    let time = Time { seconds: 1, nanoseconds: u32::MAX };
    Entry { name: name.as_bytes().to_vec().into(), mode: 0o707, accessed: time, modified: time }
}

fn item(item: Item) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame::encode(&item, &mut bytes);
    bytes
}

fn contents(bytes: &[u8]) -> Vec<u8> {
    [&frame::header(Kind::Contents, bytes.len()), bytes].concat()
}

fn file(name: &str) -> Vec<u8> {
    [item(Item::File(entry(name))), contents(b"new"), item(Item::End)].concat()
}

fn folder(name: &str, entries: &[Vec<u8>]) -> Vec<u8> {
    [item(Item::Folder(entry(name))), entries.concat(), item(Item::End)].concat()
}

fn link(name: &str, target: &Path) -> Vec<u8> {
    item(Item::Symlink(entry(name), target.as_os_str().as_bytes().to_vec().into()))
}

fn is_malformed(outcome: tree::Result<Summary>) -> bool {
    matches!(outcome, Err(Error::Stream(cause)) if cause.kind() == ErrorKind::InvalidData)
}

#[test]
fn a_name_that_is_a_path_is_refused() {
    let scene = Scene::new();
    let (absolute, long) = (scene.at("outside/precious"), "n".repeat(256));
    for name in ["", ".", "..", "../outside/precious", absolute.to_str().unwrap(), "a/", "a\0b", &long] {
        for entry in [file(name), folder(name, &[file("x")]), link(name, Path::new("x"))] {
            assert!(is_malformed(scene.merge(&[entry])), "{name:?}");
        }
    }
    assert_eq!(scene.list("dst"), "");
}

#[test]
fn the_receiver_names_the_outermost_entry_and_takes_no_second() {
    let scene = Scene::new();
    let stream = [folder("../outside", &[]), file("second"), item(Item::End), file("third")].concat();
    scene.receive(Some("asked"), stream.as_slice()).unwrap();
    assert_eq!(scene.list("dst"), "asked");
}

#[test]
fn a_folder_is_not_entered_through_a_symlink() {
    let scene = Scene::new();
    symlink(scene.at("outside"), scene.at("dst/old")).unwrap();
    let through = |name| folder(name, &[file("precious")]);
    for outcome in [
        scene.merge(&[through("old")]),
        scene.merge(&[link("sent", &scene.at("outside")), through("sent")]),
        scene.receive(Some("old"), through("").as_slice()),
    ] {
        assert!(outcome.unwrap_err().to_string().contains("it is not a folder"));
    }
}

#[test]
fn a_file_replaces_a_symlink_and_not_its_target() {
    let scene = Scene::new();
    symlink(scene.at("outside/precious"), scene.at("dst/old")).unwrap();
    scene.merge(&[file("old"), link("sent", &scene.at("outside/absent")), file("sent")]).unwrap();
    assert_eq!(["dst/old", "dst/sent"].map(|path| fs::read(scene.at(path)).unwrap()), [b"new"; 2]);
}

#[test]
fn a_stream_that_is_cut_anywhere_leaves_the_old_file_and_no_other() {
    let (scene, stream) = (Scene::new(), file(""));
    fs::write(scene.at("dst/f"), "old").unwrap();
    for len in 0..stream.len() {
        assert!(matches!(scene.receive(Some("f"), &stream[..len]), Err(Error::Stream(_))));
        assert_eq!((scene.list("dst"), fs::read(scene.at("dst/f")).unwrap()), ("f".into(), b"old".into()));
    }
}

#[test]
fn frames_out_of_place_or_too_long_are_refused() {
    let (scene, open) = (Scene::new(), item(Item::File(entry("f"))));
    for entries in [
        vec![contents(b"x")],
        vec![item(Item::Hole(1))],
        vec![open.clone(), file("g")],
        vec![open.clone(), contents(&[0; MAX_CHUNK + 1])],
        vec![open, frame::header(Kind::Stdout, 0).into()],
        vec![frame::header(Kind::Message, usize::MAX).into()],
    ] {
        assert!(is_malformed(scene.merge(&entries)));
    }
    assert!(is_malformed(scene.receive(None, file("f").as_slice())));
    assert_eq!(scene.list("dst"), "");
}

#[test]
fn every_flood_ends_at_the_limit() {
    let open = item(Item::File(entry("f")));
    for (start, repeated, count) in [
        (open.clone(), contents(&[1; MAX_CHUNK]), 65),
        (open.clone(), contents(&[]), 2000),
        (open.clone(), [contents(&[1]), item(Item::Hole(4095))].concat(), 2000),
        (open, item(Item::Hole(0)), 20_000),
        (vec![], folder("d", &[]), 2000),
        (vec![], link("l", Path::new("x")), 2000),
        (vec![], item(Item::Skipped(b"s".to_vec().into())), 20_000),
    ] {
        let scene = Scene::new();
        assert!(matches!(scene.merge(&[start, repeated.repeat(count)]), Err(Error::TooLarge(LIMIT))));
        assert!(!scene.at("dst/f").exists());
    }
}

#[test]
fn an_impossible_hole_fails_the_copy() {
    let scene = Scene::new();
    let huge = [item(Item::File(entry("f"))), contents(b"x"), item(Item::Hole(u64::MAX)), item(Item::End)];
    assert!(scene.merge(&huge).is_err());
    assert_eq!(scene.list("dst"), "");
}

#[test]
fn nesting_ends_at_the_limit() {
    let error = Scene::new().merge(&[item(Item::Folder(entry("d"))).repeat(MAX_DEPTH)]).unwrap_err();
    assert!(error.to_string().contains("at most 512 deep"), "{error}");
}
