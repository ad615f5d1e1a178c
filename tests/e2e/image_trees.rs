//! The guest sees in an image what umoci unpacks from it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use crate::harness::{Home, Scratch};
use crate::items::*;
use crate::oci::{Layer, Layout, tool};

/// Not in these folders are the guest's own mounts.
const TOPS: [&str; 3] = ["kinds", "rules", "sizes"];

fn kinds() -> Vec<Item> {
    vec![
        folder("kinds").mode(0o2775).owner(3, 4).xattr("user.note", "folder"),
        folder("kinds/shared").xattr("system.posix_acl_access", acl()).xattr("system.posix_acl_default", acl()),
        folder("kinds/sticky").mode(0o1777),
        file("kinds/set-id", "x").mode(0o6711).owner(70_000, 2_000_000).record("mtime", "5000000000.000000123"),
        file("kinds/closed", "secret").mode(0).record("mtime", "1.5"),
        file("kinds/ping", "y").owner(1, 1).xattr("security.capability", CAPABILITY).xattr("trusted.a", "b\n\0c"),
        file("kinds/noted", pattern(1, 700)).xattr("user.a", pattern(2, 3500)).xattr("user.b", pattern(3, 3500)),
        hard_link("kinds/sticky/ping", "kinds/ping"),
        symlink("kinds/link", "/no/such\nfile").owner(5, 6),
        symlink("kinds/long-link", "t/".repeat(2040)),
        character_device("kinds/null", 1, 3).mode(0o666),
        block_device("kinds/disk", 259, 70_000).owner(0, 6),
        fifo("kinds/pipe"),
        file(b"kinds/caf\xe9 \n", "not UTF-8"),
        file("kinds/-", "sorts before the dot"),
        file(format!("kinds/{}", "n".repeat(255)), "long"),
        file("kinds/holes", "end")
            .record("GNU.sparse.size", "600000")
            .record("GNU.sparse.map", "300000,3")
            .record("GNU.sparse.numblocks", "1"),
    ]
}

fn sizes() -> Vec<Item> {
    let lengths = [0, 1, 3008, 3009, 4095, 4096, 4097, 65_535, 65_537, 300_000];
    let files = lengths.map(|len| file(format!("sizes/{len}"), pattern(len, len)));
    let many = (0..80).map(|n| file(format!("sizes/{n}{}", "x".repeat(100 + n)), n.to_string()));
    [folder("sizes")].into_iter().chain(files).chain(many).collect()
}

/// The layer that comes first, and the one that changes it.
fn rules() -> [Vec<Item>; 2] {
    let folders = ["", "gone", "opaque", "opaque/sub", "merged", "to-file", "real"];
    let files =
        ["gone/a", "opaque/a", "opaque/sub/a", "merged/a", "to-file/a", "to-folder", "removed", "first", "both"];
    let mut lower: Vec<_> = folders.map(|name| folder(format!("rules/{name}"))).into();
    lower.extend(files.map(|name| file(format!("rules/{name}"), pattern(name.len(), 5000))));
    lower.extend([hard_link("rules/second", "rules/first"), symlink("rules/alias", "/rules/real")]);
    lower.push(symlink("rules/was-link", "real"));
    let upper = vec![
        file("rules/.wh.gone", ""),
        file("rules/.wh.removed", ""),
        folder("rules/opaque").mode(0o700),
        file("rules/opaque/before", "new"),
        file("rules/opaque/.wh..wh..opq", ""),
        file("rules/opaque/after", "new"),
        folder("rules/merged").owner(7, 8),
        file("rules/merged/b", "new"),
        file("rules/to-file", "new"),
        folder("rules/to-folder"),
        file("rules/first", "new"),
        hard_link("rules/third", "rules/second"),
        file("rules/both", "new"),
        file("rules/.wh.both", ""),
        file("rules/alias/through", "new"),
        file("rules/was-link/early", "new"),
        folder("rules/was-link"),
        file("../rules/climbed", "new"),
    ];
    [lower, upper]
}

