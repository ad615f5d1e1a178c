//! Each failure of a pull has its own message, and leaves the store as it was.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::Value;

use crate::harness::{World, ok};
use crate::oci::{Server, response};

fn digest(descriptor: &Value) -> String {
    descriptor["digest"].as_str().unwrap().into()
}

#[test]
fn a_missing_tag_and_a_bad_name_are_named() {
    let world = World::new();
    let registry = world.registry();
    ok(&mut world.pull(&format!("{}/app:1", registry.host)));
    world.refuses(&mut world.pull(&format!("{}/app:2", registry.host)), "has no tag 2 in app", "name and tag");
    world.refuses(&mut world.pull(&format!("{}/App", registry.host)), "cannot name an image", "lower case");
    world.refuses(&mut world.pull(&format!("{}/app@sha256:12", registry.host)), "not a digest", "64 hex");
}

#[test]
fn one_changed_byte_in_any_part_is_a_wrong_digest_and_the_older_image_stays() {
    let world = World::new();
    let (registry, manifest) = (world.registry(), world.manifest());
    let pinned = format!("@{}", digest(&world.layout.entry("1")));
    for (part, path, suffix) in [
        ("its manifest", "/manifests/".to_owned(), ":1"),
        ("its manifest", "/manifests/".to_owned(), &*pinned),
        ("its configuration", digest(&manifest["config"]), ":1"),
        ("layer 2", digest(&manifest["layers"][1]), ":1"),
    ] {
        let relay = registry.relay(move |request, mut answer| {
            *answer.last_mut().unwrap() ^= u8::from(request.target().contains(&path));
            answer
        });
        let name = format!("{}/app{suffix}", relay.host);
        let older = world.file("root.tar", crate::oci::Layer::new().file("old", "").bytes());
        ok(&mut world.cinderbox(&["image", "import", &older, &format!("{}/app:1", relay.host)]));
        world.refuses(&mut world.pull(&name), &format!("{part} has the wrong digest"), "damaged or altered");
    }
}

#[test]
fn a_cut_download_resumes_or_starts_again() {
    let world = World::new();
    let (registry, layer) = (world.registry(), digest(&world.manifest()["layers"][0]));
    let cutting_at = |len: usize| {
        let layer = layer.clone();
        registry.relay(move |request, mut answer| {
            answer.truncate(if request.target().contains(&layer) { len } else { usize::MAX });
            answer
        })
    };
    // No answer holds the whole layer.
    world.assert_has(&ok(&mut world.pull(&format!("{}/app:1", cutting_at(250_000).host))));

    let (whole, requests) = (std::fs::read(world.layout.blob(&layer)).unwrap(), AtomicUsize::new(0));
    let without_ranges = registry.relay(move |request, answer| match request.target().contains(&layer) {
        true if requests.fetch_add(1, Ordering::Relaxed) == 0 => answer[..250_000].to_vec(),
        true => response("200 OK", "", &whole),
        false => answer,
    });
    world.assert_has(&ok(&mut world.pull(&format!("{}/app:1", without_ranges.host))));
}

#[test]
fn endless_answers_are_refused() {
    let world = World::new();
    let (registry, layer) = (world.registry(), digest(&world.manifest()["layers"][0]));
    for (path, cause) in [("/manifests/".to_owned(), "over 16 MiB"), (layer, "longer than its manifest says")] {
        let endless = registry.relay(move |request, answer| {
            if request.target().contains(&path) {
                let _ = (&request.stream).write_all(b"HTTP/1.1 200 OK\r\n\r\n");
                while (&request.stream).write_all(&[b' '; 65_521]).is_ok() {}
            }
            answer
        });
        world.refuses(&mut world.pull(&format!("{}/app:1", endless.host)), cause, "image");
    }
    let circle = Server::start(|_| response("302 Found", "Location: /again\r\n", b""));
    world.refuses(&mut world.pull(&format!("{}/app:1", circle.host)), "too many redirects", "registry");
}
