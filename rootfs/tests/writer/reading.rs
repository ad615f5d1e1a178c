//! Images as the beginning of other images, and previews.

use std::fs;
use std::io::Read;

use cinderbox_rootfs::{Builder, Error};

use crate::items::{Item, acl, block_device, character_device, fifo, file, folder, hard_link, pattern, symlink};
use crate::{Image, add, erofs};

/// In the order in which an image is read back, so that the bytes can be equal too.
fn everything() -> Vec<Item> {
    let mut items = vec![
        block_device("block", 259, 70_000),
        character_device("character", 1, 3),
        folder("d").mode(0o2750).owner(70_000, 8).xattr("system.posix_acl_default", acl()),
        file("d/a", pattern(1, 70_000)).xattr("security.capability", "x").xattr("user.long", pattern(2, 5000)),
        hard_link("d/b", "d/a"),
    ];
    items.extend((0..300).map(|index| file(format!("d/f{index:040}"), pattern(index, index * 31))));
    items.extend([fifo("fifo"), symlink("link", "x/".repeat(2040))]);
    items
}

#[test]
fn an_image_of_an_image_has_the_same_bytes() {
    let first = Image::of(&[&everything()]);
    assert!(Image::build(|builder| builder.add_image(first.file.as_file())).bytes == first.bytes);
}

#[test]
fn a_preview_is_an_image_with_its_additions_which_leave_no_trace() {
    let (items, later) = (everything(), [file("later", pattern(3, 9000))]);
    let output = tempfile::NamedTempFile::new().unwrap();
    let mut builder = Builder::new(output.reopen().unwrap());
    add(&mut builder, &[&items]).unwrap();
    builder.preview::<Error>(|builder| add(builder, &[&[file("only now", pattern(4, 5000))]])).unwrap();
    crate::shell("fsck.erofs --extract \"$1\"", &[output.path()]);
    let tree = erofs::read(&fs::read(&output).unwrap());
    assert!(tree[&b"only now"[..]].data == pattern(4, 5000) && tree[&b"d/b"[..]].data == pattern(1, 70_000));

    add(&mut builder, &[&later]).unwrap();
    let mut contents = Vec::new();
    builder.contents(b"later").unwrap().read_to_end(&mut contents).unwrap();
    assert!(contents == pattern(3, 9000));
    builder.finish().unwrap();
    assert!(fs::read(&output).unwrap() == Image::of(&[&items, &later]).bytes);
}
