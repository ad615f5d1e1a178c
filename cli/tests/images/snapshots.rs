//! Snapshots through a real registry. The stored snapshot of format 1 stands in for a guest's.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use cinderbox_snapshot::{ARCHITECTURE, Layer, LayerId, Manifest, Mount, checksum, read_manifest};
use serde_json::{Value, json};

use crate::harness::{World, noise, ok};
use crate::oci::{response, tool};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../sandbox/tests/format-1");

/// A world with a second store, from which it pushes. That has `one`, and `two` with one more layer.
pub fn world() -> World {
    let world = World::new();
    fs::create_dir_all(world.path("source/snapshots")).unwrap();
    tool("cp", &["-r", FIXTURE, &world.path("source/snapshots/one")]);
    let path = derive(&world, "two", |folder, manifest| {
        let (id, path) = (LayerId(3), folder.join(LayerId(3).file_name()));
        fs::write(&path, &noise()[..100 * 4096]).unwrap();
        manifest.layers.push(Layer { id, pages: 100, crc32: checksum(&fs::File::open(path).unwrap()).unwrap() });
    });
    assert_eq!(fs::read_dir(path).unwrap().count(), 5);
    world
}

/// A snapshot that shares the files of `one`, as a later save would.
fn derive(world: &World, name: &str, change: impl FnOnce(&Path, &mut Manifest)) -> String {
    let path = world.path(&format!("source/snapshots/{name}"));
    tool("cp", &["-rl", &world.path("source/snapshots/one"), &path]);
    let (folder, mut manifest) = (Path::new(&path), read_manifest(Path::new(&path)).unwrap());
    change(folder, &mut manifest);
    fs::remove_file(folder.join("state")).unwrap();
    manifest.write(folder).unwrap();
    path
}

pub fn push(world: &World, name: &str, reference: &str) -> Command {
    let mut command = world.cinderbox(&["snapshot", "push", name, reference]);
    command.env("CINDERBOX_HOME", world.path("source"));
    command
}

pub fn pull(world: &World, reference: &str, name: &str) -> Command {
    world.cinderbox(&["snapshot", "pull", reference, name])
}

#[track_caller]
fn assert_copied(world: &World, original: &str, copy: &str) {
    let [original, copy] = [format!("source/snapshots/{original}"), format!("store/snapshots/{copy}")];
    tool("diff", &["-r", &world.path(&original), &world.path(&copy)]);
}

fn manifest_of(reference: &str) -> Value {
    let raw = tool("skopeo", &["inspect", "--raw", "--tls-verify=false", &format!("docker://{reference}")]);
    serde_json::from_slice(&raw).unwrap()
}

#[test]
fn each_file_travels_once_and_is_shared_in_the_store() {
    let world = world();
    let registry = world.registry_with(&[]);
    let relay = registry.relay(|_, answer| answer);
    let [one, two] = ["1", "2"].map(|tag| format!("{}/warm:{tag}", relay.host));
    let (uploads, downloads) = (|| relay.count("PUT /v2/warm/blobs/"), || relay.count("GET /v2/warm/blobs/"));

    let pinned = ok(&mut push(&world, "one", &one));
    assert_eq!(uploads(), 5, "the configuration, the state, the image and two layers");
    let asked = relay.count("HEAD ");
    ok(&mut push(&world, "two", &two));
    assert_eq!((uploads(), relay.count("HEAD ") - asked), (7, 6));
    // Without its notes the store compresses everything again, to the same bytes.
    fs::remove_dir_all(world.path("source/digests")).unwrap();
    assert_eq!((ok(&mut push(&world, "one", &one)), uploads()), (pinned.clone(), 7));

    ok(&mut pull(&world, &pinned, "a"));
    assert_eq!(downloads(), 4);
    ok(&mut pull(&world, &two, "b"));
    assert_eq!(downloads(), 6, "a state and a layer more");
    assert_copied(&world, "one", "a");
    assert_copied(&world, "two", "b");
    assert_eq!(fs::metadata(world.path("store/snapshots/b/image")).unwrap().nlink(), 2);

    let before = world.listing();
    ok(&mut pull(&world, &one, "a"));
    assert_eq!(world.listing(), before);
    world.refuses(&mut pull(&world, &two, "a"), "a snapshot a already, with other content", "snapshot rm a");

    ok(&mut world.cinderbox(&["snapshot", "rm", "b"]));
    ok(&mut world.cinderbox(&["gc"]));
    assert_eq!(fs::read_dir(world.path("store/digests")).unwrap().count(), 4);
}

