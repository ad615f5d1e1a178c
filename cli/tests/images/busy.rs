//! Registries that limit their rate, or fail for a while. `cinderbox-rootfs` tests the schedule and its end.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::harness::{World, ok};
use crate::oci::{Registry, Server, response};
use crate::snapshots;

/// Answers with `status` and `headers` for `seconds`, from the first request that has `text` in its head.
fn busy(registry: &Registry, text: &'static str, seconds: u64, status: &'static str, headers: &'static str) -> Server {
    let began = OnceLock::new();
    registry.relay(move |request, answer| {
        let is_busy =
            request.head.contains(text) && began.get_or_init(Instant::now).elapsed() < Duration::from_secs(seconds);
        if is_busy { response(status, headers, b"") } else { answer }
    })
}

#[test]
fn three_seconds_of_refusals_fail_no_pull_and_no_push() {
    let world = snapshots::world();
    let registry = world.registry();
    ok(&mut snapshots::push(&world, "one", &format!("{}/warm", registry.host)));
    let name = |text, status, path| format!("{}/{path}", busy(&registry, text, 3, status, "").host);
    let commands = [
        world.pull(&name("/manifests/", "429 Too Many Requests", "app:1")),
        world.pull(&name("/blobs/", "502 Bad Gateway", "app:1")),
        snapshots::pull(&world, &name("/blobs/", "429 Too Many Requests", "warm"), "a"),
        snapshots::push(&world, "two", &name("POST ", "429 Too Many Requests", "other")),
    ];
    thread::scope(|scope| commands.into_iter().for_each(|mut command| drop(scope.spawn(move || ok(&mut command)))));
    assert_eq!(world.images().len(), 2);
}

#[test]
fn no_request_comes_before_the_time_in_retry_after() {
    let world = World::new();
    let registry = world.registry();
    let dated = "Date: Sun, 06 Nov 1994 08:49:37 GMT\r\nRetry-After: Sun, 06 Nov 1994 08:49:38 GMT\r\n";
    for (status, headers) in [("429 Too Many Requests", "Retry-After: 1\r\n"), ("503 Service Unavailable", dated)] {
        let server = busy(&registry, "/manifests/", 1, status, headers);
        world.assert_has(&ok(&mut world.pull(&format!("{}/app:1", server.host))));
        assert_eq!(server.count("/manifests/"), 2);
    }
}

#[test]
fn a_busy_token_server_is_tried_again() {
    let world = World::new();
    let (registry, requests) = (world.registry(), AtomicUsize::new(0));
    let issuer = Server::start(move |_| match requests.fetch_add(1, Ordering::Relaxed) {
        0 => response("429 Too Many Requests", "", b""),
        1 => Vec::new(),
        _ => response("200 OK", "", br#"{"token":"t"}"#),
    });
    let challenge = format!("WWW-Authenticate: Bearer realm=\"http://{}/\"\r\n", issuer.host);
    let front = registry.relay(move |request, answer| match request.header("authorization") {
        Some("Bearer t") => answer,
        _ => response("401 Unauthorized", &challenge, b""),
    });
    world.assert_has(&ok(&mut world.pull(&format!("{}/app:1", front.host))));
}

#[test]
fn a_wait_of_over_a_minute_fails_at_once_with_the_time_and_the_registrys_words_on_one_line() {
    let world = World::new();
    let error = br#"{"errors":[{"code":"TOOMANYREQUESTS","message":"a\nb\u001b[2J"}]}"#;
    for (asked, said) in
        [("3600", "in 3600 s, at "), ("Fri, 31 Dec 9999 23:59:59 GMT", " hours"), ("99999999999999999999999", " hours")]
    {
        let limited = Server::start(move |_| response("429 Slow down", &format!("Retry-After: {asked}\r\n"), error));
        let cause = r#"("a\nb\u{1b}[2J"), and asks to try again in "#;
        assert!(world.refuses(&mut world.pull(&format!("{}/app:1", limited.host)), cause, "login").contains(said));
        assert_eq!(limited.count(""), 1);
    }
}

#[test]
fn a_host_that_was_never_reached_gets_only_a_few_attempts() {
    let world = World::new();
    world.refuses(&mut world.pull("registry.invalid/app"), "cannot connect to registry.invalid", "HTTPS_PROXY");
    assert_eq!(world.dead_end.count("CONNECT "), 4);
}
