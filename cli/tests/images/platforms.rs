//! Imports of archives with several platforms, and under names with a digest.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{INDEX, World, ok};
use crate::oci::{Layer, tool};

fn digest(descriptor: &Value) -> &str {
    descriptor["digest"].as_str().unwrap()
}

fn document(world: &World, descriptor: &Value) -> Value {
    serde_json::from_slice(&fs::read(world.layout.blob(digest(descriptor))).unwrap()).unwrap()
}

/// Puts `document` into the layout, and returns its descriptor.
fn add_blob(world: &World, kind: &str, document: Value) -> Value {
    let text = document.to_string();
    let sum = String::from_utf8(tool("sha256sum", &[&world.file("blob", &text)])).unwrap();
    let digest = format!("sha256:{sum:.64}");
    fs::write(world.layout.blob(&digest), &text).unwrap();
    json!({"mediaType": kind, "digest": digest, "size": text.len()})
}

fn path(descriptor: &Value) -> String {
    format!("blobs/{}", digest(descriptor).replace(':', "/"))
}

/// The entry of Docker's manifest.json for the image with this manifest.
fn saved(world: &World, entry: &Value, tags: Value) -> Value {
    let manifest = document(world, entry);
    let layers: Vec<_> = manifest["layers"].as_array().unwrap().iter().map(path).collect();
    json!({"Config": path(&manifest["config"]), "RepoTags": tags, "Layers": layers})
}

/// Imports an archive of the layout's blobs less those `absent`, with these lists where they are not empty.
fn import(world: &World, name: &str, saved: &[Value], index: &[Value], absent: &[&Value]) -> Command {
    let mut archive = Layer::new();
    for file in fs::read_dir(world.layout.blob("sha256")).unwrap().map(Result::unwrap) {
        let name = format!("blobs/sha256/{}", file.file_name().display());
        if !absent.iter().any(|descriptor| path(descriptor) == name) {
            archive = archive.file(name, fs::read(file.path()).unwrap());
        }
    }
    if !index.is_empty() {
        archive = archive.file("index.json", json!({"schemaVersion": 2, "manifests": index}).to_string());
        archive = archive.file("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);
    }
    if !saved.is_empty() {
        archive = archive.file("manifest.json", json!(saved).to_string());
    }
    world.cinderbox(&["image", "import", &world.file("archive", archive.bytes()), name])
}

#[track_caller]
fn gives_ours(world: &World, mut command: Command) {
    let name = ok(&mut command);
    world.assert_has(&name);
    ok(&mut world.cinderbox(&["image", "rm", &name]));
}

#[test]
fn dockers_own_list_gives_amd64_in_either_order() {
    let world = World::new();
    let [arm, amd] = world.two_platforms();
    for tags in [[json!(["app:1"]), json!(["app:1"])], [Value::Null, Value::Null], [json!(["a:b"]), json!(["c:d"])]] {
        let mut list = [saved(&world, &arm, tags[0].clone()), saved(&world, &amd, tags[1].clone())];
        for name in ["app:1", "other"] {
            gives_ours(&world, import(&world, name, &list, &[], &[]));
            list.reverse();
        }
    }
    let list = [saved(&world, &arm, json!(["app:1"])), saved(&world, &amd, json!(["app:1"]))];
    gives_ours(&world, import(&world, "app:1", &list, &[], &[&document(&world, &arm)["config"]]));
    let list = [saved(&world, &arm, json!(["app:arm"])), saved(&world, &amd, json!(["app:1"]))];
    world.refuses(&mut import(&world, "app:arm", &list, &[], &[]), "it is for linux/arm64", "--platform linux/amd64");
}

#[test]
fn containerds_layout_gives_amd64_though_dockers_list_has_only_the_saving_hosts_platform() {
    let world = World::new();
    let [arm, amd] = world.two_platforms();
    let never_pulled = |os: &str, architecture: &str| {
        let platform = json!({"os": os, "architecture": architecture});
        json!({"mediaType": arm["mediaType"], "digest": format!("sha256:{:064}", 0), "size": 9, "platform": platform})
    };
    let mut variant = amd.clone();
    variant["platform"]["variant"] = "v2".into();
    let entries = [
        never_pulled("linux", "s390x"),
        arm.clone(),
        never_pulled("unknown", "unknown"),
        never_pulled("linux", "amd64"),
        variant,
    ];
    let mut index = add_blob(&world, INDEX, json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}));
    index["annotations"] = json!({"io.containerd.image.name": "docker.io/library/app:1"});
    let mut referrer = add_blob(&world, arm["mediaType"].as_str().unwrap(), json!({"schemaVersion": 2}));
    referrer["annotations"] = json!({"io.containerd.manifest.subject": index["digest"]});
    let (list, top) = ([saved(&world, &arm, json!(["app:1"]))], [referrer, index.clone()]);
    for name in ["app:1", "other", &format!("app@{}", digest(&index))] {
        gives_ours(&world, import(&world, name, &list, &top, &[]));
        gives_ours(&world, import(&world, name, &[], &top, &[&arm]));
        for list in [&list[..], &[]] {
            world.refuses(&mut import(&world, name, list, &top, &[&amd]), "it is for linux/arm64,", "--platform");
        }
    }

    // Here only the configurations tell the platforms apart.
    let bare = [&arm, &amd].map(|it| json!({"mediaType": it["mediaType"], "digest": it["digest"], "size": it["size"]}));
    gives_ours(&world, import(&world, "app:1", &list, &bare, &[]));
}

#[test]
fn a_digest_in_the_name_chooses_the_image_and_nothing_else_is_stored_under_it() {
    let world = World::new();
    let [arm, amd] = world.two_platforms();
    world.layout.add("2", [Layer::new().file("two", "2")], &[]);
    let (manifest, other) = (world.manifest(), world.layout.entry("2"));
    let pinned = |descriptor: &Value| format!("app:2@{}", digest(descriptor));
    let (list, index) = ([saved(&world, &amd, json!(["app:1"]))], [other.clone(), amd.clone()]);
    gives_ours(&world, import(&world, &pinned(&amd), &[], &index, &[]));
    gives_ours(&world, import(&world, &pinned(&amd), &list, &index, &[]));
    gives_ours(&world, import(&world, &pinned(&manifest["config"]), &list, &[], &[]));

    for wrong in [&arm, &manifest["layers"][0]] {
        let cause = format!("wrong digest: {} in place of {}", digest(&amd), digest(wrong));
        world.refuses(&mut import(&world, &pinned(wrong), &list, &index[1..], &[&arm]), &cause, "tag");
    }
    world.refuses(&mut import(&world, &pinned(&amd), &list, &[], &[&amd]), "keeps no manifest", "tag");
    for root in
        [world.file("root.tar", Layer::new().file("a", "").bytes()), world.file("root/a", "").replace("root/a", "root")]
    {
        world.refuses(&mut world.cinderbox(&["image", "import", &root, &pinned(&amd)]), "has no digest", "tag");
    }
    fs::copy(world.layout.blob(digest(&other)), world.layout.blob(digest(&amd))).unwrap();
    world.refuses(&mut import(&world, &pinned(&amd), &[], &index, &[]), "its manifest has the wrong digest", "altered");
}
