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

/// One of a sandbox's own lines in `/metrics`.
#[track_caller]
fn metric_of(server: &Server, Access(id, _): &Access, name: &str) -> f64 {
    let (page, start) =
        (server.call("GET /metrics", Value::Null).text(), format!("cinderbox_sandbox_{name}{{sandbox=\"{id}\"}} "));
    page.lines()
        .find_map(|line| line.strip_prefix(&start)?.parse().ok())
        .unwrap_or_else(|| panic!("no {start}in {page}"))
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
    let mut before = server.on(&running, "GET {}", Value::Null).expect(200);
    assert!(server.end(Signal::TERM).success());
    assert_eq!((served.stored("sandboxes").len(), served.stored("snapshots").len()), (2, 1));
    let stopped = served.0.json(&["inspect", &paused.0]);
    assert!(stopped["state"] == "stopped" && stopped["expires_at"].is_null(), "{stopped}");

    let mut server = served.serve(&["--pool", "base=1"]);
    before["domain"] = server.address.replace("127.0.0.1", "serve-needs-domain.localhost").into();
    assert_eq!(server.on(&running, "GET {}", Value::Null).expect(200), before);
    assert_eq!(server.sh(&running, "echo $KEPT"), "yes\n");
    let usage = |name| metric_of(&server, &paused, name);
    let cpu = usage("cpu_seconds_total");
    assert!(cpu > 0.0 && usage("disk_bytes") > 0.0 && usage("running") + usage("memory_bytes") == 0.0);
    assert_eq!(state(&server, &paused), "paused");
    assert_eq!(server.sh(&paused, "cat note"), "paused\n");
    assert!(usage("cpu_seconds_total") > cpu && usage("running") == 1.0);
    assert!(usage("private_memory_bytes") > 0.0 && usage("memory_bytes") < usage("memory_limit_bytes"));
    let dozing = server.create(json!({ "templateID": "noted", "autoPause": true }));
    server.sh(&dozing, "echo dozing >>note");
    let doomed = Access::of(&server.on(&paused, "POST {}/fork", json!({})).expect(201)[0]["sandbox"]);
    wait_until("the pool is full", || server.metric(r#"pool_ready{template="base"}"#) == 1);
    for sandbox in [&dozing, &doomed] {
        server.on(sandbox, "POST {}/timeout", json!({ "timeout": 3 })).expect(204);
    }
    server.end(Signal::KILL);
    wait_until("one ends with no server", || !served.stored("sandboxes").contains(&doomed.0));
    wait_until("the other stops", || served.0.json(&["inspect", &dozing.0])["state"] == "stopped");

    let server = served.serve(&[]);
    assert_eq!(served.stored("sandboxes").len(), 3);
    assert_eq!([&running, &paused, &dozing, &doomed].map(|it| server.health(it)), [204, 204, 502, 502]);
    server.on(&doomed, "GET {}", Value::Null).expect(404);
    assert_eq!(Access::of(&server.on(&dozing, "POST /v2{}/connect", json!({})).expect(201)), dozing);
    assert_eq!(server.sh(&dozing, "cat note"), "paused\ndozing\n");
    server.call("DELETE /templates/noted", Value::Null).expect(204);
    assert!(served.stored("snapshots").is_empty());
    for sandbox in [&dozing, &running] {
        server.on(sandbox, "POST {}/timeout", json!({ "timeout": 0 })).expect(204);
    }
    wait_until("the server ends one", || !served.stored("sandboxes").contains(&running.0));
    wait_until("it pauses the other", || state(&server, &dozing) == "paused");
}

#[test]
fn no_request_keeps_a_sandbox_beyond_the_maximum_lifetime() {
    let served = Served::new();
    let mut server = served.serve(&["--max-lifetime", "1h"]);
    let details = |sandbox| server.on(sandbox, "GET {}", Value::Null).expect(200);
    let parent = server.create(json!({ "timeout": 3600, "autoPause": true }));
    let (end, longer) = (details(&parent)["endAt"].clone(), json!({ "timeout": 9000 }));
    server.on(&parent, "POST {}/timeout", longer.clone()).expect(204);
    server.on(&parent, "POST {}/refreshes", json!({ "duration": 9000 })).expect(204);
    server.on(&parent, "POST {}/connect", longer.clone()).expect(200);
    let fork = Access::of(&server.on(&parent, "POST {}/fork", longer.clone()).expect(201)[0]["sandbox"]);
    assert_eq!([&details(&parent)["endAt"], &details(&fork)["endAt"]], [&end, &end]);
    server.on(&fork, "POST {}/pause", Value::Null).expect(204);
    assert_eq!(details(&fork)["expiresAt"], end);
    server.on(&fork, "POST {}/connect", longer).expect(201);
    assert_eq!(details(&fork)["endAt"], end);
    // The supervisor gives the server no grace beyond the end.
    let expiry = |name| served.0.json(&["inspect", name])["expires_at"].as_u64().unwrap();
    let record = std::fs::read(served.0.root().join("server/sandboxes").join(&fork.0)).unwrap();
    let created_at = serde_json::from_slice::<Value>(&record).unwrap()["record"]["created_at"].as_u64().unwrap() / 1000;
    assert!(expiry(&fork.0) < created_at + 3610);

    server.on(&fork, "POST {}/pause", Value::Null).expect(204);
    server.end(Signal::KILL);
    served.serve(&["--max-lifetime", "30m"]).end(Signal::KILL);
    assert!(expiry(&parent.0) < created_at + 1810);
    let server = served.serve(&["--max-lifetime", "1ms"]);
    server.on(&fork, "POST {}/connect", json!({})).expect(404);
    assert!(served.stored("sandboxes").is_empty() && served.stored("server/sandboxes").is_empty());
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn the_maximum_lifetime_ends_a_pooled_sandbox_with_no_server_and_does_not_pause_it() {
    let served = Served::new();
    let mut server = served.serve(&["--max-lifetime", "10s", "--pool", "base=1"]);
    let sandbox = server.create(json!({ "autoPause": true }));
    server.end(Signal::KILL);
    wait_until("its supervisor removes it", || !served.stored("sandboxes").contains(&sandbox.0));
    assert!(served.stored("snapshots").is_empty());
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn the_server_follows_the_operators_stop_start_and_rm() {
    let served = Served::new();
    let mut server = served.serve(&[]);
    let sandbox = server.create(json!({ "timeout": 3000 }));
    let operate = |verb| served.0.cinderbox(&[verb, &sandbox.0]).ok();
    server.sh(&sandbox, "echo kept >note");
    operate("stop");
    wait_until("the server finds it paused", || server.metric("guests") == 0);
    assert_eq!(state(&server, &sandbox), "paused");
    assert!(served.0.json(&["inspect", &sandbox.0])["expires_at"].is_null());
    operate("start");
    wait_until("the server finds it running", || server.metric("guests") == 1);
    assert_eq!(server.sh(&sandbox, "cat note"), "kept\n");

    // Its timeout is long past, which must not cost the client its work.
    server.on(&sandbox, "POST {}/pause", Value::Null).expect(204);
    server.end(Signal::KILL);
    operate("start");
    let server = served.serve(&[]);
    assert_eq!(server.sh(&sandbox, "cat note"), "kept\n");
    operate("stop");
    server.on(&sandbox, "POST {}/connect", json!({})).expect(201);
    server.on(&sandbox, "POST {}/pause", Value::Null).expect(204);
    operate("rm");
    server.on(&sandbox, "POST {}/connect", json!({})).refused(404, "not found");
    assert!(served.stored("server/sandboxes").is_empty());
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_resume_takes_a_new_policys_secret_and_audit_log_and_counts_the_cpu_time_so_far() {
    let (served, scratch) = (Served::new(), Scratch::new());
    let server = served.serve(&[]);
    let sandbox = server.create(json!({}));
    server.sh(&sandbox, "python3 -c pass");
    server.on(&sandbox, "POST {}/pause", Value::Null).expect(204);
    drop(server);
    let server = served.serve(&["--policy", &scratch.file("policy", "cpu-time = '1ms'")]);
    server.on(&sandbox, "POST {}/connect", json!({})).refused(409, "CPU time");
    drop(server);

    let (policy, audit) = (scratch.file("policy", "secrets = 'TOKEN@localhost:1'"), scratch.path("audit"));
    let mut command = crate::harness::api::command("cinderbox", served.0.root(), &["--policy", &policy]);
    command.args(["--audit", &audit, "--max-memory", "64G"]).env("TOKEN", "the-real-value");
    let server = Server::start(command);
    server.on(&sandbox, "POST {}/connect", json!({})).expect(201);
    assert!(server.sh(&sandbox, "test -s $SSL_CERT_FILE; echo $TOKEN").starts_with("cinderbox_secret_"));
    assert!(std::fs::read_to_string(audit).unwrap().contains("echo $TOKEN"));
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_sandbox_that_was_paused_as_a_snapshot_resumes_and_is_then_paused_by_a_stop() {
    let served = Served::new();
    let server = served.serve(&[]);
    let sandbox = server.create(json!({}));
    server.sh(&sandbox, "echo kept >note");
    drop(server);
    let record = std::fs::read(served.0.root().join("server/sandboxes").join(&sandbox.0)).unwrap();
    let record: Value = serde_json::from_slice(&record).unwrap();
    served.0.guest(&sandbox.0).save(record["record"]["pause_snapshot"].as_str().unwrap());
    assert!(served.stored("sandboxes").is_empty());

    let server = served.serve(&[]);
    server.on(&sandbox, "POST {}/connect", json!({})).expect(201);
    assert_eq!(server.sh(&sandbox, "cat note"), "kept\n");
    server.on(&sandbox, "POST {}/pause", Value::Null).expect(204);
    assert!(served.stored("snapshots").is_empty());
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
    let traffic = ["sent_bytes_total", "received_bytes_total"].map(|name| metric_of(&server, &open, name));
    assert!(traffic[0] < 3.0 && (3.0..10.0).contains(&traffic[1]), "{traffic:?}");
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
#[ignore = "slow: scripts/soak runs it"]
fn user_has_sudo_only_while_the_policy_says_so() {
    let (served, scratch) = (Served::new(), Scratch::new());
    let generous = ["--policy", &scratch.file("policy", "sudo = true"), "--pool", "base=1"];
    let has_sudo = |server: &Server, sandbox: &Access| server.sh(sandbox, "sudo -n id -un || :") == "root\n";
    let mut server = served.serve(&generous);
    let [running, paused, rebooted] = [(); 3].map(|()| server.create(json!({})));
    assert!(has_sudo(&server, &running) && has_sudo(&server, &paused));
    let fork = &server.on(&running, "POST {}/fork", json!({})).expect(201)[0]["sandbox"];
    let [id, token] = ["sandboxID", "envdAccessToken"].map(|field| fork[field].as_str().unwrap().to_owned());
    assert!(has_sudo(&server, &Access(id, token)));
    server.on(&running, "POST {}/snapshots", json!({ "name": "saved" })).expect(201);
    server.on(&paused, "POST {}/pause", Value::Null).expect(204);
    server.on(&rebooted, "POST {}/pause", json!({ "memory": false })).expect(204);

    server.end(Signal::TERM);
    let mut server = served.serve(&[]);
    assert_eq!(state(&server, &running), "paused");
    for sandbox in [&running, &paused, &rebooted] {
        server.on(sandbox, "POST {}/connect", json!({})).expect(201);
        assert!(!has_sudo(&server, sandbox));
    }
    for template in ["base", "saved"] {
        assert!(!has_sudo(&server, &server.create(json!({ "templateID": template }))), "{template}");
    }
    server.on(&paused, "POST {}/pause", Value::Null).expect(204);

    server.end(Signal::TERM);
    let server = served.serve(&generous[..2]);
    server.on(&paused, "POST {}/connect", json!({})).expect(201);
    assert!(has_sudo(&server, &paused));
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
