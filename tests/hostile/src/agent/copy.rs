//! A copy out of the guest changes nothing outside its destination, sets no set-id bit and keeps to its limit.
//! Nor does an apply, which also leaves `.git` alone, and whose patch is safe to print.

use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use cinderbox_protocol::Reply;
use cinderbox_protocol::frame::{self, Kind};
use cinderbox_protocol::tree::{Entry, Item, Time};
use cinderbox_sandbox::Store;

use super::{add_mostly, add_raw, check_message, converse, converse_within, frames, steers_a_terminal, text};
use crate::input::Input;

/// How far the destination lies below the temporary folder.
const DEPTH: usize = 3;
/// A patch holds a file and a compressor in memory.
const MAX_PATCH_HEAP: usize = 8 << 20;

pub fn copy_out(input: &mut Input<'_>) {
    let root = tempfile::tempdir().unwrap();
    let (to, outside) = (root.path().join("1/2/to"), root.path().join("1/2/outside"));
    [&to, &outside].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    fs::write(outside.join("a"), "kept").unwrap();
    std::os::unix::fs::symlink("../outside", to.join("planted")).unwrap();

    let (from, limit) = (input.pick(&["a", "a/.", "planted"]), input.pick(&[1 << 20, 1 << 20, 10_000]));
    let stream = any_tree(input, &outside);
    if !stays_within(&stream, root.path()) {
        return;
    }
    let before = survey(root.path(), &to);
    if let Err(error) = converse(&stream, |agent| agent.copy_out(Path::new(from), &to, limit)) {
        check_message(&error.to_string());
    }
    assert_eq!(survey(root.path(), &to), before, "something outside the destination changed");
    assert!(stored(&to) <= limit, "the copy is over its limit");
}

pub fn apply(input: &mut Input<'_>) {
    let [root, store] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (to, outside) = (root.path().join("1/2/to"), root.path().join("1/2/outside"));
    for folder in [&to.join(".git"), &to.join("b"), &outside] {
        fs::create_dir_all(folder).and_then(|()| fs::write(folder.join("a"), "kept")).unwrap();
    }
    std::os::unix::fs::symlink("../outside", to.join("planted")).unwrap();

    let (limit, stream) = (input.pick(&[1 << 20, 10_000]), any_tree(input, &outside));
    if !stays_within(&stream, root.path()) {
        return;
    }
    let guarded = || [survey(root.path(), &to), survey(&to.join(".git"), &to)];
    let (before, store, mut patch) = (guarded(), Store::at(store.path()).unwrap(), Vec::new());
    if let Err(error) = converse_within(MAX_PATCH_HEAP, &stream, |agent| agent.apply(&store, &to, limit, &mut patch)) {
        check_message(&error.to_string());
    }
    assert_eq!(guarded(), before, "something outside the workspace or in .git changed");
    let reserved =
        survey(&to, &to.join(".git")).into_iter().find(|(path, ..)| path.ends_with(".git") || path.ends_with(".GiT"));
    assert_eq!(reserved, None);
    assert!(stored(&to) <= limit + 100, "the workspace is over its limit");
    assert!(!String::from_utf8(patch).unwrap().replace("\r\n", "").contains(steers_a_terminal));
}

fn any_tree(input: &mut Input<'_>, outside: &Path) -> Vec<u8> {
    let name = |input: &mut Input<'_>| match input.below(16) {
        0 => outside.as_os_str().as_bytes().to_vec(),
        1 => input.bytes(8).to_vec(),
        2 => input.pick(&["..", ".", "", "planted/a", "a\0", "\x1b\n"]).into(),
        3 => vec![b'n'; input.pick(&[255, 256])],
        4 => input.pick(&[".git", ".GiT"]).into(),
        _ => input.pick(&["a", "b", "planted"]).into(),
    };
    let entry = |input: &mut Input<'_>| {
        let time = Time { seconds: input.mostly(1), nanoseconds: input.mostly(0) };
        Entry { name: name(input).into(), mode: input.pick(&[0o755, 0, u32::MAX]), accessed: time, modified: time }
    };
    let mut stream = Vec::new();
    add_mostly(&Reply::Done, input, &mut stream);
    for index in 0..input.below(12) {
        let item = match input.below(12) {
            1..=9 if index == 0 => Item::Folder(entry(input)),
            0..=2 => {
                frame::encode(&Item::File(entry(input)), &mut stream);
                for _ in 0..input.below(4) {
                    match input.one_in(3) {
                        true => frame::encode(&Item::Hole(input.number()), &mut stream),
                        false => add_raw(Kind::Contents, input, &mut stream),
                    }
                }
                Item::End
            }
            3..=5 => Item::Folder(entry(input)),
            6 => Item::Skipped(name(input).into()),
            7 if input.one_in(4) => Item::Failed(text(input)),
            7 | 8 => Item::End,
            9 => Item::Symlink(entry(input), name(input).into()),
            _ => Item::Symlink(entry(input), Vec::from(input.pick(&["../outside", "../outside/a"])).into()),
        };
        frame::encode(&item, &mut stream);
    }
    (0..input.below(4)).for_each(|_| frame::encode(&Item::End, &mut stream));
    input.damage(&mut stream);
    stream
}

/// Whether even a receiver with no checks would stay inside `root`. A bug must not cost the tester's own files.
fn stays_within(stream: &[u8], root: &Path) -> bool {
    let paths = frames(stream).flat_map(|(_, payload)| match frame::decode(payload) {
        Ok(Item::File(entry) | Item::Folder(entry)) => vec![entry.name],
        Ok(Item::Symlink(entry, target)) => vec![entry.name, target],
        _ => Vec::new(),
    });
    let mut steps_up = 0;
    for path in paths {
        if path.starts_with(b"/") && path[..] != *root.join("1/2/outside").as_os_str().as_bytes() {
            return false;
        }
        steps_up += path.windows(2).filter(|pair| pair == b"..").count();
    }
    steps_up <= DEPTH
}

/// The mode, length and time of everything in `path` but `left_out`.
fn survey(path: &Path, left_out: &Path) -> Vec<(PathBuf, u32, u64, (i64, i64))> {
    let it = path.symlink_metadata().unwrap();
    let mut found = vec![(path.into(), it.mode(), it.len(), (it.mtime(), it.mtime_nsec()))];
    if it.is_dir() {
        found.extend(entries(path).filter(|entry| entry != left_out).flat_map(|entry| survey(&entry, left_out)));
    }
    found.sort();
    found
}

/// The bytes of disk that the files in `path` take at least. Folders are unlocked, so that they can be removed.
fn stored(path: &Path) -> u64 {
    let it = path.symlink_metadata().unwrap();
    assert_eq!(it.mode() & 0o6000, 0, "{path:?} has a set-id bit");
    if !it.is_dir() {
        return it.len().min(it.blocks() * 512);
    }
    fs::set_permissions(path, Permissions::from_mode(0o700)).unwrap();
    entries(path).map(|entry| stored(&entry)).sum()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    folder.read_dir().unwrap().map(|entry| entry.unwrap().path())
}
