//! `serve`, through a plain HTTP client. What needs no guest is in `cli/tests/serve.rs`.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::thread;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::api::{Access, Reply, Server};
use crate::harness::{Scratch, Served, wait_until};

fn state(server: &Server, sandbox: &Access) -> Value {
    server.on(sandbox, "GET {}", Value::Null).expect(200)["state"].clone()
}

#[test]
fn pooled_sandboxes_are_fresh_apart_and_capped() {
    let served = Served::new();
    let operators = served.0.create(&[]);
    let server = served.serve(&["--pool", "base=2", "--max-sandboxes", "3"]);
    let pooled = served.stored("server/sandboxes");
    assert_eq!(server.health(&Access(pooled[0].clone(), String::new())), 502);
    let [one, other] = ["1", "2"].map(|value| server.create(json!({ "envVars": { "N": value } })));
    assert!(pooled.contains(&one.0) && pooled.contains(&other.0) && server.metric("pool_claims_total") == 2);

    let script = "test ! -e mark; touch mark; echo $N $(id -un) $PWD $HOSTNAME; od -An -N16 -tx8 /dev/urandom";
    let outputs = [&one, &other].map(|sandbox| server.sh(sandbox, script));
    assert!(outputs[1].starts_with(&format!("2 user /home/user {}\n", other.0)), "{outputs:?}");
    assert_ne!(outputs[0].lines().last(), outputs[1].lines().last());
    let sample = &server.on(&one, "GET {}/metrics", Value::Null).expect(200)[0];
    assert!(sample["memUsed"].as_u64() < sample["memTotal"].as_u64() && sample["diskUsed"].is_u64(), "{sample}");

    for token in [&other.1, &server.key, ""] {
        let stranger = Access(one.0.clone(), token.into());
        assert_eq!([server.health(&stranger), server.try_sh(&stranger, "true").status], [401, 401]);
    }
    server.send("GET /sandboxes", &[("X-API-Key", &one.1)], b"").expect(401);
    server.call(&format!("DELETE /sandboxes/{}", operators.name), Value::Null).expect(404);
    operators.sh("true");

    // One place is left, and the pool gives it up to a template of which it has none.
    let racers = [(); 4].map(|()| || server.try_create(json!({ "templateID": "default" })).status);
    let mut statuses = thread::scope(|scope| racers.map(|racer| scope.spawn(racer)).map(|it| it.join().unwrap()));
    statuses.sort_unstable();
    assert_eq!(statuses, [201, 429, 429, 429]);
    server.on(&one, "POST {}/fork", json!({})).refused(429, "at most 3 sandboxes");

    assert_eq!(server.health(&one), 204);
    server.on(&one, "DELETE {}", Value::Null).expect(204);
    assert_eq!(server.health(&one), 502);
    wait_until("the pool refills", || server.metric(r#"pool_ready{template="base"}"#) == 1);
    drop(served.0.guest(&other.0));
    wait_until("the server gives up a sandbox that has gone", || server.metric(r#"sandboxes{state="running"}"#) == 1);
    assert!(![&one.1, &other.1, &server.key].iter().any(|secret| server.log().contains(*secret)));
}

#[test]
fn a_new_server_finds_what_a_stopped_or_killed_one_left() {
    let served = Served::new();
    let mut server = served.serve(&["--pool", "base=1"]);
    let fields = json!({ "timeout": 3000, "metadata": { "job": "7" }, "envVars": { "KEPT": "yes" } });
    let [running, paused] = [fields, json!({ "autoResume": { "enabled": true } })].map(|it| server.create(it));
    server.sh(&paused, "echo paused >note");
    server.on(&paused, "POST {}/snapshots", json!({ "name": "base" })).refused(409, "operator's");
    for _ in 0..2 {
        server.on(&paused, "POST {}/snapshots", json!({ "name": "noted" })).expect(201);
    }
    server.on(&paused, "POST {}/pause", Value::Null).expect(204);
    let before = server.on(&running, "GET {}", Value::Null).expect(200);
    assert!(server.end(Signal::TERM).success());
    assert_eq!((served.stored("sandboxes"), served.stored("snapshots").len()), (vec![running.0.clone()], 2));

    let mut server = served.serve(&["--pool", "base=1"]);
    assert_eq!(server.on(&running, "GET {}", Value::Null).expect(200), before);
    assert_eq!(server.sh(&running, "echo $KEPT"), "yes\n");
    assert_eq!(state(&server, &paused), "paused");
    assert_eq!(server.sh(&paused, "cat note"), "paused\n");
    let dozing = server.create(json!({ "templateID": "noted", "autoPause": true }));
    server.sh(&dozing, "echo dozing >>note");
    let doomed = Access::of(&server.on(&paused, "POST {}/fork", json!({})).expect(201)[0]["sandbox"]);
    wait_until("the pool is full", || server.metric(r#"pool_ready{template="base"}"#) == 1);
    for sandbox in [&dozing, &doomed] {
        server.on(sandbox, "POST {}/timeout", json!({ "timeout": 3 })).expect(204);
    }
    server.end(Signal::KILL);
    wait_until("two time out with no server", || served.stored("sandboxes").len() == 3);

    let server = served.serve(&[]);
    assert_eq!(served.stored("sandboxes").len(), 2);
    assert_eq!([&running, &paused, &dozing, &doomed].map(|it| server.health(it)), [204, 204, 502, 502]);
    server.on(&doomed, "GET {}", Value::Null).expect(404);
    assert_eq!(Access::of(&server.on(&dozing, "POST /v2{}/connect", json!({})).expect(201)), dozing);
    assert_eq!(server.sh(&dozing, "cat note"), "paused\ndozing\n");
    server.call("DELETE /templates/noted", Value::Null).expect(204);
    assert!(served.stored("snapshots").is_empty());
    for sandbox in [&dozing, &running] {
        server.on(sandbox, "POST {}/timeout", json!({ "timeout": 0 })).expect(204);
    }
    wait_until("the server ends both", || served.stored("sandboxes") == [paused.0.clone()]);
    assert_eq!(state(&server, &dozing), "paused");
}

#[test]
fn no_request_gets_more_than_the_policy_even_after_it_changes() {
    let (served, scratch) = (Served::new(), Scratch::new());
    let sites = [(); 2].map(|()| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        thread::spawn(move || listener.incoming().try_for_each(|it| std::io::Write::write_all(&mut it?, b"hi\n")));
        port
    });
    let serve = |port: u16, options: &[&str]| {
        let policy = scratch.file("policy", format!("allow = 'host.cinderbox.internal:{port}'\npids = 77"));
        served.serve(&[&["--policy", &policy], options].concat())
    };
    let reached = |server: &Server, sandbox: &Access| {
        sites.map(|port| server.sh(sandbox, &format!("cat </dev/tcp/host.cinderbox.internal/{port} || :")) == "hi\n")
    };
    let mut server = serve(sites[0], &["--pool", "base=2"]);
    let [open, closed] = [json!({}), json!({ "allow_internet_access": false })].map(|it| server.create(it));
    assert_eq!([reached(&server, &open), reached(&server, &closed)], [[true, false], [false, false]]);
    assert_eq!(served.0.json(&["inspect", &open.0])["pids"], 77);
    let only_the_host = json!({ "allowOut": ["host.cinderbox.internal"], "denyOut": ["0.0.0.0/0"] });
    server.on(&closed, "PUT {}/network", only_the_host).expect(204);
    server.on(&closed, "PUT {}/network", json!({ "denyOut": ["127.0.0.1"] })).refused(501, "not supported");
    assert_eq!(reached(&server, &closed), [true, false]);

    server.end(Signal::TERM);
    assert_eq!(reached(&serve(sites[1], &[]), &open), [false, true]);
    let server = served.serve(&["--policy", &scratch.file("policy", "timeout = '1s'")]);
    assert!(server.try_sh(&open, "sleep 100").text().contains("signal: killed"));
}

#[test]
fn the_operators_secret_goes_only_with_its_host() {
    let (served, scratch) = (Served::new(), Scratch::new());
    let policy = scratch.file("policy", "secrets = 'TOKEN@localhost:1'");
    let mut command = crate::harness::api::command("cinderbox", served.0.root(), &["--policy", &policy]);
    command.args(["--pool", "base=1", "--max-memory", "64G"]).env("TOKEN", "the-real-value");
    let mut server = Server::start(command);
    let [closed, open] = [json!({ "allow_internet_access": false }), json!({})].map(|it| server.create(it));
    assert!(server.sh(&open, "echo $TOKEN").starts_with("cinderbox_secret_"));
    assert_eq!(server.sh(&closed, "echo $TOKEN"), "\n");
    server.on(&open, "PUT {}/network", json!({ "allow_internet_access": false })).refused(501, "not supported");

    server.end(Signal::TERM);
    let server = served.serve(&[]);
    assert_eq!([state(&server, &open), state(&server, &closed)], ["paused", "running"]);
    server.on(&open, "POST {}/connect", json!({})).expect(201);
    assert_eq!(server.sh(&open, "echo $TOKEN"), "\n");
}

#[test]
fn clients_that_stall_and_vanish_leave_nothing_in_the_server() {
    let served = Served::new();
    let server = served.serve(&[]);
    let sandbox = server.create(json!({}));
    server.sh(&sandbox, "truncate -s 1G big");
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", server.child.id())).unwrap().count();
    wait_until("the first clients are gone", || server.metric("connections") == 1);
    let before = descriptors();

    let begin = |route: &str, content_type: &str, body: &[u8], len: usize| {
        let (mut socket, Access(id, token)) = (server.connect(), &sandbox);
        let access = format!("E2b-Sandbox-Id: {id}\r\nX-Access-Token: {token}");
        write!(socket, "{route} HTTP/1.1\r\n{access}\r\nContent-Type: {content_type}\r\n").unwrap();
        write!(socket, "Content-Length: {len}\r\n\r\n").and_then(|()| socket.write_all(body)).unwrap();
        socket
    };
    let stream = |method: &str, message: Value| {
        let message = message.to_string();
        let body = [&[0, 0, 0, 0, message.len().try_into().unwrap()], message.as_bytes()].concat();
        begin(&format!("POST /{method}"), "application/connect+json", &body, body.len())
    };
    let start = json!({ "process": { "cmd": "head", "args": ["-c1G", "/dev/zero"] }, "tag": "flood" });
    let answered = |mut socket: std::net::TcpStream| {
        socket.read_exact(&mut [0]).unwrap();
        socket
    };
    let clients = [
        answered(stream("process.Process/Start", start)),
        answered(stream("process.Process/Connect", json!({ "process": { "tag": "flood" } }))),
        answered(stream("process.Process/Start", json!({ "process": { "cmd": "cat" } }))),
        answered(stream("filesystem.Filesystem/WatchDir", json!({ "path": "/etc" }))),
        answered(begin("GET /files?path=big", "text/plain", b"", 0)),
        begin("POST /files?path=new/part", "application/octet-stream", b"some", 1000),
    ];
    server.sh(&sandbox, "until test -d new; do sleep 0.1; done");
    assert!(descriptors() + 1 >= before + 2 * clients.len(), "each holds a connection to the guest");
    drop(clients);
    wait_until("their descriptors are closed", || descriptors() <= before);
    assert_eq!(server.sh(&sandbox, "ls -A new"), "");

    // The server asks for a body when it is ready to hold it.
    let large_call = |header: &str| {
        let content_type = format!("application/json\r\nExpect: 100-continue{header}");
        let socket = begin("POST /process.Process/List", &content_type, b"", 1 << 20);
        (Reply::read(&socket).status, socket)
    };
    let held = [(); 8].map(|()| large_call(""));
    assert!(held.iter().all(|(status, _)| *status == 100));
    assert_eq!(large_call("\r\nConnect-Timeout-Ms: 100").0, 504);
    server.sh(&sandbox, "true");
    server.on(&sandbox, "DELETE {}", Value::Null).expect(204);
}
