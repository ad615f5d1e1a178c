//! Importing, listing and removing.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use crate::harness::{World, ok};
use crate::oci::{Layer, tool};

fn import(world: &World, path: &str, name: &str) -> Command {
    world.cinderbox(&["image", "import", path, name])
}

fn piped(world: &World, path: &str, name: &str) -> Command {
    let mut command = import(world, "-", name);
    command.stdin(File::open(path).unwrap());
    command
}

#[test]
fn every_kind_of_source_is_recognised_by_its_content_in_a_file_or_a_stream() {
    let world = World::new();
    let [oci, docker, root, bundle, saved] = ["a", "b", "c", "bundle", "saved"].map(|name| world.path(name));
    world.layout.copy("1", &format!("oci-archive:{oci}"), &[]);
    world.layout.copy("1", &format!("docker-archive:{docker}:app:1"), &[]);
    tool("umoci", &["unpack", "--rootless", "--image", &format!("{}:1", world.layout.0), &bundle]);
    tool("tar", &["-cf", &root, "-C", &format!("{bundle}/rootfs"), "."]);
    fs::create_dir(&saved).unwrap();
    tool("tar", &["-xf", &docker, "-C", &saved]);

    let check = |mut command: Command| {
        world.assert_has(&ok(&mut command));
        ok(&mut world.cinderbox(&["image", "rm", "it"]));
    };
    for folder in [&world.layout.0, &saved, &format!("{bundle}/rootfs")] {
        check(import(&world, folder, "it"));
    }
    for plain in [oci, docker, root] {
        let [gzip, zstd] = ["gzip", "zstd"].map(|packer| world.file(packer, tool(packer, &["-c", &plain])));
        for path in [plain, gzip, zstd] {
            check(import(&world, &path, "it"));
            check(piped(&world, &path, "it"));
        }
    }
}

