//! What goes in comes out.

use std::os::unix::fs::MetadataExt;

use crate::erofs::{BLOCK_DEVICE, CHARACTER_DEVICE, FIFO};
use crate::items::*;
use crate::{Image, shell};

#[test]
fn an_image_of_nothing_has_a_root() {
    for image in [Image::of(&[]), Image::of(&[&[]]), Image::build(|builder| builder.add_layer(&mut &[][..]))] {
        assert_eq!((image.tree.len(), image.at("").mode, image.at("").owner), (1, 0o755, (0, 0)));
    }
}

#[test]
fn owners_modes_and_times_are_kept() {
    let image = Image::of(&[&[
        folder("./").mode(0o1750).owner(5, 6),
        file("set-id", "x").mode(0o6711).owner(70_000, 4_000_000_000).record("mtime", "5000000000.000000123"),
        file("old", "").mode(0).record("mtime", "-1.25").record("uid", "3000000").record("gid", "7"),
        symlink("link", "old").owner(8, 9),
    ]]);
    let status = |path| (image.at(path).mode, image.at(path).owner, image.at(path).time);
    assert_eq!(status(""), (0o1750, (5, 6), (TIME.into(), 0)));
    assert_eq!(status("set-id"), (0o6711, (70_000, 4_000_000_000), (5_000_000_000, 123)));
    assert_eq!(status("old"), (0, (3_000_000, 7), (-2, 750_000_000)));
    assert_eq!(status("link"), (0o777, (8, 9), (TIME.into(), 0)));
    let dump = String::from_utf8(shell("TZ=UTC dump.erofs --path=/set-id \"$1\"", &[image.file.path()])).unwrap();
    for expected in ["Uid: 70000", "Gid: 4000000000", "Links: 1", "2128-06-11 08:53:20.000000123"] {
        assert!(dump.contains(expected), "{dump}");
    }
}

#[test]
fn devices_and_fifos_are_kept() {
    let items = [character_device("null", 1, 3), block_device("far", 4095, 0xabcde), block_device("zero", 0, 0)];
    let image = Image::of(&[&items, &[fifo("pipe")]]);
    assert_eq!(
        ["null", "far", "zero", "pipe"].map(|path| (image.at(path).kind, image.at(path).device)),
        [(CHARACTER_DEVICE, (1, 3)), (BLOCK_DEVICE, (4095, 0xabcde)), (BLOCK_DEVICE, (0, 0)), (FIFO, (0, 0))]
    );
}

#[test]
fn hard_links_share_an_inode_that_outlives_its_first_name() {
    let lower = [file("a", "old"), hard_link("d/b", "./a"), hard_link("c", "/d/b"), symlink("s", "a")];
    let image = Image::of(&[&lower, &[file("a", "new"), hard_link("e", "c"), file(".wh.c", ""), hard_link("t", "s")]]);
    assert_eq!(image.outline(), "a=new d/ d/b=old e=old s>a t>a");
    assert_eq!((image.at("e"), image.at("s")), (image.at("d/b"), image.at("t")));
    assert_eq!(["a", "e", "t"].map(|path| image.at(path).links), [1, 2, 2]);
}

#[test]
fn attributes_are_kept_with_any_bytes_and_at_any_size() {
    let long_name = format!("user.{}", "n".repeat(250));
    let xattrs = [
        ("security.capability", CAPABILITY.to_vec()),
        ("system.posix_acl_access", acl()),
        ("trusted.note", b"a\n12 b=c\n\0".to_vec()),
        ("user.large", pattern(1, 65_535)),
        (&long_name, b"x".to_vec()),
    ];
    let with_all = |item| xattrs.iter().fold(item, |item: Item, (name, value)| item.xattr(name, value));
    let shared = folder("shared").xattr("system.posix_acl_default", acl());
    let image = Image::of(&[&[with_all(folder(".")), with_all(file("file", "contents")), shared]]);
    for path in ["", "file"] {
        assert!(image.at(path).xattrs == xattrs.clone().map(|(name, value)| (name.into(), value)).into());
    }
    assert_eq!(image.at("shared").xattrs, [(b"system.posix_acl_default".to_vec(), acl())].into());
    assert_eq!(image.outline(), "file=contents shared/");
}

