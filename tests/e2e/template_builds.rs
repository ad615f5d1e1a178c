//! Clients' template builds, where a test needs a server of its own. `tests/clients/test_templates.py` has the rest.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::api::Server;
use crate::harness::{Home, Scratch, Served, wait_until};
use crate::oci::{self, Layer, response};

const HASH: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

/// A store with the image `small`, which is BusyBox.
fn small_store() -> (Served, Scratch) {
    let (served, scratch) = (Served(Home::without_templates()), Scratch::new());
    scratch.sh("mkdir -p root/bin; cd root/bin; cp $(type -P busybox) .
        for name in sh cat id pidof sleep touch; do ln -s busybox $name; done
        printf '#!/bin/sh\\nexec sh \"$@\"\\n' >bash; chmod +x bash");
    served.0.cinderbox(&["image", "import", &scratch.path("root"), "small"]).ok();
    (served, scratch)
}

/// Uploads `tar` under [`HASH`], starts the build, and returns the route of its status.
fn start(server: &Server, name: &str, tar: Option<&[u8]>, recipe: Value) -> String {
    let build = server.call("POST /v3/templates", json!({ "name": name, "memoryMB": 128 })).expect(202);
    let [template, build] = ["templateID", "buildID"].map(|field| build[field].as_str().unwrap());
    if let Some(tar) = tar {
        let headers = [("X-API-Key", &*server.key), ("Host", &server.address)];
        let link = server.send(&format!("GET /templates/{template}/files/{HASH}"), &headers, b"").expect(201);
        let path = link["url"].as_str().unwrap().strip_prefix(&format!("http://{}", server.address)).unwrap();
        server.send(&format!("PUT {path}"), &[], tar).expect(200);
    }
    server.call(&format!("POST /v2/templates/{template}/builds/{build}"), recipe).expect(202);
    format!("GET /templates/{template}/builds/{build}/status")
}

/// `ready`, or the step and the reason of the failure.
fn outcome(server: &Server, route: &str) -> String {
    let mut status = Value::Null;
    wait_until("the build ends", || {
        std::thread::sleep(Duration::from_millis(100));
        status = server.call(route, Value::Null).expect(200);
        status["status"] != "building"
    });
    match status["reason"]["message"].as_str() {
        Some(message) => format!("{}: {message}", status["reason"]["step"].as_str().unwrap_or_default()),
        None => status["status"].as_str().unwrap().into(),
    }
}

fn wait_for_line(server: &Server, route: &str, line: &str) {
    wait_until(line, || server.call(route, Value::Null).text().contains(line));
}

fn running(script: &str) -> Value {
    json!({ "fromImage": "small", "steps": [{ "type": "RUN", "args": [script] }] })
}

fn copying() -> Value {
    json!({ "fromImage": "small", "steps": [{ "type": "COPY", "args": ["file", "file"], "filesHash": HASH }] })
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_built_template_outlives_its_server_and_an_unfinished_build_leaves_nothing() {
    let (served, _scratch) = small_store();
    let (mut server, images) = (served.serve(&[]), served.stored("tags"));
    let mut recipe = copying();
    recipe["steps"].as_array_mut().unwrap().push(json!({ "type": "RUN", "args": ["id -un >>file"] }));
    (recipe["startCmd"], recipe["readyCmd"]) = ("sleep 1000".into(), "pidof sleep".into());
    let tar = Layer::new().file("file", "copied\n").bytes();
    assert_eq!(outcome(&server, &start(&server, "mine", Some(&tar), recipe.clone())), "ready");
    let snapshots = served.stored("snapshots");

    recipe["readyCmd"] = "echo $((6 * 7))-not-yet; false".into();
    let unfinished = start(&server, "mine", None, recipe);
    wait_for_line(&server, &unfinished, "42-not-yet");
    server.end(Signal::KILL);
    let server = served.serve(&[]);
    assert!(outcome(&server, &unfinished).contains("the server stopped"));
    wait_until("the build's sandbox is gone", || served.stored("sandboxes").is_empty());
    assert_eq!((served.stored("tags"), served.stored("snapshots")), (images, snapshots));

    let sandbox = server.create(json!({ "templateID": "mine" }));
    assert_eq!(server.sh(&sandbox, "pidof sleep >/dev/null; cat file"), "copied\nuser\n");
    server.call("DELETE /templates/mine", Value::Null).expect(204);
    assert!(["snapshots", "server/templates", "server/leftovers"].iter().all(|it| served.stored(it).is_empty()));
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn only_the_policys_base_images_reach_a_registry() {
    let (served, scratch) = small_store();
    let registry = oci::Registry::start(&scratch.path("registry"), &[]);
    let layout = oci::Layout(scratch.path("layout"));
    layout.add("1", [Layer::new().file("pulled", "")], &[]);
    layout.copy("1", &format!("docker://{}/listed/a:1", registry.host), &[]);
    let other = oci::Server::start(|_| response("404 Not Found", "", b""));
    let policy = scratch.file("policy.toml", format!("base-images = ['{}/listed/*']", registry.host));
    let server = served.serve(&["--policy", &policy]);
    let from = |image: String| outcome(&server, &start(&server, "mine", None, json!({ "fromImage": image })));

    assert_eq!(from(format!("{}/listed/a:1", registry.host)), "ready");
    assert!(from(format!("{}/listed/b", registry.host)).contains("its registry does not have it"));
    for image in [format!("{}/unlisted/a", registry.host), format!("{}/listed/a:1", other.host)] {
        assert!(from(image).contains("list it under `base-images`"));
    }
    assert_eq!(other.count(""), 0);
    drop(server);

    let server = served.serve(&["--policy", &policy, "--max-build-disk", "4K"]);
    let next = json!({ "fromImage": format!("{}/listed/b", registry.host) });
    assert!(outcome(&server, &start(&server, "other", None, next)).contains("pulled have reached"));
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn builds_take_turns_and_end_when_deleted_or_overdue() {
    let (served, _scratch) = small_store();
    let server = served.serve(&["--max-builds", "1"]);
    let first = start(&server, "first", None, running("echo $((6 * 7))-begun; sleep 1000"));
    wait_for_line(&server, &first, "42-begun");
    let second = start(&server, "second", None, running("true"));
    wait_for_line(&server, &second, "waiting for other builds");
    server.call("DELETE /templates/first", Value::Null).expect(204);
    assert_eq!(outcome(&server, &second), "ready");
    drop(server);

    let server = served.serve(&["--max-build-time", "3s"]);
    assert!(outcome(&server, &start(&server, "third", None, running("sleep 1000"))).contains("--max-build-time"));
    assert_eq!((served.stored("snapshots").len(), served.stored("server/leftovers").len()), (1, 0));
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_hash_is_only_a_name_and_the_disk_has_caps() {
    let (served, _scratch) = small_store();
    let server = served.serve(&[]);
    let copy = |server: &Server, tar: &[u8]| outcome(server, &start(server, "mine", Some(tar), copying()));
    for contents in ["one", "two"] {
        assert_eq!(copy(&server, &Layer::new().file("file", contents).bytes()), "ready");
        assert_eq!(server.sh(&server.create(json!({ "templateID": "mine" })), "cat file"), contents);
    }
    assert!(copy(&server, &[7; 2000]).starts_with("1: cannot copy the upload"));
    drop(server);

    let server = served.serve(&["--max-build-disk", "2M"]);
    assert!(copy(&server, &Layer::new().file("file", "three").bytes()).contains("--max-build-disk of 2M"));
    let flood = running("busybox head -c 3000000 /dev/urandom >big");
    assert!(outcome(&server, &start(&server, "mine", None, flood)).starts_with("1: the steps have added more than 2M"));
    let cached = served.stored("build-cache").into_iter().map(|entry| format!("build-cache/{entry}/layer"));
    assert!(cached.map(|layer| served.0.root().join(layer).metadata().unwrap().len()).sum::<u64>() < 2 << 20);
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_build_from_a_snapshot_has_its_files_and_variables() {
    let (served, _scratch) = small_store();
    let server = served.serve(&[]);
    let sandbox = server.create(json!({ "templateID": "small", "memoryMB": 128, "envVars": { "KEPT": "yes" } }));
    server.sh(&sandbox, "echo saved >/file");
    server.on(&sandbox, "POST {}/snapshots", json!({ "name": "saved" })).expect(201);
    server.call("POST /v3/templates", json!({ "name": "saved" })).refused(409, "snapshot");
    let recipe = json!({ "fromTemplate": "saved", "steps": [{ "type": "RUN", "args": ["echo $KEPT >>/file"] }] });
    assert_eq!(outcome(&server, &start(&server, "mine", None, recipe)), "ready");
    assert_eq!(server.sh(&server.create(json!({ "templateID": "mine" })), "cat /file"), "saved\nyes\n");
    assert_eq!(served.stored("tags"), ["default", "small"]);
}
