//! The same tree, as a folder and in each format that GNU tar writes.

use std::fs;
use std::path::Path;

use crate::erofs::{FIFO, FOLDER};
use crate::items::{archive, file, item};
use crate::{Image, shell};

/// `holes` has too many parts for one header. Old formats keep whole seconds.
const TREE: &str = r#"cd "$1"; umask 022
    long=$(printf 'd%.0s' {1..90})/$(printf 'f%.0s' {1..90})
    mkdir "${long%/*}" empty; seq 3000 >"$long"; echo text >$'caf\xe9'; chmod 4750 $'caf\xe9'
    ln $'caf\xe9' hard; ln -s /nowhere soft; mkfifo pipe
    for part in {1..60}; do echo "part $part" | dd of=holes bs=16K seek="$part" status=none; done
    truncate -s 2M holes only-hole
    find . -exec touch -h -d @1234567890 {} +"#;

/// With the archive's length.
fn through_tar(root: &Path, options: &str) -> (usize, Image) {
    let tar = shell(&format!("tar -c --sort=name {options} -C \"$1\" ."), &[root]);
    (tar.len(), Image::build(|builder| builder.add_layer(&mut &tar[..])))
}

#[test]
fn a_folder_and_its_archives_give_the_same_image() {
    let root = tempfile::tempdir().unwrap();
    shell(TREE, &[root.path()]);
    let image = Image::build(|builder| builder.add_folder(root.path()));
    assert!(image.at("holes").data == fs::read(root.path().join("holes")).unwrap());
    assert_eq!((image.tree.len(), image.at("pipe").kind, image.at("empty").kind), (10, FIFO, FOLDER));
    let hard = image.at("hard");
    assert_eq!((hard.mode, hard.links, hard.time, &hard.data[..]), (0o4750, 2, (1_234_567_890, 0), &b"text\n"[..]));
    let sparse = ["0.0", "0.1", "1.0"].map(|version| format!("-H pax --sparse --sparse-version={version}"));
    let plain = ["-H ustar", "-H gnu -V label", "-H oldgnu", "-H gnu --sparse", "-H pax --pax-option=comment=global"];
    for options in plain.into_iter().chain(sparse.iter().map(String::as_str)) {
        let (len, converted) = through_tar(root.path(), options);
        assert_eq!(len < 2 << 20, options.contains("--sparse"), "the temporary folder has to keep holes");
        assert!(converted.bytes == image.bytes, "{options}");
    }
}

#[test]
fn gnu_tar_has_its_own_way_with_long_links_and_large_numbers() {
    let root = tempfile::tempdir().unwrap();
    shell(r#"ln -s "$(printf 't%.0s' {1..300})" "$1/link""#, &[root.path()]);
    for format in ["gnu", "pax"] {
        let image =
            through_tar(root.path(), &format!("-H {format} --owner=:3000000000 --group=:2097152 --mtime=@-86400")).1;
        let link = image.at("link");
        assert_eq!((&link.data, link.owner, link.time), (&vec![b't'; 300], (3_000_000_000, 2_097_152), (-86_400, 0)));
    }
}

#[test]
fn an_archive_may_end_right_after_its_last_contents() {
    let tar = archive(&[item(b'7', "a", "first"), file("b", "last")]);
    for len in [1536 + 4, 2048, 2560] {
        assert_eq!(Image::build(|builder| builder.add_layer(&mut &tar[..len])).outline(), "a=first b=last");
    }
}

#[test]
fn a_folder_keeps_its_attributes() {
    let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (path, long) = (root.path().join("file"), [b'x'; 1000]);
    fs::write(&path, "").unwrap();
    for (name, value) in [("user.short", &b"x"[..]), ("user.long", &long)] {
        rustix::fs::setxattr(&path, name, value, rustix::fs::XattrFlags::empty()).unwrap();
    }
    let image = Image::build(|builder| builder.add_folder(root.path()));
    let xattrs = &image.at("file").xattrs;
    assert_eq!((&xattrs[&b"user.short"[..]][..], &xattrs[&b"user.long"[..]][..]), (&b"x"[..], &long[..]));
}
