//! Pulls from a real registry.

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::{fs, thread};

use serde_json::{Value, json};

use crate::harness::{INDEX, World, ok, push_index};
use crate::oci::{Layer, Server, tool};

#[test]
fn every_format_arrives_by_tag_and_by_digest_with_no_proxy_and_no_certificates() {
    let world = World::new();
    let registry = world.registry();
    let name = |rest: &str| format!("{}/{rest}", registry.host);
    world.layout.copy("1", &format!("docker://{}", name("docker:latest")), &["--format", "v2s2"]);
    // Straight to a registry, skopeo would reuse the gzip layers that are there.
    world.layout.copy("1", &format!("oci:{}:zstd", world.path("zstd")), &["--dest-compress-format", "zstd"]);
    let (from, to) = (format!("oci:{}:zstd", world.path("zstd")), format!("docker://{}", name("zstd:1")));
    tool("skopeo", &["--insecure-policy", "copy", "--dest-tls-verify=false", "--preserve-digests", &from, &to]);
    assert!(
        String::from_utf8(tool("skopeo", &["inspect", "--raw", "--tls-verify=false", &to])).unwrap().contains("+zstd")
    );

    let digest = world.layout.entry("1")["digest"].as_str().unwrap().to_owned();
    let by_name = name("app:1").replace("127.0.0.1", "localhost");
    for reference in [name("app:1"), name(&format!("app@{digest}")), name("docker"), name("zstd:1"), by_name] {
        assert_eq!(ok(&mut world.pull(&reference)), reference);
        world.assert_has(&reference);
    }
    assert_eq!(world.images()[0]["digest"], digest);
    assert_eq!(world.dead_end.count(""), 0);
    let kept: u64 = world.listing().iter().filter(|(path, ..)| path.is_file()).map(|(.., len)| len).sum();
    assert!(kept < 5 * 700_000, "more than the five images is kept: {kept}");
}

#[test]
fn an_index_gives_the_guests_platform_or_names_those_that_it_has() {
    let world = World::new();
    let registry = world.registry();
    world.layout.add("arm", [Layer::new().file("arm", "")], &["--architecture", "arm64"]);
    world.layout.copy("arm", &format!("docker://{}/app:arm", registry.host), &[]);
    let entry = |tag: &str, architecture: &str, variant: Value| {
        let mut entry = world.layout.entry(tag);
        entry["platform"] = json!({"os": "linux", "architecture": architecture, "variant": variant});
        entry
    };
    let push = |tag: &str, kind: &str, entries: &[Value]| push_index(&registry, tag, kind, entries);
    let mut attestation = entry("arm", "unknown", Value::Null);
    attestation["platform"]["os"] = "unknown".into();
    let entries = [
        attestation,
        entry("arm", "arm64", json!("v8")),
        entry("arm", "amd64", json!("v4")),
        entry("1", "amd64", Value::Null),
    ];
    let kinds = [INDEX, "application/vnd.docker.distribution.manifest.list.v2+json"];
    for (tag, kind) in ["oci", "docker"].into_iter().zip(kinds) {
        world.assert_has(&ok(&mut world.pull(&push(tag, kind, &entries))));
    }
    for reference in [push("foreign", kinds[0], &entries[..2]), format!("{}/app:arm", registry.host)] {
        world.refuses(&mut world.pull(&reference), "it is for linux/arm64, and", "--platform linux/amd64");
    }
}

#[test]
fn an_unchanged_tag_costs_no_layer_and_no_template_and_a_moved_one_replaces_the_image() {
    let world = World::new();
    let registry = world.registry();
    let relay = registry.relay(|_, answer| answer);
    let name = ok(&mut world.pull(&format!("{}/app:1", relay.host)));
    let templates = world.image_folder(&name).join("templates");
    fs::create_dir(&templates).unwrap();
    let before = (world.listing(), relay.count("/blobs/"));
    ok(&mut world.pull(&name));
    assert_eq!((world.listing(), relay.count("/blobs/")), before);

    fs::write(world.image_folder(&name).join("image"), "damaged").unwrap();
    world.assert_has(&ok(&mut world.pull(&name)));

    let old = world.image_folder(&name);
    world.layout.add("2", [Layer::new().file("two", "2")], &[]);
    world.layout.copy("2", &format!("docker://{}/app:1", registry.host), &[]);
    assert_eq!(world.files(&ok(&mut world.pull(&name))), [("two".into(), b"2".to_vec())]);
    assert!(!old.exists());
}

#[test]
fn pulls_of_one_image_at_once_all_succeed_and_download_it_once() {
    let world = World::new();
    let registry = world.registry();
    let relay = registry.relay(|_, answer| answer);
    let name = format!("{}/app:1", relay.host);
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| ok(&mut world.pull(&name))))));
    world.assert_has(&name);
    assert_eq!((relay.count("/blobs/"), fs::read_dir(world.path("store/images")).unwrap().count()), (3, 1));
}

#[test]
fn tls_needs_a_trusted_certificate_on_loopback_and_through_a_proxy() {
    let world = World::new();
    drop(world.registry());
    let (certificate, key) = world.certificate();
    let registry = world.registry_with(&[("HTTP_TLS_CERTIFICATE", &certificate), ("HTTP_TLS_KEY", &key)]);
    let name = format!("{}/app:1", registry.host);
    world.refuses(&mut world.pull(&name), "cannot trust 127.0.0.1", "SSL_CERT_FILE");
    world.assert_has(&ok(world.pull(&name).env("SSL_CERT_FILE", &certificate)));

    let proxy = tunnel_to(&registry.host);
    let mut pull = world.pull("registry.invalid/app:1");
    pull.env("https_proxy", format!("http://ann:secret@{}", proxy.host)).env("SSL_CERT_FILE", &certificate);
    world.assert_has(&ok(&mut pull));
    assert!(proxy.count("CONNECT registry.invalid:443") > 0);
    assert_eq!(proxy.count("Basic YW5uOnNlY3JldA=="), proxy.count(""));
}

#[test]
fn beyond_loopback_plain_http_has_to_be_asked_for() {
    let world = World::new();
    let registry = world.registry();
    let (tunnel, relay) = (tunnel_to(&registry.host), registry.relay(|_, answer| answer));
    let mut pull = world.pull("registry.invalid/app:1");
    pull.env("HTTPS_PROXY", &tunnel.host).env("HTTP_PROXY", &relay.host);
    world.refuses(&mut pull, "registry.invalid does not speak TLS", "--plain-http");
    assert_eq!(relay.count(""), 0);
    world.assert_has(&ok(pull.arg("--plain-http")));
    assert_eq!(relay.count("GET http://registry.invalid/v2/app/manifests/1"), 1);
}

/// A proxy that joins every CONNECT to `host`, whatever it asks for.
fn tunnel_to(host: &str) -> Server {
    let host = host.to_owned();
    Server::start(move |request| {
        let (client, server) = (&request.stream, &TcpStream::connect(&host).unwrap());
        { client }.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        let pump = |mut from: &TcpStream, mut to: &TcpStream| {
            drop((io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)))
        };
        thread::scope(|scope| {
            scope.spawn(|| pump(client, server));
            pump(server, client);
        });
        Vec::new()
    })
}
