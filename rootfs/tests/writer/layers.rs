//! How a layer changes those below it, and what it cannot do.

use crate::Image;
use crate::items::*;

fn orders(items: &[Item]) -> Vec<Vec<Item>> {
    let Some((last, rest)) = items.split_last() else { return vec![Vec::new()] };
    let insert = |order: Vec<Item>| {
        (0..=order.len()).map(move |at| [&order[..at], std::slice::from_ref(last), &order[at..]].concat())
    };
    orders(rest).into_iter().flat_map(insert).collect()
}

#[track_caller]
fn assert_in_any_order(lower: &[Item], upper: &[Item], expected: &str) {
    for order in orders(upper) {
        let paths: Vec<_> = order.iter().map(|item| item.path.escape_ascii().to_string()).collect();
        assert_eq!(Image::of(&[lower, &order]).outline(), expected, "{paths:?}");
    }
}

#[test]
fn a_whiteout_removes_a_file_a_link_or_a_whole_folder() {
    let lower = [file("a", "1"), file("d/e/f", "2"), symlink("link", "kept"), file("kept/file", "3")];
    let upper = [".wh.a", ".wh.d", ".wh.link", "absent/.wh.absent"].map(|path| file(path, ""));
    assert_in_any_order(&lower, &upper, "kept/ kept/file=3");
}

#[test]
fn a_whiteout_spares_its_own_layer() {
    let upper = [file(".wh.a", ""), file("a", "new"), file(".wh.d", ""), file("d/e/new", "new")];
    assert_in_any_order(&[file("a", "old"), file("d/e/old", "old")], &upper, "a=new d/ d/e/ d/e/new=new");
}

#[test]
fn an_opaque_marker_hides_only_the_layers_below() {
    let lower = [file("d/old", ""), file("d/sub/old", ""), file("d/other/old", ""), file("beside", "")];
    let upper = [folder("d"), file("d/.wh..wh..opq", ""), file("d/new", ""), file("d/sub/new", "")];
    assert_in_any_order(&lower, &upper, "beside= d/ d/new= d/sub/ d/sub/new=");
    assert_in_any_order(&lower, &[file(".wh..wh..opq", ""), file("new", "")], "new=");
}

#[test]
fn a_hidden_folder_passes_nothing_on_to_one_that_is_only_implied() {
    let lower = ["a", "b", "b/sub"].map(|path| folder(path).mode(0o700).owner(1, 2).xattr("user.a", "old"));
    let upper = [".wh.a", "a/new", "b/.wh..wh..opq", "b/sub/new"].map(|path| file(path, ""));
    for order in orders(&upper) {
        let image = Image::of(&[&lower, &order]);
        let found = ["a", "b", "b/sub"].map(|path| (image.at(path).mode, image.at(path).xattrs.len()));
        assert_eq!(found, [(0o755, 0), (0o700, 1), (0o755, 0)]);
    }
}

#[test]
fn a_folder_may_replace_a_file_after_its_contents_came() {
    assert_in_any_order(&[file("a", "old")], &[file(".wh.a", ""), folder("a"), file("a/b/c", "")], "a/ a/b/ a/b/c=");
}

#[test]
fn a_marker_has_no_effect_on_later_layers() {
    let marked = [file("d/.wh..wh..opq", ""), file("d/b", ""), file(".wh.x", "")];
    let image = Image::of(&[&[file("d/a", "")], &marked, &[file("d/c", ""), file("x", "")]]);
    assert_eq!(image.outline(), "d/ d/b= d/c= x=");
    assert_eq!(Image::of(&[&[file("d/a", "")], &marked, &marked[..1]]).outline(), "d/");
}

#[test]
fn an_entry_replaces_any_other_kind_and_only_folders_merge() {
    let lower =
        [file("a/in", ""), file("b", ""), symlink("c", "d"), folder("d").xattr("user.a", "1"), file("d/in", "")];
    let upper = [file("a", "file"), folder("b"), folder("c"), folder("d").mode(0o700).owner(1, 2)];
    assert_in_any_order(&lower, &upper, "a=file b/ c/ d/ d/in=");
    let image = Image::of(&[&lower, &upper, &[file("d/more", ""), folder("a")]]);
    assert_eq!(image.outline(), "a/ b/ c/ d/ d/in= d/more=");
    assert_eq!((image.at("d").mode, image.at("d").owner, image.at("d").xattrs.len()), (0o700, (1, 2), 0));
}

#[test]
fn dots_and_links_lead_nowhere_but_into_the_image() {
    let host = tempfile::tempdir().unwrap();
    let outside = host.path().to_str().unwrap();
    std::fs::write(host.path().join("kept"), "host").unwrap();
    let links =
        [symlink("out", outside), symlink("d/up", "../../.."), symlink("lib", "usr/lib"), file("usr/lib/a", "")];
    let paths = ["out/new", "out/.wh.kept", "d/up/b", "../../c", "/e", "lib/f", "lib/.wh.a"];
    let image = Image::of(&[&links, &paths.map(|path| file(path, "x"))]);
    for path in [&format!("{}/new", &outside[1..]), "b", "c", "e", "usr/lib/f"] {
        assert_eq!(image.at(path).data, b"x");
    }
    assert!(!image.tree.contains_key(&b"usr/lib/a"[..]));
    assert_eq!(std::fs::read(host.path().join("kept")).unwrap(), b"host");
    assert_eq!(host.path().read_dir().unwrap().count(), 1);
    assert_eq!(Image::of(&[&[file("a", "1"), symlink("b", "a"), file("b", "2")]]).outline(), "a=1 b=2");
}

#[test]
fn no_entry_poses_as_metadata_of_overlayfs() {
    let names = ["opaque", "redirect", "metacopy", "whiteout", "whiteouts", "origin", "overlay.opaque"];
    let posing = |item| names.iter().fold(item, |item: Item, name| item.xattr(&format!("trusted.overlay.{name}"), "y"));
    let disguised = file("zero", "").xattr("trusted.overlay\0.opaque", "y");
    let devices = [character_device("whiteout", 0, 0), hard_link("again", "whiteout")];
    let image = Image::of(&[&[posing(folder(".")), posing(folder("d")), posing(file("f", "")), disguised], &devices]);
    assert_eq!(image.outline(), "d/ f= zero=");
    assert!(image.tree.values().all(|inode| inode.xattrs.is_empty()));
}

#[test]
fn attributes_that_the_guest_could_not_copy_are_dropped() {
    let foreign = file("file", "").xattr("com.apple.quarantine", "1").xattr("security.selinux", "label");
    let link = symlink("link", "file").xattr("user.a", "1").xattr("system.posix_acl_access", acl());
    let image = Image::of(&[&[foreign.xattr("system.posix_acl_default", acl()).xattr("user.", "1"), link]]);
    assert!(image.tree.len() == 3 && image.tree.values().all(|inode| inode.xattrs.is_empty()));
}