#[test]
fn a_root_is_a_root_with_a_manifest_of_its_own_and_with_many_files() {
    let world = World::new();
    for count in [1, 1000] {
        let start = Layer::new().file("manifest.json", r#"{"name":"web"}"#).file("index.json", "[]");
        let root = (0..count).fold(start, |layer, index| layer.file(format!("f{index}"), "x"));
        assert_eq!(world.files(&ok(&mut piped(&world, &world.file("root", root.bytes()), "it"))).len(), count + 2);
    }
}

#[test]
fn the_name_chooses_among_several_images() {
    let world = World::new();
    world.layout.add("2", [Layer::new().file("two", "2")], &[]);
    world.refuses(&mut import(&world, &world.layout.0, "it"), "several images: 1, 2", "one of these names");
    world.assert_has(&ok(&mut import(&world, &world.layout.0, "it:1")));
    assert_eq!(world.files(&ok(&mut import(&world, &world.layout.0, "2"))), [("two".into(), b"2".to_vec())]);

    let unnamed = Layer::new().file("manifest.json", r#"[{"Config":"a.json"},{"Config":"b.json"}]"#).bytes();
    world.refuses(&mut import(&world, &world.file("saved", unnamed), "it"), "no name tells apart", "save one");
}

#[test]
fn equivalent_names_are_one_image_which_is_listed_with_its_templates_and_removed_with_them() {
    let world = World::new();
    assert_eq!(ok(&mut import(&world, &world.layout.0, "docker.io/library/python:3.12")), "python:3.12");
    let folder = world.image_folder("python:3.12");
    fs::create_dir_all(folder.join("templates/t")).unwrap();
    fs::hard_link(folder.join("image"), folder.join("templates/t/image")).unwrap();
    fs::write(folder.join("templates/t/layer"), &crate::harness::noise()[..200_000]).unwrap();
    ok(&mut import(&world, &world.layout.0, "library/python:3.12"));
    ok(&mut import(&world, &world.layout.0, "team/app:latest"));

    let images = world.images();
    assert_eq!(images.iter().map(|image| &image["name"]).collect::<Vec<_>>(), ["python:3.12", "team/app"]);
    assert!((600_000..700_000).contains(&images[0]["image_bytes"].as_u64().unwrap()), "{images:?}");
    assert!((200_000..300_000).contains(&images[0]["template_bytes"].as_u64().unwrap()), "{images:?}");
    assert!(ok(&mut world.cinderbox(&["image", "ls"])).lines().nth(1).unwrap().starts_with("python:3.12 "));

    ok(&mut world.cinderbox(&["image", "rm", "index.docker.io/python:3.12"]));
    assert_eq!((folder.exists(), world.images().len()), (false, 1));
    world.refuses(&mut world.cinderbox(&["image", "rm", "python:3.12"]), "no image python:3.12", "image ls");
    world.refuses(&mut world.cinderbox(&["image", "rm", ""]), "name is empty", "image ls");
}

#[test]
fn what_is_no_whole_image_is_refused() {
    let world = World::new();
    ok(&mut import(&world, &world.layout.0, "it"));
    let refuses = |content: &[u8], cause, remedy| {
        let path = world.file("input", content);
        world.refuses(&mut import(&world, &path, "it"), cause, remedy);
        world.refuses(&mut piped(&world, &path, "it"), cause, remedy);
    };
    refuses(b"", "no tar archive", "docker save");
    refuses(&crate::harness::noise(), "no tar archive", "docker save");
    refuses(b"\xfd7zXZ\0....", "compressed with xz", "xz -dc");

    world.layout.copy("1", &format!("docker-archive:{}", world.path("saved")), &[]);
    let mut saved = fs::read(world.path("saved")).unwrap();
    refuses(&saved[..300_000], "cut short", "whole copy");
    let first_file = tar::Archive::new(&saved[..]).entries().unwrap().next().unwrap().unwrap().size();
    refuses(&saved[..512 + usize::try_from(first_file).unwrap().next_multiple_of(512)], "cut short", "whole copy");
    saved[300_000] ^= 1;
    refuses(&saved, "layer 1 has the wrong digest", "damaged");

    let many = (0..1000).fold(Layer::new(), |layer, index| layer.file(format!("f{index}"), "x"));
    let mut gzip = tool("gzip", &["-c", &world.file("root", many.bytes())]);
    let checksum = gzip.len() - 8;
    gzip[checksum] ^= 1;
    refuses(&gzip, "cannot read", "copy");

    let mut bomb = tar::Header::new_gnu();
    bomb.set_path("bomb").unwrap();
    bomb.set_size(1 << 40);
    bomb.set_cksum();
    refuses(bomb.as_bytes(), "more than 128 GiB", "limit");

    fs::create_dir(world.path("empty")).unwrap();
    world.refuses(&mut import(&world, &world.path("empty"), "it"), "empty folder", "mounted");
    world.layout.copy("1", &format!("dir:{}", world.path("dir")), &[]);
    world.refuses(&mut import(&world, &world.path("dir"), "it"), "dir: format", "skopeo copy");
    world.refuses(&mut import(&world, &world.path("absent"), "it"), "no such file", "check the path");
    world.refuses(&mut import(&world, &world.layout.0, "../it"), "cannot name an image", "NAME");
    world.refuses(&mut import(&world, &world.path(""), "it"), "holds the store", "CINDERBOX_HOME");

    let layer = world.layout.blob(world.manifest()["layers"][0]["digest"].as_str().unwrap());
    fs::write(&layer, &fs::read(&layer).unwrap()[..1000]).unwrap();
    world.refuses(&mut import(&world, &world.layout.0, "it"), "layer 1 has the wrong digest", "damaged");
    fs::remove_file(layer).unwrap();
    world.refuses(&mut import(&world, &world.layout.0, "it"), "is missing", "whole copy");
}

#[test]
fn a_workdir_is_made_where_the_layers_lead_and_replaces_nothing() {
    let world = World::new();
    let link = |layer: Layer, path, to: &str| layer.entry(tar::EntryType::Symlink, path, to.as_bytes(), |_| {});
    for (tag, workdir, made) in [
        ("linked", "/link/a/b", Some("real/a/b")),
        ("dangling", "/dangling", Some("absent")),
        ("removed", "/gone", Some("gone")),
        ("file", "/real/file/a", None),
        ("loop", "/loop/a", None),
    ] {
        let lower = link(link(link(Layer::new(), "link", "real"), "dangling", "absent"), "loop", "loop");
        let layers = [lower.file("real/file", "kept").folder("gone"), Layer::new().file(".wh.gone", "")];
        world.layout.add(tag, layers, &["--config.workingdir", workdir]);
        let image = world.image_folder(&ok(&mut import(&world, &world.layout.0, tag))).join("image");
        let root = world.path(tag);
        tool("fsck.erofs", &[&format!("--extract={root}"), image.to_str().unwrap()]);
        assert!(made.is_none_or(|path| Path::new(&root).join(path).is_dir()), "{tag}");
        assert_eq!(fs::read(format!("{root}/link/file")).unwrap(), b"kept", "{tag}");
    }
}
