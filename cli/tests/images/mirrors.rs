//! Mirrors of an origin on loopback. `cinderbox-rootfs` tests which names each setting applies to.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use crate::harness::{World, ok};
use crate::oci::{Server, response};
use crate::signing_in::{BASIC, with_password};
use crate::snapshots;

fn through(mut command: Command, origin: &str, mirrors: &[&str]) -> Command {
    let entries: Vec<_> = mirrors.iter().map(|mirror| format!("{origin}={mirror}")).collect();
    command.env("CINDERBOX_REGISTRY_MIRRORS", entries.join(","));
    command
}

#[test]
fn a_mirror_from_podmans_file_or_the_variable_serves_the_image_under_its_own_name() {
    let world = World::new();
    let (registry, origin) = (world.registry(), Server::start(|_| response("404 Not Found", "", b"")));
    let (prefix, mirror) = (format!("{}/team", origin.host), &registry.host);
    let name = format!("{prefix}/app:1");
    let check = |mut pull: Command| {
        assert_eq!(ok(&mut pull), name);
        world.assert_has(&name);
        ok(&mut world.cinderbox(&["image", "rm", &name]));
    };
    check(through(world.pull(&name), &prefix, &[&format!("http://{mirror}/")]));
    let conf = format!("[[registry]]\nlocation = '{prefix}'\n[[registry.mirror]]\nlocation = '{mirror}'\n");
    let mut chosen = world.pull(&name);
    chosen.env("CONTAINERS_REGISTRIES_CONF", world.file("chosen.conf", &conf));
    check(chosen);
    world.file("home/.config/containers/registries.conf", conf);
    check(world.pull(&name));
    assert_eq!(origin.count(""), 0);

    world.file("home/.config/containers/registries.conf", "[[registry]]\nlocation = 5");
    world.refuses(&mut world.pull(&name), "registries.conf: line 2", "CINDERBOX_REGISTRY_MIRRORS=none");
    world.refuses(world.pull(&name).env("CINDERBOX_REGISTRY_MIRRORS", "none"), "has no tag 1", "name and tag");
}

#[test]
fn a_mirror_that_fails_in_any_way_is_asked_once_and_passed_over() {
    let world = World::new();
    let registry = world.registry();
    let origin = registry.relay(|_, answer| answer);
    let name = format!("{}/app:1", origin.host);
    let statuses = ["404 Not Found", "429 Too Many Requests", "503 Unavailable", "401 Unauthorized", "200 OK"];
    let broken = statuses.map(|status| Server::start(move |_| response(status, "", b"<html>")));
    let hosts = broken.each_ref().map(|server| &*server.host);
    world.assert_has(&ok(&mut through(world.pull(&name), &origin.host, &hosts)));
    assert_eq!(broken.each_ref().map(|server| server.count("")), [1; 5]);
    ok(&mut through(world.pull(&name), &origin.host, &hosts[..4]));
    assert_eq!(origin.count("GET /v2/app/manifests/"), 1);

    let mut absent = through(world.pull(&format!("{}/app:2", origin.host)), &origin.host, &hosts[2..3]);
    world.refuses(&mut absent, &format!("has no tag 2 in app; mirror {0}: {0} answered 503", hosts[2]), "tag");

    let manifest = world.manifest();
    for part in [&manifest["config"], &manifest["layers"][0]] {
        let digest = part["digest"].as_str().unwrap().to_owned();
        let before = origin.count(&digest);
        let path = digest.clone();
        let corrupt = registry.relay(move |request, mut answer| {
            *answer.last_mut().unwrap() ^= u8::from(request.target().contains(&path));
            answer
        });
        ok(&mut world.cinderbox(&["image", "rm", &name]));
        world.assert_has(&ok(&mut through(world.pull(&name), &origin.host, &[&corrupt.host])));
        assert_eq!((corrupt.count(&digest), origin.count(&digest)), (1, before + 1));
    }
}

#[test]
fn a_busy_mirror_is_waited_for_if_the_origin_is_out_of_reach() {
    let world = World::new();
    let (registry, requests) = (world.registry(), AtomicUsize::new(0));
    let mirror = registry.relay(move |_, answer| match requests.fetch_add(1, Ordering::Relaxed) {
        ..3 => response("429 Too Many Requests", "", b""),
        _ => answer,
    });
    world.assert_has(&ok(&mut through(world.pull("registry.invalid/app:1"), "registry.invalid", &[&mirror.host])));
}

#[test]
fn a_mirror_gets_its_own_login_and_never_the_origins() {
    let world = World::new();
    let registry = with_password(&world);
    let [origin, mirror] = [(); 2].map(|()| registry.relay(|_, answer| answer));
    let name = format!("{}/app:1", origin.host);
    let pulls_with_login_for = |host: &str| {
        world.file("config.json", json!({"auths": {host: {"auth": BASIC}}}).to_string());
        origin.log.lock().unwrap().clear();
        world.assert_has(&ok(&mut through(world.pull(&name), &origin.host, &[&mirror.host])));
        ok(&mut world.cinderbox(&["image", "rm", &name]));
    };
    pulls_with_login_for(&origin.host);
    assert_eq!((mirror.count(""), mirror.count(BASIC)), (1, 0));
    pulls_with_login_for(&mirror.host);
    assert_eq!(origin.count(""), 0);
}

#[test]
fn a_snapshot_is_pushed_to_the_origin_and_pulled_from_the_mirror() {
    let world = snapshots::world();
    let registry = world.registry_with(&[]);
    let [origin, mirror] = [(); 2].map(|()| registry.relay(|_, answer| answer));
    let name = format!("{}/warm", origin.host);
    ok(&mut through(snapshots::push(&world, "one", &name), &origin.host, &[&mirror.host]));
    let requests = origin.count("");
    assert_eq!(mirror.count(""), 0);
    ok(&mut through(snapshots::pull(&world, &name, "a"), &origin.host, &[&mirror.host]));
    assert_eq!(origin.count(""), requests);
}
