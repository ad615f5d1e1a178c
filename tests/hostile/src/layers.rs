//! Any layers are refused, or become a sound image with no metadata of overlayfs. Plain ones give what a model gives.
//! An image reads back as it was written, and a damaged one is refused or sound too.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Write};

use cinderbox_rootfs::{Builder, ErrorKind, Limits};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::erofs::{self, CHARACTER_DEVICE, FILE, FOLDER, SYMLINK};
use crate::heap;
use crate::input::Input;
use crate::items::{Item, archive, item, pattern};

const LIMITS: Limits = Limits { bytes: 2 << 20, files: 400, metadata_bytes: 1 << 20 };
const KEYS: [&str; 14] = [
    "path",
    "linkpath",
    "size",
    "uid",
    "mtime",
    "GNU.sparse.name",
    "GNU.sparse.size",
    "GNU.sparse.major",
    "GNU.sparse.map",
    "SCHILY.xattr.trusted.overlay.opaque",
    "SCHILY.xattr.trusted.",
    "SCHILY.xattr.user.",
    "SCHILY.xattr.security.capability",
    "SCHILY.xattr.system.posix_acl_default",
];

pub fn layers(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let is_plain = input.one_in(2);
    let mut items = input.list(4, |input| input.list(8, plain_item));
    let expected = if is_plain { model(&items) } else { None };
    if !is_plain {
        items.iter_mut().flatten().for_each(|item| twist(input, item));
    }
    let mut archives: Vec<_> = items.iter().map(|items| archive(items)).collect();
    for archive in archives.iter_mut().filter(|_| !is_plain) {
        damage(input, archive);
    }
    let add_all = |builder: &mut Builder| archives.iter().try_for_each(|archive| builder.add_layer(&mut &archive[..]));
    let image = convert(add_all);
    assert!(image == convert(add_all), "the same layers gave other bytes");
    let Some(image) = image else { return assert!(expected.is_none(), "sound layers were refused") };
    let tree = erofs::read(&image);
    read_back(input, image, is_plain);
    for inode in tree.values() {
        assert!((inode.kind, inode.device) != (CHARACTER_DEVICE, (0, 0)));
        assert!(!inode.xattrs.keys().any(|name| name.starts_with(b"trusted.overlay.") || name.contains(&0)));
    }
    if let Some(expected) = expected {
        let found = tree.into_iter().skip(1).map(|(path, inode)| match inode.kind {
            FOLDER => (path, (FOLDER, Vec::new())),
            kind => (path, (kind, inode.data)),
        });
        assert!(found.eq(expected), "the tree is not the model's");
    }
}

fn read_back(input: &mut Input, mut image: Vec<u8>, is_plain: bool) {
    let copy_of = |image: &[u8]| {
        let mut file = new_file();
        file.write_all(image).unwrap();
        convert(|builder| builder.add_image(&file)).map(|copy| erofs::read(&copy))
    };
    if is_plain {
        let contents = |tree: erofs::Tree| tree.into_iter().map(|(path, inode)| (path, inode.data, inode.xattrs));
        return assert!(contents(copy_of(&image).unwrap()).eq(contents(erofs::read(&image))));
    }
    // The inodes and the folders begin at the block that the superblock names.
    let metadata = usize::from(u16::from_le_bytes([image[1064], image[1065]])) * 4096;
    for _ in 0..4 {
        let at = if input.one_in(8) { 1024 + input.below(48) } else { metadata + input.below(512) };
        image[at] = input.byte();
    }
    copy_of(&image);
}

fn new_file() -> File {
    memfd_create("image", MemfdFlags::CLOEXEC).unwrap().into()
}

fn convert(fill: impl FnOnce(&mut Builder) -> cinderbox_rootfs::Result<()>) -> Option<Vec<u8>> {
    let mut output = new_file();
    let outcome = heap::within(16 << 20, || {
        let mut builder = Builder::with_limits(output.try_clone().unwrap(), LIMITS);
        fill(&mut builder)?;
        builder.finish()
    });
    if let Err(error) = outcome {
        assert!(matches!(error.kind, ErrorKind::Invalid | ErrorKind::Limit), "{error:?}");
        assert!(!error.message.contains(char::is_control), "{error:?}");
        return None;
    }
    let mut image = Vec::new();
    output.read_to_end(&mut image).unwrap();
    assert!(image.len() as u64 <= LIMITS.bytes + LIMITS.metadata_bytes + LIMITS.files * 3 * 4096);
    Some(image)
}

/// So few names that entries meet. `f` and `g` are never parents, so that most layers are sound.
fn path(input: &mut Input, last: &[&str]) -> String {
    input.list(2, |input| input.pick(&["a/", "b/", "-/"])).concat() + input.pick(last)
}

