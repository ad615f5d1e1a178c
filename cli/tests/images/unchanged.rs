//! A tag that has not moved costs a HEAD request, which Docker Hub does not count as a pull.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::harness::{INDEX, World, ok, push_index};
use crate::oci::{Layer, response};
use crate::snapshots;

#[test]
fn an_unchanged_manifest_or_index_is_not_fetched() {
    let world = World::new();
    let (registry, [arm, amd]) = (world.registry(), world.two_platforms());
    world.layout.copy("arm", &format!("docker://{}/app:arm", registry.host), &[]);
    push_index(&registry, "both", INDEX, &[arm.clone(), amd.clone()]);
    let relay = registry.relay(|_, answer| answer);
    let cost = |suffix: &str| {
        let counts = || ["HEAD /v2/app/manifests/", "GET /v2/app/manifests/", "/blobs/"].map(|text| relay.count(text));
        relay.log.lock().unwrap().clear();
        ok(&mut world.pull(&format!("{}/app{suffix}", relay.host)));
        counts()
    };
    assert_eq!([cost(":1"), cost(":1")], [[0, 1, 3], [1, 0, 0]]);
    assert_eq!([cost(":both"), cost(":both")], [[0, 2, 3], [1, 0, 0]]);
    let pinned = format!("@{}", amd["digest"].as_str().unwrap());
    assert_eq!([cost(&pinned), cost(&pinned)], [[0, 1, 3], [1, 0, 0]]);

    // The index changes, and our image in it does not.
    push_index(&registry, "both", INDEX, std::slice::from_ref(&amd));
    assert_eq!([cost(":both"), cost(":both")], [[1, 2, 0], [1, 0, 0]]);

    world.layout.add("2", [Layer::new().file("two", "2")], &[]);
    world.layout.copy("2", &format!("docker://{}/app:2", registry.host), &[]);
    push_index(&registry, "both", INDEX, &[arm, world.layout.entry("2")]);
    assert_eq!([cost(":both"), cost(":both")], [[1, 2, 2], [1, 0, 0]]);
    assert_eq!(world.files(&format!("{}/app:both", relay.host)), [("two".into(), b"2".to_vec())]);
}

#[test]
fn an_unchanged_snapshot_is_not_fetched() {
    let world = snapshots::world();
    let registry = world.registry_with(&[]);
    let relay = registry.relay(|_, answer| answer);
    let name = format!("{}/warm", relay.host);
    ok(&mut snapshots::push(&world, "one", &name));
    ok(&mut snapshots::pull(&world, &name, "a"));
    relay.log.lock().unwrap().clear();
    ok(&mut snapshots::pull(&world, &name, "a"));
    assert_eq!((relay.count("HEAD /v2/warm/manifests/"), relay.count("")), (1, 1));
    ok(&mut snapshots::push(&world, "two", &name));
    world.refuses(&mut snapshots::pull(&world, &name, "a"), "with other content", "snapshot rm a");
}

#[test]
fn a_registry_whose_head_tells_nothing_gets_a_get() {
    const STATUSES: [&str; 7] = ["200 OK", "400 Bad", "403 No", "404 No", "405 No", "500 Broken", "501 No"];
    let world = World::new();
    let (registry, heads) = (world.registry(), Arc::new(AtomicUsize::new(0)));
    let shared = heads.clone();
    let relay = registry.relay(move |request, answer| match request.head.starts_with("HEAD ") {
        true => STATUSES.get(shared.fetch_add(1, Ordering::Relaxed)).map_or(Vec::new(), |it| response(it, "", b"")),
        false => answer,
    });
    let name = ok(&mut world.pull(&format!("{}/app:1", relay.host)));
    for pulls in 1..=STATUSES.len() + 1 {
        ok(&mut world.pull(&name));
        assert_eq!((heads.load(Ordering::Relaxed), relay.count("GET /v2/app/manifests/")), (pulls, pulls + 1));
    }
    assert_eq!(relay.count("/blobs/"), 3);
}