#[test]
fn names_may_be_long_or_hold_any_byte() {
    let deep = vec!["d".repeat(255); 12].join("/");
    let mut names: Vec<Vec<u8>> = (1..=255).filter(|byte| !b"./".contains(byte)).map(|byte| vec![byte]).collect();
    names.extend([vec![0xff; 255], deep.into(), "...".into(), ".-".into(), "caf\u{e9} \n".into()]);
    let image = Image::of(&[&names.iter().map(|name| file(name, name)).collect::<Vec<_>>()]);
    assert!(names.iter().all(|name| image.at(name).data == *name));
    image.assert_extracts();
}

#[test]
fn folders_of_any_size_list_all_their_names() {
    let mut items: Vec<_> = (0..5000).map(|n| file(format!("big/{n}{}", "x".repeat(n % 200)), "")).collect();
    // With their last names, these grow byte by byte past the room beside an inode, and past a block.
    for len in 1..=255 {
        items.extend((0..15).map(|n| file(format!("{len}/{n:0>243}"), "")));
        items.push(file(format!("{len}/{}", "z".repeat(len)), ""));
    }
    let image = Image::of(&[&items]);
    assert!(items.iter().all(|item| image.tree.contains_key(&item.path)));
    assert_eq!(image.tree.len(), items.len() + 257);
    image.assert_extracts();
}

#[test]
fn files_and_links_are_whole_at_every_boundary_of_a_tail() {
    let edges = [1, 2988, 3008, 4012, 4032, 4096, 4096 + 3008, 8192, 64 << 10, 256 << 10];
    let mut items = Vec::new();
    for len in edges.into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]) {
        items.push(file(format!("plain-{len}"), pattern(len, len)));
        items.push(file(format!("marked-{len}"), pattern(len + 1, len)).xattr("user.a", "bcd"));
        items.extend((1..4096).contains(&len).then(|| symlink(format!("link-{len}"), "t".repeat(len))));
    }
    let image = Image::of(&[&items]);
    items.iter().for_each(|item| assert!(image.at(&item.path).data == item.data, "{}", item.path.escape_ascii()));
    image.assert_extracts();
}

/// Enough tails that some wait on disk, between files that then move over them.
#[test]
fn removed_files_leave_no_trace_and_the_rest_stay_whole() {
    let name = |n: usize| format!("{}/{n}", ["gone", "kept"][n % 2]);
    let mut lower: Vec<_> = (0..4000).map(|n| file(name(n), pattern(n, n % 3 * 4096 + 2900))).collect();
    lower.insert(9, file("kept/zeros", [pattern(1, 5000), vec![0; 1 << 20], pattern(2, 5000)].concat()));
    let image = Image::of(&[&lower, &[file(".wh.gone", "")]]);
    lower.retain(|item| item.path.starts_with(b"kept"));
    assert!(lower.iter().all(|item| image.at(&item.path).data == item.data));
    assert!(image.bytes == Image::of(&[&lower]).bytes);
}

#[test]
fn large_files_lie_in_whole_blocks_in_the_order_of_their_layer() {
    let items = ["z", "a", "m"].map(|name| file(name, pattern(name.as_bytes()[0].into(), 100_000)));
    let image = Image::of(&[&items]);
    for (item, block) in items.iter().zip([1, 26, 51]) {
        assert_eq!(image.at(&item.path).position, block * 4096);
        assert!(image.bytes[block * 4096..].starts_with(&item.data));
    }
}

#[test]
fn holes_cost_the_host_no_disk() {
    let sparse = file("sparse", "end").record("GNU.sparse.size", "33554435").record("GNU.sparse.map", "33554432,3");
    let image = Image::of(&[&[file("gone", pattern(1, 9000)), sparse], &[file(".wh.gone", "")]]);
    assert!(image.at("sparse").data == [vec![0; 32 << 20], b"end".into()].concat());
    assert!(image.file.path().metadata().unwrap().blocks() * 512 < 2 << 20);
}

#[test]
fn the_same_layers_give_the_same_bytes_however_they_arrive() {
    struct Trickle<'a>(&'a [u8]);
    impl std::io::Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            let len = buffer.len().min(7);
            self.0.read(&mut buffer[..len])
        }
    }
    let entry =
        |n| file(format!("implied/{}/{n}", n % 7), pattern(n, n * 97)).xattr("user.b", "1").xattr("user.a", "2");
    let items: Vec<_> = (0..100).map(entry).collect();
    let (whole, trickled) = (Image::of(&[&items]), Image::build(|it| it.add_layer(&mut Trickle(&archive(&items)))));
    assert!(whole.bytes == trickled.bytes);
    assert_eq!(whole.at("implied").time, (0, 0));
}
