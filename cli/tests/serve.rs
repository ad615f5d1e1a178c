//! What `serve` does without a guest. Its store has no image, so none can start.

#[allow(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../../tests/fixtures/api.rs"]
mod api;

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use api::{Access, Reply, Server, exchange};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

/// Later versions must read this.
const RECORD_OF_VERSION_1: &str = r#"{"version":1,"record":{"token":"token-N","template":"base",
    "machine":{"cpus":1,"memory":536870912,"disk":4294967296},"defaults":{"env":{"A":"b"},"user":"user","workdir":null},
    "metadata":{"n":"N","a key":"1+1 %"},"network":{"internet":false,"allow_out":[],"deny_out":[]},
    "started_at":100N,"end_at":2000,"auto_pause":true,"auto_resume":false,"retention":null,
    "pause_snapshot":"paused-N","idempotency":null}}"#;

struct Place(TempDir);

impl Place {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn file(&self, name: &str, contents: &str) -> String {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path.to_str().unwrap().into()
    }

    fn command(&self, options: &[&str]) -> Command {
        api::command(env!("CARGO_BIN_EXE_cinderbox"), &self.0.path().join("store"), options)
    }

    fn serve(&self, options: &[&str]) -> Server {
        Server::start(self.command(options))
    }

    #[track_caller]
    fn refuses(&self, options: &[&str], words: &str) {
        let output = self.command(options).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(125) && said.contains(words), "{said}");
    }
}

