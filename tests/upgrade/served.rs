//! What the release's server left behind, through today's server.

use std::io::{Read, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::api::{Access, Reply, Server};
use crate::harness::{Scratch, Served, assert_same_bytes, https, noise, wait_until};
use crate::{assert_keeps, counter, release};

/// A request to a sandbox's commands or files.
fn send(server: &Server, Access(id, token): &Access, route: &str, content_type: &str, body: &[u8]) -> Reply {
    server.send(route, &[("E2b-Sandbox-Id", id), ("X-Access-Token", token), ("Content-Type", content_type)], body)
}

#[track_caller]
fn call(server: &Server, sandbox: &Access, method: &str, message: Value) -> Value {
    send(server, sandbox, &format!("POST /{method}"), "application/json", message.to_string().as_bytes()).expect(200)
}

#[track_caller]
fn upload(server: &Server, sandbox: &Access, path: &str, bytes: &[u8]) {
    send(server, sandbox, &format!("POST /files?path={path}"), "application/octet-stream", bytes).expect(200);
}

#[track_caller]
fn download(server: &Server, sandbox: &Access, path: &str) -> Vec<u8> {
    let reply = send(server, sandbox, &format!("GET /files?path={path}"), "text/plain", b"");
    reply.expect(200);
    reply.body
}

/// The body of a call whose answer is a stream.
fn envelope(message: Value) -> Vec<u8> {
    let message = message.to_string();
    [&[0], &u32::try_from(message.len()).unwrap().to_be_bytes()[..], message.as_bytes()].concat()
}

/// Starts a command that waits for a line of input, and leaves it.
fn start_waiting_command(server: &Server, Access(id, token): &Access) {
    let process = json!({ "cmd": "/bin/bash", "args": ["-c", "read -r line; echo got $line; exit 7"] });
    let body = envelope(json!({ "process": process, "tag": "waiting", "stdin": true }));
    let head = format!(
        "POST /process.Process/Start HTTP/1.1\r\nE2b-Sandbox-Id: {id}\r\nX-Access-Token: {token}\r\n\
         Content-Type: application/connect+json\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    let mut socket = server.connect();
    socket.write_all(&[head.as_bytes(), &body].concat()).unwrap();
    // The answer begins once the command has started.
    socket.read_exact(&mut [0]).unwrap();
}

/// A sandbox of the release's server, with a variable, a file, a counter at 1 and a waiting command.
fn create_used(server: &Server) -> Access {
    let fields = json!({ "timeout": 3000, "metadata": { "job": "7" }, "envVars": { "WORD": "kept" } });
    let sandbox = server.create(fields);
    upload(server, &sandbox, "data", &noise(300_000));
    server.sh(&sandbox, counter::START);
    assert_eq!(server.sh(&sandbox, counter::ASK), "1");
    start_waiting_command(server, &sandbox);
    sandbox
}

/// Asserts that all that [`create_used`] left is there, and that commands and files work.
#[track_caller]
fn assert_whole(server: &Server, sandbox: &Access) {
    assert_eq!(server.sh(sandbox, counter::ASK), "2");
    assert_eq!(server.sh(sandbox, "echo $WORD $(whoami) $PWD"), "kept user /home/user\n");
    assert_same_bytes(&download(server, sandbox, "data"), &noise(300_000));
    upload(server, sandbox, "new/note", b"today");
    assert_eq!(server.sh(sandbox, "cat new/note"), "today");
    let listing = call(server, sandbox, "filesystem.Filesystem/ListDir", json!({ "path": "new", "depth": 1 }));
    assert_keeps(&listing, &json!({ "entries": [{ "name": "note", "owner": "user" }] }));

    let commands = call(server, sandbox, "process.Process/List", json!({}));
    assert_keeps(&commands, &json!({ "processes": [{ "tag": "waiting", "config": { "cmd": "/bin/bash" } }] }));
    let process = json!({ "pid": commands["processes"][0]["pid"] });
    let input = json!({ "process": process, "input": { "stdin": BASE64_STANDARD.encode("it\n") } });
    call(server, sandbox, "process.Process/SendInput", input);
    let body = envelope(json!({ "process": process }));
    let events = send(server, sandbox, "POST /process.Process/Connect", "application/connect+json", &body).text();
    assert!(events.contains(&BASE64_STANDARD.encode("got it\n")) && events.contains(r#""exitCode":7"#), "{events}");
}

/// All but the value of `domain`, which in the release led nowhere.
fn details(server: &Server, sandbox: &Access) -> Value {
    let mut details = server.on(sandbox, "GET {}", Value::Null).expect(200);
    assert!(details.as_object_mut().unwrap().remove("domain").is_some_and(|domain| domain.is_string()));
    details
}

/// Stops the release's server and starts today's, which must take the same key.
#[track_caller]
fn upgrade(mut released: Server, served: &Served, options: &[&str]) -> Server {
    assert!(released.end(Signal::TERM).success());
    let server = served.serve(options);
    assert_eq!(server.key, released.key);
    server
}

#[test]
fn a_paused_sandbox_resumes() {
    let served = Served(release::store());
    let released = release::serve(&served.0, &[]);
    let sandbox = create_used(&released);
    released.on(&sandbox, "POST {}/pause", Value::Null).expect(204);
    let before = details(&released, &sandbox);
    assert_keeps(&before, &json!({ "state": "paused", "metadata": { "job": "7" } }));

    let server = upgrade(released, &served, &[]);
    assert_keeps(&details(&server, &sandbox), &before);
    assert_eq!(Access::of(&server.on(&sandbox, "POST /v2{}/connect", json!({ "timeout": 3000 })).expect(201)), sandbox);
    let headers = [("E2b-Sandbox-Id", &*sandbox.0), ("X-Access-Token", &*sandbox.1), ("E2b-Sandbox-Port", "49999")];
    let refusal = server.send("POST /execute", &headers, br#"{"code":"1"}"#).expect(400);
    assert!(refusal["message"].as_str().unwrap().contains("agent is too old"), "{refusal}");
    assert_whole(&server, &sandbox);
    server.on(&sandbox, "DELETE {}", Value::Null).expect(204);
    assert!(served.0.names(&["ls"]).is_empty() && served.0.names(&["snapshot", "ls"]).is_empty());
}

#[test]
fn a_running_sandbox_goes_on_and_can_be_narrowed_forked_and_paused() {
    let (served, scratch) = (Served(release::store()), Scratch::new());
    let port = https::serve(|mut stream| stream.write_all(b"hi\n").unwrap());
    let policy = ["--policy", &scratch.file("policy", format!("allow = 'host.cinderbox.internal:{port}'"))];
    let released = release::serve(&served.0, &policy);
    let sandbox = create_used(&released);
    let before = details(&released, &sandbox);

    let server = upgrade(released, &served, &policy);
    release::assert_supervises(&served.0, &sandbox.0);
    assert_keeps(&details(&server, &sandbox), &before);
    let fork = Access::of(&server.on(&sandbox, "POST {}/fork", json!({ "timeout": 3000 })).expect(201)[0]["sandbox"]);
    assert_whole(&server, &sandbox);
    assert_whole(&server, &fork);

    // The release's supervisor has to carry out both of these changes.
    let expiry = || served.0.json(&["inspect", &sandbox.0])["expires_at"].as_u64().unwrap();
    let earlier = expiry();
    server.on(&sandbox, "POST {}/timeout", json!({ "timeout": 6000 })).expect(204);
    assert!(expiry() >= earlier + 3000);
    let connect = format!("cat </dev/tcp/host.cinderbox.internal/{port} || echo denied");
    assert_eq!(server.sh(&sandbox, &connect), "hi\n");
    server.on(&sandbox, "PUT {}/network", json!({ "allow_internet_access": false })).expect(204);
    assert_eq!(server.sh(&sandbox, &connect), "denied\n");

    server.on(&sandbox, "POST {}/pause", Value::Null).expect(204);
    server.on(&sandbox, "POST /v2{}/connect", json!({})).expect(201);
    assert_eq!(server.sh(&sandbox, counter::ASK), "3");
}

#[test]
fn running_sandboxes_pause_at_their_timeouts_with_and_without_a_server() {
    let served = Served(release::store());
    let released = release::serve(&served.0, &[]);
    let sandboxes = [(); 2].map(|()| released.create(json!({ "timeout": 3000, "autoPause": true })));
    sandboxes.iter().for_each(|sandbox| upload(&released, sandbox, "note", b"kept"));

    let mut server = upgrade(released, &served, &[]);
    sandboxes.iter().for_each(|sandbox| release::assert_supervises(&served.0, &sandbox.0));
    server.on(&sandboxes[0], "POST {}/timeout", json!({ "timeout": 0 })).expect(204);
    wait_until("the server pauses one", || details(&server, &sandboxes[0])["state"] == "paused");
    server.on(&sandboxes[1], "POST {}/timeout", json!({ "timeout": 3 })).expect(204);
    server.end(Signal::KILL);
    wait_until("its supervisor pauses the other", || served.stored("sandboxes").is_empty());

    let server = served.serve(&[]);
    for sandbox in &sandboxes {
        server.on(sandbox, "POST /v2{}/connect", json!({})).expect(201);
        assert_eq!(download(&server, sandbox, "note"), b"kept");
    }
    assert!(served.stored("snapshots").is_empty());
}

#[test]
fn a_clients_snapshot_starts_sandboxes_and_is_still_the_clients() {
    let served = Served(release::store());
    let released = release::serve(&served.0, &[]);
    let original = create_used(&released);
    released.on(&original, "POST {}/snapshots", json!({ "name": "used" })).expect(201);
    released.on(&original, "DELETE {}", Value::Null).expect(204);
    let before = released.call("GET /snapshots", Value::Null).expect(200);

    let server = upgrade(released, &served, &[]);
    assert_keeps(&server.call("GET /snapshots", Value::Null).expect(200), &before);
    assert_whole(&server, &server.create(json!({ "templateID": "used", "timeout": 3000 })));
    server.call("DELETE /templates/used", Value::Null).expect(204);
    assert!(served.0.names(&["snapshot", "ls"]).is_empty());
}