#[test]
fn a_pull_by_a_digest_that_the_store_has_asks_no_registry() {
    let world = world();
    let registry = world.registry_with(&[]);
    let [one, two] = ["one", "two"].map(|name| ok(&mut push(&world, name, &format!("{}/warm:{name}", registry.host))));
    ok(&mut pull(&world, &format!("{}/warm:one", registry.host), "a"));
    drop(registry);
    for name in ["a", "b"] {
        ok(&mut pull(&world, &one, name));
        assert_copied(&world, "one", name);
    }
    for name in ["a", "c"] {
        world.refuses(&mut pull(&world, &two, name), "cannot pull", "");
    }
}

#[test]
fn a_file_that_the_registry_has_is_not_read_again() {
    let world = world();
    let registry = world.registry_with(&[]);
    let pinned = ok(&mut push(&world, "one", &format!("{}/warm", registry.host)));
    // Damage that keeps the file's length and time shows only to whoever reads it.
    let image = world.path("source/snapshots/one/image");
    let time = fs::metadata(&image).unwrap().modified().unwrap();
    fs::write(&image, &noise()[..4096]).unwrap();
    fs::File::open(&image).unwrap().set_modified(time).unwrap();
    assert_eq!(ok(&mut push(&world, "one", &format!("{}/warm", registry.host))), pinned);
    world.refuses(&mut push(&world, "one", &format!("{}/other", registry.host)), "altered: its image", "whole copy");
}

#[test]
fn the_artifact_keeps_its_format_and_survives_another_tools_copy() {
    let world = world();
    let registry = world.registry();
    let [name, copy, image] = ["warm:1", "copy:1", "app:1"].map(|name| format!("{}/{name}", registry.host));
    let pinned = ok(&mut push(&world, "one", &name));
    let manifest = manifest_of(&name);
    assert_eq!(manifest["artifactType"], "application/vnd.cinderbox.snapshot.v1");
    assert_eq!(manifest["config"]["mediaType"], "application/vnd.oci.empty.v1+json");
    let types: Vec<_> = manifest["layers"].as_array().unwrap().iter().map(|it| it["mediaType"].clone()).collect();
    let expected = ["state.v1", "image.v1+zstd", "layer.v1+zstd", "layer.v1+zstd"];
    assert_eq!(types, expected.map(|end| format!("application/vnd.cinderbox.snapshot.{end}")));
    let sum = String::from_utf8(tool("sha256sum", &[&format!("{FIXTURE}/image")])).unwrap();
    assert_eq!(manifest["layers"][1]["annotations"]["vnd.cinderbox.content.digest"], format!("sha256:{sum:.64}"));

    let [from, to] = [&name, &copy].map(|name| format!("docker://{name}"));
    tool("skopeo", &["--insecure-policy", "copy", "--src-tls-verify=false", "--dest-tls-verify=false", &from, &to]);
    ok(&mut pull(&world, &copy, "a"));
    assert_copied(&world, "one", "a");

    world.refuses(&mut world.pull(&name), "it is a snapshot, not an image", "cinderbox snapshot pull");
    world.refuses(&mut pull(&world, &image, "b"), "it is an image, not a snapshot", "cinderbox image pull");
    world.refuses(&mut push(&world, "one", &pinned), "cannot choose its digest", "tag");
}

#[test]
fn a_registry_with_a_password_takes_and_gives_only_with_it() {
    let world = world();
    let file = world.file("htpasswd", tool("htpasswd", &["-Bbn", "ann", "secret"]));
    let registry = world.registry_with(&[("AUTH_HTPASSWD_REALM", "test"), ("AUTH_HTPASSWD_PATH", &file)]);
    let (host, name) = (&*registry.host, &format!("{}/warm", registry.host));
    let sign_in = |password: &str| {
        world.file("config.json", json!({"auths": {host: {"username": "ann", "password": password}}}).to_string())
    };
    world.refuses(&mut push(&world, "two", name), "wants a login", "docker login");
    sign_in("secret");
    ok(&mut push(&world, "two", name));
    sign_in("wrong");
    world.refuses(&mut pull(&world, name, "a"), "refused the password of ann", "docker login");
    sign_in("secret");
    ok(&mut pull(&world, name, "a"));
    assert_copied(&world, "two", "a");
}