fn layer(items: &[Item]) -> Layer {
    Layer(tar::Builder::new(items.iter().flat_map(Item::bytes).collect()))
}

/// Copies programs of the host with their libraries and loader, so that they run in an image that has none.
pub fn gather(programs: &[&str], folder: &str) -> Vec<PathBuf> {
    let script = r#"mkdir "$0"; for name; do
        program=$(type -P "$name"); cp -L "$program" $(ldd "$program" | grep -o '/[^ ]*') "$0"
    done"#;
    tool("bash", &[&["-ec", script, folder], programs].concat());
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Header, sorted PAX records and contents, by path. File systems list attributes in orders of their own.
fn members(tar: &[u8]) -> BTreeMap<String, (String, Vec<String>, Vec<u8>)> {
    let (mut members, mut records) = (BTreeMap::new(), Vec::new());
    for entry in tar::Archive::new(tar).entries().unwrap().raw(true).map(Result::unwrap) {
        let mut data = &tar[usize::try_from(entry.raw_file_position()).unwrap()..][..entry.size().try_into().unwrap()];
        if !entry.header().entry_type().is_pax_local_extensions() {
            records.sort();
            let header = entry.header().as_bytes().escape_ascii().to_string().replace("\\x00", " ");
            let path = entry.header().path_bytes().escape_ascii().to_string();
            assert!(members.insert(path, (header, std::mem::take(&mut records), data.to_vec())).is_none());
            continue;
        }
        while let Some(space) = data.iter().position(|&byte| byte == b' ') {
            let len: usize = str::from_utf8(&data[..space]).unwrap().parse().unwrap();
            records.push(data.split_off(..len).unwrap().escape_ascii().to_string());
        }
    }
    members
}

/// umoci runs in the guest, where it is root whoever runs the test. GNU tar then describes both trees.
#[test]
fn the_guests_tree_equals_what_umoci_unpacks() {
    let (home, scratch) = (Home::without_templates(), Scratch::new());
    fs::create_dir(scratch.path("kit")).unwrap();
    gather(&["umoci", "tar"], &scratch.path("kit/bin"));
    let ([lower, upper], layout) = (rules(), Layout(scratch.path("kit/layout")));
    layout.add("1", [layer(&[lower, kinds()].concat()), layer(&sizes()), layer(&upper)], &[]);
    home.cinderbox(&["image", "import", &layout.0, "every-kind"]).ok();

    let guest = home.create(&["--cold", "--image", "every-kind"]);
    home.cinderbox(&["cp", &scratch.path("kit"), &format!("{}:/kit", guest.name)]).ok();
    let run = |line: &str| {
        let line = format!("/kit/bin/ld-linux-x86-64.so.2 --library-path /kit/bin /kit/bin/{line}");
        let outcome = guest.exec(&[], &line.split(' ').collect::<Vec<_>>()).finish();
        outcome.exited(0);
        outcome.stdout
    };
    run("umoci unpack --image /kit/layout:1 /dev/shm/bundle");
    let options = "-cf - -H pax --sort=name --numeric-owner --xattrs --xattrs-include=* --pax-option=delete=[ac]time";
    let describe = |root| members(&run(&format!("tar {options} -C {root} {}", TOPS.join(" "))));
    let (found, expected) = (describe("/"), describe("/dev/shm/bundle/rootfs"));

    assert_eq!(found.keys().collect::<Vec<_>>(), expected.keys().collect::<Vec<_>>());
    for (path, (header, records, contents)) in &found {
        assert_eq!((header, records), (&expected[path].0, &expected[path].1), "{path}");
        assert!(*contents == expected[path].2, "{path}");
    }
    assert_eq!(found.len(), kinds().len() + sizes().len() + 19);
    for (path, record) in [("kinds/ping", "security.capability"), ("kinds/shared/", "system.posix_acl_default")] {
        assert!(found[path].1.concat().contains(record), "{:?}", found[path].1);
    }
}