#[test]
fn the_key_is_made_once_guards_all_but_health_and_stays_out_of_the_log() {
    let place = Place::new();
    let mut server = place.serve(&[]);
    let (key, digits) = (server.key.clone(), server.key.strip_prefix("e2b_").unwrap());
    assert!(digits.len() == 40 && digits.bytes().all(|byte| byte.is_ascii_hexdigit()), "{key}");
    assert_eq!(place.0.path().join("store/server/key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    server.send("GET /health", &[], b"").expect(200);
    for route in ["GET /v2/sandboxes", "POST /sandboxes", "DELETE /sandboxes/x", "GET /metrics", "GET /volumes"] {
        server.send(route, &[], b"").refused(401, "X-API-Key");
        for wrong in ["", &key[..43], &format!("{key}0")] {
            server.send(route, &[("X-API-Key", wrong)], b"").refused(401, "X-API-Key");
        }
    }
    server.send("GET /metrics", &[("Authorization", &format!("Bearer {key}"))], b"").expect(200);
    server.call(&format!("GET /v2/sandboxes?metadata=key%3D{key}"), Value::Null).expect(200);
    assert_eq!(server.metric(r#"requests_total{api="control",status="401"}"#), 16);
    place.refuses(&[], "another server is using");

    assert!(server.end(Signal::TERM).success());
    let log = server.log();
    let events: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!log.contains(&key[..43]) && events.last().unwrap()["event"] == "stopped", "{log}");
    assert_eq!(place.serve(&[]).key, key);

    let mut command = place.command(&[]);
    command.env("CINDERBOX_API_KEY", "the-operators-own-key");
    let server = Server::start(command);
    server.call("GET /sandboxes", Value::Null).expect(401);
    server.send("GET /sandboxes", &[("X-API-Key", "the-operators-own-key")], b"").expect(200);
}

#[test]
fn a_server_that_cannot_keep_its_options_does_not_start() {
    let place = Place::new();
    place.refuses(&["--policy", &place.file("policy", "workspace = '.'")], "cannot have a workspace");
    place.refuses(&["--policy", &place.file("policy", "ports = [80]")], "cannot have ports");
    place.refuses(&["--pool", "absent=1"], "the template absent was not found");
    place.refuses(&["--pool", "base"], "such as base=4");
    place.refuses(&["--pool", "base=3", "--max-memory", "1G"], "the pools need 3 sandboxes");
    let empty = place.file("empty", "");
    place.refuses(&["--tls-cert", &empty, "--tls-key", &empty], "has no certificate");
    place.file("store/server/key", "\n");
    place.refuses(&[], "is empty");
}

#[test]
fn requests_that_cannot_be_met_say_why() {
    let place = Place::new();
    let server = place.serve(&["--policy", &place.file("policy", "memory = '1G'\ncpus = 2"), "--max-memory", "256M"]);
    for (fields, status, words) in [
        (json!({ "templateID": "localhost:1/none" }), 404, "neither an image nor a snapshot"),
        (json!({ "templateID": "../server" }), 404, "neither an image nor a snapshot"),
        (json!({ "timeout": -1 }), 400, "not valid"),
        (json!({ "envVars": { "A=B": "" } }), 400, "A=B"),
        (json!({ "memoryMB": 1025 }), 400, "at most 1G of memory"),
        (json!({ "cpuCount": 3 }), 400, "at most 2 vCPUs"),
        (json!({ "secure": true, "mcp": null, "volumeMounts": [] }), 429, "256M of memory"),
        (json!({ "volumeMounts": [{}] }), 501, "volumeMounts is not supported"),
        (json!({ "autoPause": true, "autoPauseMemory": false, "autoResume": { "enabled": true } }), 400, "autoResume"),
        (json!({ "network": { "denyOut": ["127.0.0.2"] } }), 501, "not supported"),
        (json!({ "network": { "dnsServers": ["127.0.0.2"] } }), 501, "not supported"),
        (json!({ "network": { "maskRequestHost": "a\r\nb: c" } }), 400, "maskRequestHost must be a host"),
        (json!({ "network": { "httpsPorts": [49983] } }), 400, "httpsPorts"),
        (json!({ "network": { "allowPublicTraffic": true, "exposeLocalhostPorts": false } }), 429, "256M of memory"),
    ] {
        server.try_create(fields).refused(status, words);
    }
    server.call("POST /volumes", json!({})).refused(501, "not supported");
    server.call("DELETE /sandboxes/absent", Value::Null).refused(404, "not found");
    server.send("GET /health", &[("E2b-Sandbox-Id", "absent")], b"").refused(502, "was not found");
    server.send("GET /files?signature=x", &[], b"").refused(401, "the signature is not");
    server.send("GET /", &[("Host", "a"), ("Host", "b")], b"").refused(400, "one host");
}

#[test]
fn a_port_needs_a_domain_and_those_of_the_first_release_need_the_token_too() {
    let place = Place::new();
    place.refuses(&["--domain", "https://a.test"], "with no scheme");
    place.file("store/server/sandboxes/i1", &RECORD_OF_VERSION_1.replace('N', "1"));
    place.file("store/snapshots/paused-1/state", "damaged");
    let info = |server: &Server, field: &str| {
        server.call("GET /sandboxes/i1", Value::Null).expect(200)[field].as_str().unwrap().to_owned()
    };
    let server = place.serve(&[]);
    let (host, token) = (format!("80-i1.{}", info(&server, "domain")), info(&server, "trafficAccessToken"));
    assert_eq!(host, format!("80-i1.serve-needs-domain.{}", server.address.replace("127.0.0.1", "localhost")));
    server.send("GET /", &[("Host", &host)], b"").refused(501, "--domain");
    server.send("GET /", &[("E2b-Sandbox-Id", "i1"), ("E2b-Sandbox-Port", "80")], b"").refused(501, "--domain");
    drop(server);

    let (server, host) = (place.serve(&["--domain", "a.test:8443"]), ("Host", "80-i1.a.test:8443"));
    assert_eq!(info(&server, "domain"), "a.test:8443");
    server.send("GET /", &[host], b"").refused(403, "E2B-Traffic-Access-Token");
    server.send("GET /", &[host, ("E2B-Traffic-Access-Token", &token)], b"").refused(502, "was not found");
    server.call("PUT /sandboxes/i1/network", json!({ "allowPublicTraffic": true })).refused(501, "changing");
    assert!(!server.log().contains(&token));
}

#[test]
fn large_requests_surplus_connections_and_silent_strangers_are_turned_away() {
    let place = Place::new();
    let server = place.serve(&["--max-connections", "3"]);
    let (mut known, mut large, mut silent) = (server.connect(), server.connect(), server.connect());
    let mut list = || exchange(&mut known, "GET /sandboxes", &[("X-API-Key", &server.key)], b"").expect(200);
    list();
    Reply::read(server.connect()).refused(429, "too many connections");
    write!(large, "POST /sandboxes HTTP/1.1\r\nX-API-Key: {}\r\nContent-Length: 9999999\r\n\r\n", server.key).unwrap();
    Reply::read(large).refused(413, "over");
    silent.write_all(b"GET /hea").unwrap();
    assert_eq!(silent.read(&mut [0]).unwrap(), 0);
    list();
}

#[test]
fn a_reply_before_the_body_keeps_the_connection_or_says_that_it_ends() {
    let place = Place::new();
    let server = place.serve(&[]);
    let mut kept = server.connect();
    let mut reply_to = |route: &str, framing: &str, late_body: &str| {
        write!(kept, "{route} HTTP/1.1\r\nX-API-Key: {}\r\n{framing}\r\n\r\n", server.key).unwrap();
        thread::sleep(Duration::from_millis(20));
        kept.write_all(late_body.as_bytes()).unwrap();
        let reply = Reply::read(&mut kept);
        assert_eq!(reply.header("connection"), None, "{route} {framing}");
        reply.status
    };
    for (framing, body) in [("Content-Length: 2", "{}"), ("Transfer-Encoding: chunked", "2\r\n{}\r\n0\r\n\r\n")] {
        let routes = ["POST /no-such-route", "GET /sandboxes", "GET /health"];
        assert_eq!(routes.map(|route| reply_to(route, framing, body)), [501, 200, 200]);
    }
    let broken = format!("1.1\r\nX-API-Key: {}\r\nTransfer-Encoding: chunked\r\n\r\nno size", server.key);
    for (status, rest) in [
        (401, "1.1\r\nContent-Length: 2"),
        (401, "1.1\r\nContent-Length: 99999"),
        (401, "1.1\r\nContent-Length: 2\r\nExpect: 100-continue"),
        (401, "1.0\r\nContent-Length: 99999\r\nConnection: keep-alive"),
        (400, &broken),
    ] {
        let mut socket = server.connect();
        socket.write_all(format!("POST /sandboxes HTTP/{rest}\r\n\r\n").as_bytes()).unwrap();
        let reply = Reply::read(socket);
        assert_eq!((reply.status, reply.header("connection")), (status, Some("close")), "{rest}");
    }
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn clients_that_trickle_a_request_or_read_no_reply_are_cut_off() {
    let place = Place::new();
    let server = place.serve(&[]);
    let key = format!("X-API-Key: {}\r\n", server.key);
    let polls = || (0..1000).inspect(|_| thread::sleep(Duration::from_millis(200)));
    let trickle = |beginning: &str| {
        let mut socket = server.connect();
        socket.write_all(beginning.as_bytes()).unwrap();
        assert!(polls().any(|_| socket.write_all(b" ").is_err()), "{beginning}");
    };
    let mut deaf = server.connect();
    deaf.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| trickle("GET /health HTTP/1.1\r\nEndless: a"));
        scope.spawn(|| trickle(&format!("POST /sandboxes HTTP/1.1\r\n{key}Content-Length: 9999\r\n\r\n")));
        while deaf.write_all(format!("GET /metrics HTTP/1.1\r\n{key}\r\n").as_bytes()).is_ok() {}
    });
    assert!(polls().any(|_| server.metric("connections") == 1), "the client that reads nothing is still there");
    assert_eq!(server.metric(r#"requests_total{api="control",status="408"}"#), 1);
}

#[test]
fn with_a_certificate_it_speaks_only_tls_and_takes_a_renewed_one() {
    let place = Place::new();
    let [own, renewed] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    let pem = |label: &str, der: &[u8]| {
        let text =
            format!("\u{feff}-----BEGIN {label}-----\r\n{}\r\n-----END {label}-----\r\n", BASE64_STANDARD.encode(der));
        place.file(label, &text)
    };
    let (chain, key) = (pem("CERTIFICATE", own.cert.der()), pem("PRIVATE KEY", &own.signing_key.serialize_der()));
    let server = place.serve(&["--tls-cert", &chain, "--tls-key", &key]);
    let assert_serves = |certificate: &rcgen::Certificate| {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(certificate.der().clone()).unwrap();
        #[allow(deprecated, reason = "it lacks only post-quantum key exchange")]
        let config = rustls::ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
        let client = rustls::ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap()).unwrap();
        let mut stream = rustls::StreamOwned::new(client, server.connect());
        assert_eq!(exchange(&mut stream, "GET /sandboxes", &[("X-API-Key", &server.key)], b"").expect(200), json!([]));
    };
    assert_serves(&own.cert);
    pem("CERTIFICATE", renewed.cert.der());
    assert_serves(&own.cert);
    pem("PRIVATE KEY", &renewed.signing_key.serialize_der());
    assert_serves(&renewed.cert);

    let (mut plain, mut answer) = (server.connect(), Vec::new());
    plain.write_all(b"GET /health HTTP/1.1\r\n\r\n").unwrap();
    let _ = plain.read_to_end(&mut answer);
    assert!(!answer.starts_with(b"HTTP"));

    let other = pem("PRIVATE KEY", &rcgen::KeyPair::generate().unwrap().serialize_der());
    place.refuses(&["--tls-cert", &chain, "--tls-key", &other], "give its key");
}

#[test]
fn stored_sandboxes_are_found_listed_in_pages_and_removed() {
    let place = Place::new();
    let record = |n: &str| place.file(&format!("store/server/sandboxes/i{n}"), &RECORD_OF_VERSION_1.replace('N', n));
    for n in ["1", "2", "3"] {
        record(n);
        place.file(&format!("store/snapshots/paused-{n}/state"), "damaged");
    }
    let (orphan, damaged) = (record("4"), place.file("store/server/sandboxes/i5", "{"));
    let operators = place.file("store/snapshots/operators/state", "damaged");
    let server = place.serve(&[]);
    let list = |query: &str| {
        let reply = server.call(&format!("GET /v2/sandboxes?{query}"), Value::Null);
        let ids = reply.expect(200).as_array().unwrap().iter().map(|it| it["sandboxID"].clone()).collect::<Value>();
        (ids, reply.header("x-next-token").map(str::to_owned))
    };
    let (first, token) = list("limit=2&state=paused,running");
    assert_eq!(first, json!(["i3", "i2"]));
    assert_eq!(list("order=asc&startedAfter=1970-01-01T01:00:01.002%2B01:00").0, json!(["i2", "i3"]));
    assert_eq!(list("metadata=n%3D2%26a%252520key%3D1%25252B1%252520%252525").0, json!(["i2"]));
    assert_eq!(list("state=running").0, json!([]));

    let access = Access("i2".into(), "token-2".into());
    assert_eq!(Access::of(&server.on(&access, "GET {}", Value::Null).expect(200)), access);
    assert_eq!([&access, &Access("i2".into(), "token-1".into())].map(|it| server.health(it)), [502, 401]);
    server.on(&access, "POST {}/pause", Value::Null).refused(409, "paused already");
    server.on(&access, "DELETE {}", Value::Null).expect(204);
    assert_eq!(list(&format!("limit=2&nextToken={}", token.unwrap())), (json!(["i1"]), None));
    server.call("DELETE /templates/operators", Value::Null).expect(404);
    server.call("DELETE /templates/paused-1", Value::Null).expect(404);
    let removed = place.0.path().join("store/snapshots/paused-2").to_str().unwrap().into();
    assert_eq!([removed, orphan, damaged, operators].map(|path| fs::exists(path).unwrap()), [false, false, true, true]);

    server.call("PUT /sandboxes/i1/paused-retention", json!({ "pausedRetentionSeconds": 3600 })).expect(204);
    let mut polls = (0..3000).inspect(|_| thread::sleep(Duration::from_millis(50)));
    assert!(polls.any(|_| list("").0 == json!(["i3"])), "its retention ran out long ago");
    drop(server);
    place.file("store/server/sandboxes/i6", r#"{"version":2,"record":[]}"#);
    place.refuses(&[], "upgrade cinderbox");
}

#[test]
fn a_maximum_lifetime_refuses_longer_timeouts_and_removes_older_sandboxes() {
    let place = Place::new();
    place.refuses(&["--max-lifetime", "0"], "above zero");
    let record = place.file("store/server/sandboxes/i1", &RECORD_OF_VERSION_1.replace('N', "1"));
    let snapshot = place.file("store/snapshots/paused-1/state", "damaged");
    let server = place.serve(&["--max-lifetime", "73048d"]);
    assert_eq!(server.call("GET /sandboxes/i1", Value::Null).expect(200)["expiresAt"], "2169-12-31T00:00:01.001Z");
    drop(server);

    let server = place.serve(&["--max-lifetime", "1m", "--max-memory", "1M"]);
    server.call("POST /sandboxes/i1/connect", json!({})).refused(404, "not found");
    assert_eq!([record, snapshot].map(|path| fs::exists(path).unwrap()), [false, false]);
    server.try_create(json!({ "timeout": 301 })).refused(400, "cannot be greater than 60 s");
    // The SDKs' own default gets as far as the next check.
    server.try_create(json!({ "timeout": 300 })).refused(429, "1M of memory");
}

#[test]
fn a_log_that_nobody_reads_loses_counted_lines_and_stops_nothing() {
    let place = Place::new();
    let (fifo, inner) = (place.0.path().join("fifo"), place.command(&[]));
    let mut command = Command::new("sh");
    command
        .args(["-ec", r#"mkfifo "$0"; exec "$@" 2<>"$0""#])
        .arg(&fifo)
        .arg(inner.get_program())
        .args(inner.get_args());
    command.env("CINDERBOX_HOME", place.0.path().join("store")).env_remove("CINDERBOX_API_KEY");
    let mut server = Server::start(command);
    let route = format!("GET /{}", "x".repeat(200));
    let flood = |server: &Server| (0..4000).for_each(|_| drop(server.send(&route, &[], b"").expect(401)));
    flood(&server);
    server.send("GET /health", &[], b"").expect(200);
    let dropped = server.metric("log_lines_dropped_total");
    assert!(dropped > 0);

    let mut lines = BufReader::new(fs::File::open(fifo).unwrap()).lines();
    let mut events = lines.by_ref().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    assert_eq!(events.find(|line| line["event"] == "log_lines_dropped").unwrap()["count"], dropped);
    flood(&server);
    assert!(server.end(Signal::TERM).success());
}

#[test]
fn a_server_sweeps_what_a_killed_one_left() {
    let place = Place::new();
    let leftover = place.file("store/tmp/unfinished/layer", "pages");
    drop(place.serve(&[]));
    assert!(!fs::exists(leftover).unwrap());
}

#[test]
fn a_build_that_is_badly_described_is_refused_and_can_be_sent_again() {
    let place = Place::new();
    place.serve(&["--max-builds", "0"]).call("POST /v3/templates", json!({ "name": "a" })).refused(501, "--max-builds");
    let server = place.serve(&[]);
    for (request, status, words) in [
        (json!({}), 400, "needs a name"),
        (json!({ "name": "../a" }), 400, "cannot name a template"),
        (json!({ "name": "a:" }), 400, "cannot name a tag"),
        (json!({ "name": "a", "tags": (0..101).map(|tag| tag.to_string()).collect::<Value>() }), 400, "100 tags"),
        (json!({ "name": "a", "cpuCount": 3 }), 400, "raises `cpus`"),
        (json!({ "name": "a", "minFreeDiskMb": 5000 }), 400, "raises `disk`"),
        (json!({ "name": "a", "maxMemoryMB": 512 }), 501, "maxMemoryMB"),
        (json!({ "name": "tags" }), 409, "reserved"),
    ] {
        server.call("POST /v3/templates", request).refused(status, words);
    }
    let build = server.call("POST /v3/templates", json!({ "name": "a", "cpuCount": 2, "memoryMB": 1024 })).expect(202);
    let listed = &server.call("GET /v2/templates", Value::Null).expect(200)[0];
    assert_eq!(json!([listed["cpuCount"], listed["memoryMB"], listed["buildStatus"]]), json!([1, 512, "waiting"]));

    let route = format!("POST /v2/templates/a/builds/{}", build["buildID"].as_str().unwrap());
    let run = json!({ "type": "RUN", "args": ["true"] });
    for (steps, words) in [
        (json!([run, { "type": "RUN" }]), "step 2: RUN takes a command"),
        (json!([{ "type": "ENV", "args": ["A"] }]), "a value after each name"),
        (json!([{ "type": "ADD" }]), "its type must be"),
        (json!([{ "type": "COPY", "args": ["a", "b"], "filesHash": "../key" }]), "64 hexadecimal digits"),
        (json!([{ "type": "COPY", "args": ["a", "b"], "filesHash": "0".repeat(64) }]), "not been uploaded"),
        (vec![run; 501].into(), "at most 500 steps"),
    ] {
        server.call(&route, json!({ "fromImage": "a", "steps": steps })).refused(400, words);
    }
    server.call(&route, json!({})).refused(400, "fromImage or fromTemplate");
    server.call(&route, json!({ "fromImage": "a" })).expect(202);
    server.call(&route, json!({ "fromImage": "a" })).refused(409, "started already");
}
