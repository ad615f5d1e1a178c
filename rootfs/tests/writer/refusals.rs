//! Damage and bombs. A bomb has no end here, so only a refusal lets its test finish.

use std::io::{self, Read};

use cinderbox_rootfs::{Builder, ErrorKind, Limits};

use crate::Image;
use crate::items::*;

#[track_caller]
fn assert_refused(limits: Limits, mut tar: impl Read, kind: ErrorKind, cause: &str) {
    let error = Builder::with_limits(tempfile::tempfile().unwrap(), limits).add_layer(&mut tar).expect_err(cause);
    assert!(error.kind == kind && error.message.contains(cause) && !error.remedy.is_empty(), "{cause}: {error:?}");
    assert!(error.message.len() < 1000 && !error.message.contains(char::is_control), "{error:?}");
}

/// The same bytes again and again.
struct Endless(io::Cursor<Vec<u8>>);

fn endless(item: &Item) -> Endless {
    Endless(io::Cursor::new(item.bytes()))
}

impl Read for Endless {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.set_position(self.0.position() % self.0.get_ref().len() as u64);
        self.0.read(buffer)
    }
}

#[test]
fn entries_that_make_no_tree_are_refused_by_name() {
    let sparse = |map| file("a", "data").record("GNU.sparse.size", "10").record("GNU.sparse.map", map);
    for (items, cause) in [
        (vec![hard_link("\x1b[2J\n", "../../etc/passwd")], "\"../../etc/passwd\", which does not exist"),
        (vec![folder("d"), hard_link("d/loop", "d")], "is a folder"),
        (vec![file("a", ""), file("a/b", "")], "\"a\" in its path is not a folder"),
        (vec![symlink("a", "b"), symlink("b", "a"), file("a/c", "")], "a loop"),
        (vec![symlink("..", "/")], "the root has to be a folder"),
        (vec![file("d/.wh...", "")], "names no file"),
        (vec![symlink("a", "")], "target is empty"),
        (vec![file("a", "").record("path", "a\0b")], "zero byte"),
        (vec![character_device("a", 4096, 0)], "no device number 4096:0"),
        (vec![item(b'M', "a", "")], "unknown type 'M'"),
        (vec![file("a", "").record("uid", "4294967296")], "invalid owner"),
        (vec![item(b'x', "", "99 path=a\n"), file("a", "")], "invalid PAX record"),
        (vec![sparse("8,4")], "invalid sparse map"),
        (vec![sparse("4,2,0,2")], "invalid sparse map"),
        (vec![sparse("0,3")], "invalid sparse map"),
    ] {
        assert_refused(Limits::default(), &archive(&items)[..], ErrorKind::Invalid, cause);
    }
}

#[test]
fn a_damaged_archive_is_refused() {
    let tar = archive(&[file("a", pattern(1, 5000)).xattr("user.a", "b")]);
    for len in [300, 512, 520, 1024, 1100, 1536, 6535] {
        assert_refused(Limits::default(), &tar[..len], ErrorKind::Invalid, "ends in the middle");
    }
    assert_refused(Limits::default(), &pattern(1, 2000)[..], ErrorKind::Invalid, "no tar archive");
    assert_refused(Limits::default(), [0; 512].chain(&tar[..]), ErrorKind::Invalid, "blank header");
}

#[test]
fn an_entry_past_a_stated_limit_is_refused_at_its_header() {
    let huge = ((128u64 << 30) + 1).to_string();
    let large = |item: Item, name| item.xattr(name, vec![1; 60_000]);
    for (item, cause) in [
        (file("a", "").record("size", &huge), "more than 128 GiB"),
        (file("a", "").record("size", u64::MAX.to_string()), "more than 128 GiB"),
        (file(".wh.a", "").record("size", &huge), "more than 128 GiB"),
        (file("a", "").record("GNU.sparse.size", &huge), "more than 128 GiB"),
        (file(["d"; 257].join("/"), ""), "more than 256 names deep"),
        (file("n".repeat(256), ""), "longer than 255 bytes"),
        (file(vec!["n".repeat(240); 17].join("/"), ""), "longer than 4095 bytes"),
        (symlink("a", "t".repeat(4096)), "longer than 4095 bytes"),
        (file("a", "").xattr("user.a", vec![1; 65_536]), "65535 of value"),
        (["user.a", "user.b", "user.c"].into_iter().fold(file("a", ""), large), "more than 128 KiB"),
        (file("a", "").record("comment", vec![1; 1 << 20]), "more than 1 MiB of headers"),
        (item(b'g', "", ""), "more than 1 MiB of headers"),
        (item(b'L', "", "name"), "more than 1 MiB of headers"),
    ] {
        assert_refused(Limits::default(), endless(&item), ErrorKind::Limit, cause);
    }
    assert_eq!(Image::of(&[&[file(["d"; 256].join("/"), "")]]).tree.len(), 257);
}

#[test]
fn totals_count_what_is_replaced_removed_or_implied() {
    let limits = Limits { bytes: 1 << 20, files: 200, metadata_bytes: 50_000 };
    for (item, cause) in [
        (file("a", pattern(1, 10_000)), "more than 1 MiB"),
        (file("a", "").record("comment", vec![1; 10_000]), "more than 1 MiB"),
        (file("a", ""), "more than 200 files"),
        (file(".wh.a", ""), "more than 200 files"),
        (symlink("a", "t".repeat(1000)), "of names, links and attributes"),
        (folder("a").xattr("user.a", vec![1; 1000]), "of names, links and attributes"),
    ] {
        assert_refused(limits, endless(&item), ErrorKind::Limit, cause);
    }
    assert_refused(limits, &archive(&[file(["d"; 201].join("/"), "")])[..], ErrorKind::Limit, "more than 200 files");
}
