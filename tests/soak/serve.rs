//! A server under steady load, and one that is killed again and again.

use std::fs;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::api::Server;
use crate::harness::{Served, wait_until};

const CLIENTS: usize = 8;
const CYCLES: usize = 500;

#[test]
fn five_hundred_cycles_from_eight_clients_leave_the_server_as_it_was() {
    let served = Served::new();
    let mut server = served.serve(&["--pool", "base=4"]);
    // The first cycles start the threads and fill the allocator's arenas.
    let (descriptors, memory) = cycle(&server, CYCLES / 5);
    let (later_descriptors, later_memory) = cycle(&server, CYCLES);
    assert_eq!(later_descriptors, descriptors);
    // A leak of 2 KiB in each cycle would show.
    assert!(later_memory < memory + 1000, "{memory} KiB grew to {later_memory} KiB");
    assert!(!server.log().contains(r#""level":"warning""#));

    assert!(server.end(Signal::TERM).success());
    assert!(["sandboxes", "server/sandboxes", "tmp"].iter().all(|folder| served.stored(folder).is_empty()));
    served.0.wait_until_no_process_remains();
}

#[test]
fn a_server_that_is_killed_during_a_pause_or_a_resume_loses_nothing() {
    const ROUNDS: u32 = 20;
    let served = Served::new();
    let mut server = served.serve(&[]);
    let sandbox = server.create(json!({ "timeout": 3600 }));
    let began = Instant::now();
    server.on(&sandbox, "POST {}/pause", Value::Null).expect(204);
    let pause_time = began.elapsed();
    server.on(&sandbox, "POST {}/connect", json!({})).expect(201);
    let resume_time = began.elapsed() - pause_time;

    let mut written = String::new();
    for round in 0..ROUNDS {
        for (verb, time) in [("pause", pause_time), ("resume", resume_time)] {
            written += &format!("{round} {verb}\n");
            server.sh(&sandbox, &format!("echo {round} {verb} >>rounds"));
            if verb == "resume" {
                server.on(&sandbox, "POST {}/pause", Value::Null).expect(204);
            }
            let mut socket = server.connect();
            write!(socket, "POST /sandboxes/{}/{verb} HTTP/1.1\r\nX-API-Key: {}\r\n\r\n", sandbox.0, server.key)
                .unwrap();
            // The kills are spread over the time that the request takes.
            std::thread::sleep(time * round / ROUNDS);
            server.end(Signal::KILL);
            server = served.serve(&[]);
            let reply = server.on(&sandbox, "POST {}/connect", json!({}));
            assert!([200, 201].contains(&reply.status), "{}", reply.text());
            assert_eq!(server.sh(&sandbox, "cat rounds"), written);
            assert_eq!(server.metric("guests"), 1);
        }
    }
}

/// Returns the server's descriptors and its KiB of private memory, once it has come to rest.
fn cycle(server: &Server, count: usize) -> (usize, u64) {
    let next = AtomicUsize::new(0);
    let client = || {
        while let index = next.fetch_add(1, Ordering::Relaxed)
            && index < count
        {
            let sandbox = server.create(json!({ "timeout": 3600, "envVars": { "N": index.to_string() } }));
            assert_eq!(server.sh(&sandbox, "test ! -e used; touch used; echo $N"), format!("{index}\n"));
            server.on(&sandbox, "DELETE {}", Value::Null).expect(204);
        }
    };
    std::thread::scope(|scope| (0..CLIENTS).for_each(|_| drop(scope.spawn(client))));

    let path = |name: &str| format!("/proc/{}/{name}", server.child.id());
    let status = |label: &str| -> u64 {
        let text = fs::read_to_string(path("status")).unwrap();
        text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok()).unwrap()
    };
    wait_until("the pool is full", || server.metric(r#"pool_ready{template="base"}"#) == 4);
    assert_eq!(server.metric("guests"), 4);
    wait_until("only the threads for connections, deadlines, pools and the log remain", || status("Threads:") == 4);
    // The replacement of a pool's member holds some for a moment.
    let descriptors = (0..20).map(|_| {
        std::thread::sleep(std::time::Duration::from_millis(200));
        fs::read_dir(path("fd")).unwrap().count()
    });
    (descriptors.min().unwrap(), status("RssAnon:"))
}