#[test]
fn a_manifest_that_lies_is_refused_and_gets_no_file_of_the_store() {
    let world = world();
    let registry = world.registry_with(&[]);
    let [one, two] = ["one", "two"].map(|name| {
        ok(&mut push(&world, name, &format!("{}/warm:{name}", registry.host)));
        manifest_of(&format!("{}/warm:{name}", registry.host))
    });
    ok(&mut pull(&world, &format!("{}/warm:one", registry.host), "honest"));
    let served = Arc::new(Mutex::new(Value::Null));
    let shared = served.clone();
    let relay = registry.relay(move |request, answer| match request.target().contains("/manifests/") {
        true => response("200 OK", "", shared.lock().unwrap().to_string().as_bytes()),
        false => answer,
    });
    let refused = |change: &dyn Fn(&mut Value), cause: &str, remedy: &str| {
        let mut manifest = one.clone();
        change(&mut manifest);
        *served.lock().unwrap() = manifest;
        world.refuses(&mut pull(&world, &format!("{}/warm", relay.host), "a"), cause, remedy);
    };
    let layer = |index: usize| one["layers"][index].clone();
    // The store has a file with this length and checksum, but not with this digest.
    refused(&|it| it["layers"][1]["annotations"] = layer(2)["annotations"].clone(), "altered: its image", "whole");
    refused(&|it| it["layers"][3] = layer(2), "longer than its state says", "whole");
    refused(&|it| it["layers"][2] = layer(3), "truncated", "whole");
    refused(&|it| it["layers"][2] = two["layers"][4].clone(), "larger than the file", "whole");
    refused(&|it| it["layers"][0] = two["layers"][0].clone(), "list different layers", "whole");
    refused(&|it| it["layers"] = json!([]), "no layers", "pushed again");
    refused(&|it| it["artifactType"] = json!("application/vnd.cinderbox.snapshot.v2"), "too new", "upgrade");
}

#[test]
fn a_failed_upload_is_repeated_a_killed_pull_stores_nothing_and_pulls_at_once_download_once() {
    let world = world();
    let registry = world.registry_with(&[]);
    let failed = AtomicBool::new(false);
    let flaky = registry.relay(move |request, answer| {
        let fails = request.head.starts_with("PUT") && !failed.swap(true, Ordering::Relaxed);
        if fails { response("503 Service Unavailable", "", b"") } else { answer }
    });
    ok(&mut push(&world, "two", &format!("{}/warm", flaky.host)));
    assert_eq!(flaky.count("PUT /v2/warm/blobs/"), 7);

    let (reached, waiting) = mpsc::channel();
    let stalling = registry.relay(move |request, answer| {
        // Only the last layer is this large. Reading waits until the client is gone.
        if answer.len() > 400_000 {
            reached.send(()).unwrap();
            let _ = request.stream.peek(&mut [0]);
        }
        answer
    });
    let mut doomed = pull(&world, &format!("{}/warm", stalling.host), "a").spawn().unwrap();
    waiting.recv_timeout(std::time::Duration::from_secs(180)).unwrap();
    doomed.kill().and_then(|()| doomed.wait()).unwrap();
    assert!(world.listing().iter().all(|(path, ..)| path.starts_with(world.path("store/tmp"))));

    let relay = registry.relay(|_, answer| answer);
    let pulls = ["a", "a", "a", "b"].map(|name| pull(&world, &format!("{}/warm", relay.host), name).spawn().unwrap());
    assert_eq!(pulls.map(|mut pull| pull.wait().unwrap().success()), [true; 4]);
    assert_copied(&world, "two", "a");
    assert_copied(&world, "two", "b");
    assert_eq!(relay.count("GET /v2/warm/blobs/"), 4 + 4, "a state for each, and four files");
    assert_eq!(fs::read_dir(world.path("store/tmp")).unwrap().count(), 0);
}

/// A world whose source has the snapshot `mounted`, with the folder `data` as an image at `/data`.
fn world_with_a_mount() -> World {
    let world = world();
    fs::create_dir(world.path("data")).unwrap();
    world.file("data/noise", noise());
    ok(in_source(&world, &mut world.cinderbox(&["image", "import", &world.path("data"), "data"])));
    derive(&world, "mounted", |folder, manifest| {
        fs::hard_link(world.path("source/tags/data/image"), folder.join("mount-0")).unwrap();
        let file = fs::File::open(folder.join("mount-0")).unwrap();
        let (len, crc32) = (file.metadata().unwrap().len(), checksum(&file).unwrap());
        manifest.architecture = Some(ARCHITECTURE.into());
        manifest.guest.protocol = 4;
        manifest.guest.mounts =
            Some(vec![Mount { image: "data".into(), len, crc32, path: "/data".into(), digest: None }]);
    });
    world
}

fn in_source<'a>(world: &World, command: &'a mut Command) -> &'a mut Command {
    command.env("CINDERBOX_HOME", world.path("source"))
}