fn plain_item(input: &mut Input) -> Item {
    let name = path(input, &["f", "g", "f", "g", "f", "g", "a"]);
    let len = input.pick(&[0, 0, 2990, 4020, 4090, 8190, 65_530]) + input.below(24);
    match input.below(16) {
        0..3 => item(b'5', path(input, &["a", "b", "f"]), ""),
        3..7 => item(b'0', path(input, &[".wh.a", ".wh.b", ".wh.f", ".wh..wh..opq"]), ""),
        7 => item(b'1', name, "f"),
        8 => item(b'2', name, path(input, &["a", "..", "/b"])),
        9 => item(b'0', name, pattern(len, len)).xattr("user.a", pattern(0, input.below(5000))),
        10 => item(b'0', "f", vec![0; len]),
        _ => item(b'0', name, pattern(input.byte().into(), len)),
    }
}

fn twist(input: &mut Input, item: &mut Item) {
    match input.below(24) {
        0 => item.kind = input.pick(b"\x00123467SxgLKV"),
        1 => (item.kind, item.data, item.device) = (b'3', Vec::new(), (input.mostly(0), input.mostly(0))),
        2 => item.path = input.list(6, |input| input.pick(&["..", ".", "", "a", "f", ".wh."])).join("/").into(),
        3 => item.path = input.bytes(40).repeat(input.pick(&[1, 7, 100])),
        4 => item.records.push((input.pick(&KEYS).into(), input.number::<u64>().to_string().into())),
        5 => item.records.push(([input.pick(&KEYS).as_bytes(), input.bytes(1)].concat(), input.bytes(20).into())),
        6 | 7 => make_sparse(input, item),
        _ => {}
    }
}

fn make_sparse(input: &mut Input, item: &mut Item) {
    let (hole, len) = (input.below(300_000) as u64, item.data.len() as u64);
    let [size, offset, len] = [hole + len, hole, len].map(|usual| input.mostly(usual));
    item.records.push(("GNU.sparse.size".into(), size.to_string().into()));
    if input.one_in(2) {
        item.records.push(("GNU.sparse.map".into(), format!("{offset},{len}").into()));
    } else {
        item.records.push(("GNU.sparse.major".into(), "1".into()));
        item.data.splice(..0, format!("{:\0<512}", format!("{}\n{offset}\n{len}\n", input.mostly(1u64))).bytes());
    }
}

/// Headers get their checksums back, or no damage to them would reach the code behind that check.
fn damage(input: &mut Input, archive: &mut Vec<u8>) {
    for header in archive.chunks_exact_mut(512).filter(|record| record[257..].starts_with(b"ustar")) {
        if input.one_in(16) {
            let (at, bytes) = (input.below(500), input.bytes(12));
            header[at..][..bytes.len()].copy_from_slice(bytes);
            header[148..156].fill(b' ');
            let sum: u32 = header.iter().map(|&byte| u32::from(byte)).sum();
            header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
        }
    }
    if input.one_in(4) {
        input.damage(archive);
    }
}

/// The kind and data at each path.
type Model = BTreeMap<Vec<u8>, (u32, Vec<u8>)>;

/// Nothing, if a parent is no folder or a hard link has no target.
fn model(layers: &[Vec<Item>]) -> Option<Model> {
    let mut tree = Model::new();
    for layer in layers {
        let mut written = BTreeSet::new();
        for Item { path, kind, data, .. } in layer {
            let parents: Vec<_> = (0..path.len()).filter(|&at| path[at] == b'/').map(|at| &path[..at]).collect();
            if parents.iter().any(|parent| tree.get(*parent).is_some_and(|node| node.0 != FOLDER)) {
                return None;
            }
            let (folder, name) = path.split_at(parents.last().map_or(0, |parent| parent.len() + 1));
            // Every name is one letter, so a path that begins with another is that one, or lies inside it.
            if let Some(hidden) = name.strip_prefix(b".wh.") {
                let hidden = if hidden == b".wh..opq" { folder.to_vec() } else { [folder, hidden].concat() };
                tree.retain(|other, _| !other.starts_with(&hidden) || written.contains(other));
                continue;
            }
            let node = match kind {
                b'1' => tree.get(data).filter(|node| node.0 != FOLDER)?.clone(),
                b'2' => (SYMLINK, data.clone()),
                b'5' => (FOLDER, Vec::new()),
                _ => (FILE, data.clone()),
            };
            tree.retain(|other, _| node.0 == FOLDER || !other.starts_with(path));
            for (path, node) in
                parents.iter().map(|it| (it.to_vec(), (FOLDER, Vec::new()))).chain([(path.clone(), node)])
            {
                written.insert(path.clone());
                tree.insert(path, node);
            }
        }
    }
    Some(tree)
}