/// Checks a way to get the snapshot `mounted` into the store, which `get` does with or without its mounts.
#[track_caller]
fn assert_mounts_travel(world: &World, get: impl Fn(bool, &str) -> Command) {
    let mount = |name: &str| world.path(&format!("store/snapshots/{name}/mount-0"));
    ok(&mut get(true, "whole"));
    assert!(fs::read(mount("whole")).unwrap() == fs::read(world.path("source/tags/data/image")).unwrap());
    let info: Value = serde_json::from_str(&ok(&mut world.cinderbox(&["snapshot", "inspect", "whole"]))).unwrap();
    assert_eq!((&info["mounts"], &info["format"]), (&json!([{"image": "data", "path": "/data"}]), &json!(2)));
    ok(&mut world.cinderbox(&["snapshot", "rm", "whole"]));

    // This has the name, the length and the CRC-32, since adding the polynomial itself leaves that as it is.
    ok(&mut world.cinderbox(&["image", "import", &world.path("data"), "data"]));
    let impostor = world.image_folder("data").join("image");
    let mut bytes = fs::read(&impostor).unwrap();
    bytes[10_000..].iter_mut().zip([0x41, 0x06, 0x71, 0xdb, 0x01]).for_each(|(byte, mask)| *byte ^= mask);
    fs::remove_file(&impostor).and_then(|()| fs::write(&impostor, bytes)).unwrap();
    ok(&mut world.cinderbox(&["image", "verify", "data"]));
    world.refuses(&mut get(false, "bare"), "the same bytes as data:/data", "--with-mounts");

    ok(&mut world.cinderbox(&["image", "import", &world.path("data"), "renamed"]));
    ok(&mut get(false, "bare"));
    assert_eq!(fs::metadata(mount("bare")).unwrap().nlink(), 2);
    ok(&mut world.cinderbox(&["image", "rm", "renamed"]));
    ok(&mut world.cinderbox(&["snapshot", "verify", "bare"]));
}

#[test]
fn an_export_has_its_mounts_or_finds_them_by_their_bytes() {
    let world = world_with_a_mount();
    let [bare, whole] = ["bare", "whole"].map(|name| world.path(name));
    ok(in_source(&world, &mut world.cinderbox(&["snapshot", "export", "mounted", &bare])));
    ok(in_source(&world, &mut world.cinderbox(&["snapshot", "export", "--with-mounts", "mounted", &whole])));
    assert!(fs::metadata(&bare).unwrap().len() < 100_000);
    let import = |with_mounts, name: &str| {
        world.cinderbox(&["snapshot", "import", if with_mounts { &whole } else { &bare }, name])
    };
    assert_mounts_travel(&world, import);

    let mount = world.path("store/snapshots/bare/mount-0");
    let len = fs::read(&mount).unwrap().len();
    fs::remove_file(&mount).and_then(|()| fs::write(&mount, vec![0; len])).unwrap();
    world.refuses(&mut world.cinderbox(&["snapshot", "verify", "bare"]), "altered: its mount-0", "whole copy");
    world.refuses(&mut world.cinderbox(&["snapshot", "export", "bare", &bare]), "altered: its mount-0", "whole copy");
}

#[test]
fn an_artifact_has_its_mounts_or_finds_them_by_their_bytes() {
    let world = world_with_a_mount();
    let registry = world.registry_with(&[]);
    let [bare, whole] = ["bare", "whole"].map(|tag| format!("{}/warm:{tag}", registry.host));
    ok(&mut push(&world, "mounted", &bare));
    ok(push(&world, "mounted", &whole).arg("--with-mounts"));
    assert_eq!([&bare, &whole].map(|name| manifest_of(name)["layers"].as_array().unwrap().len()), [4, 5]);
    assert_mounts_travel(&world, |with_mounts, name| pull(&world, if with_mounts { &whole } else { &bare }, name));
    // Both are the snapshot that it has already.
    for reference in [&bare, &whole] {
        ok(&mut pull(&world, reference, "bare"));
    }
    assert_copied(&world, "mounted", "bare");
}

#[test]
fn mounts_that_cannot_work_are_refused_before_any_guest_starts() {
    let world = world_with_a_mount();
    let refused = |options: &[&str], cause, remedy| {
        for (verb, command) in [("run", &["--", "true"][..]), ("create", &[])] {
            let mut command = world.cinderbox(&[&[verb], options, command].concat());
            world.refuses(in_source(&world, &mut command), cause, remedy);
        }
    };
    refused(&["--from", "one", "--mount", "data:/data"], "too old for --mount", "save the snapshot anew");
    refused(&["--mount", "./data:/data"], "there is no image ./data", "image import");
    refused(&["--mount", "data:data"], "is not IMAGE:PATH", "absolute path");
    refused(&["--mount", "data:/proc"], "the guest needs", "/data");
    refused(&["--mount", "data:/a", "--mount", "data:/a/"], "overlaps the mount data:/a", "of its own");
    refused(&["--mount", "data:/a/b", "--mount", "data:/a"], "overlaps the mount data:/a/b", "of its own");
    refused(&["--from", "mounted", "--mount", "data:/data/a"], "overlaps the mount data:/data", "of its own");
    let nine: Vec<_> = (0..9).map(|index| format!("--mount=data:/{index}")).collect();
    let nine: Vec<_> = nine.iter().map(String::as_str).collect();
    refused(&nine, "at most 8 mounts", "one image");
    refused(&[&["--from", "mounted"], &nine[1..]].concat(), "at most 8 mounts", "one image");
}
