//! Connections that are passed on unchanged, or denied.

use super::https::{read_head, reply, say, serve, serve_tls};
use super::*;

#[test]
fn what_no_rule_allows_is_neither_looked_up_nor_dialled() {
    let (setup, server) = (Setup::new(), Untouched::new());
    let port = server.1;
    let others = format!("b.test:{port} a.test *.a.test:{port} 127.0.0.1:1");
    for (rules, host) in [("", "a.test"), (&others, "a.test"), ("*:*", "localhost"), ("*:* 0.0.0.0/0:*", "127.0.0.1")] {
        let door = setup.door(rules, host, port);
        assert_eq!(door.exchange("hello"), "");
        assert_eq!(
            door.denial(),
            format!("denied {host}:{port}: no rule allows it; to permit it, add --allow {host}:{port}")
        );
    }
    assert!(setup.lookups.lock().unwrap().is_empty());
    server.check();
}

#[test]
fn an_allowed_name_reaches_a_special_address_only_if_a_rule_names_that_too() {
    let (setup, server) = (Setup::new(), Untouched::new());
    for rules in ["a.test:*", "*:* 0.0.0.0/0:*", "a.test:* 127.0.0.1:1"] {
        let door = setup.door(rules, "a.test", server.1);
        door.exchange("");
        assert!(door.denial().ends_with(&format!("is not public; to permit it, add --allow 127.0.0.1:{}", server.1)));
    }
    server.check();
    let port = echo_server();
    for rules in ["a.test:* 127.0.0.0/8:*", "*:* localhost:*"] {
        assert_eq!(setup.door(rules, "a.test", port).exchange("hello"), "hello");
    }
    let alias = "host.cinderbox.internal";
    assert_eq!(setup.door(&format!("{alias}:{port}"), alias, port).exchange("hello"), "hello");
    assert!(!setup.lookups.lock().unwrap().contains(&alias.into()));
}

#[test]
fn a_name_that_does_not_resolve_is_a_failure_with_no_rule_to_add() {
    let door = Setup::new().door("a.invalid", "a.invalid", 443);
    door.exchange("");
    assert_eq!(door.denial(), "cannot reach a.invalid:443: unknown");
}

#[test]
fn megabytes_arrive_whole_and_counted_after_a_half_close() {
    let door = Setup::new().door("127.0.0.1:*", "127.0.0.1", echo_server());
    // One has lines, and the other stays undecided for as long as it is looked at.
    for text in [(0..500_000).map(|line| format!("{line}\n")).collect(), "x".repeat(3 << 20)] {
        assert!(door.exchange(&text) == text);
        let Outcome { sent, received, broken, .. } = door.outcome();
        assert_eq!((sent, received, broken), (text.len() as u64, text.len() as u64, false));
    }
}

#[test]
fn a_server_may_speak_first_and_a_client_may_wait_in_the_middle_of_a_line() {
    let port = serve(|mut stream| {
        stream.write_all(b"220 ").and_then(|()| stream.read_exact(&mut [0; 4])).unwrap();
        stream.write_all(b"PONG").unwrap();
    });
    let door = Setup::new().door("127.0.0.1:*", "127.0.0.1", port);
    let (mut stream, mut word) = (door.connect(), [0; 4]);
    stream.read_exact(&mut word).unwrap();
    assert_eq!(&word, b"220 ");
    stream.write_all(b"PING").and_then(|()| stream.read_exact(&mut word)).unwrap();
    assert_eq!(&word, b"PONG");
}

#[test]
fn an_http_request_must_name_an_allowed_host() {
    let port = echo_server();
    let door = Setup::new().door("a.test:* b.test:* 127.0.0.1:*", "a.test", port);
    for head in ["GET / HTTP/1.1\r\nHost: B.test.:1\r\n\r\n", "GET /?to=http://c.test/ HTTP/1.0\r\n\r\n"] {
        assert_eq!(door.exchange(head), head);
        assert_eq!(door.outcome().denial, None);
    }
    for head in [
        "GET / HTTP/1.1\r\nHost: c.test\r\n\r\n",
        "\r\nPROPFIND  /  http/1.1\nhost:a.test\nHOST :\tc.test:80 \n\n",
        "GET http://c.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
        "GET http://c.test/\r\n",
        "CONNECT c.test:443 HTTP/1.1\r\n\r\n",
    ] {
        assert_eq!(door.exchange(head), "");
        assert!(door.denial().ends_with(&format!("--allow c.test:{port}")), "{head}");
    }
    for (head, cause) in [
        ("GET / HTTP/1.1\r\nHost: a.test\r\n c.test\r\n\r\n".into(), "folded header"),
        ("GET http://a.test@c.test/ HTTP/1.1\r\n\r\n".into(), "no valid host"),
        (format!("GET / HTTP/1.1\r\n{}\r\n", "Host: 127.0.0.1\r\n".repeat(9)), "too many hosts"),
        (format!("GET / HTTP/1.1\r\nA: {}\r\nHost: c.test\r\n\r\n", "a".repeat(70_000)), "over the limit"),
    ] {
        assert!(!door.exchange(head).contains("c.test"));
        assert!(door.denial().contains(cause));
    }
}

#[test]
fn a_tls_server_name_must_be_allowed_however_the_hello_is_cut() {
    let setup = Setup::new();
    let port = serve_tls("a.test", &setup.path("root.pem"), |tls| {
        read_head(tls).inspect(|_| say(tls, reply("200 OK", "hello")));
    });
    let door = setup.door("a.test:* 127.0.0.1:*", "a.test", port);
    assert_eq!(stdout(door.curl(setup.path("root.pem")).arg("https://a.test/")), "hello");
    assert_eq!(door.outcome().denial, None);

    // curl's real ClientHello for another name, in records of three bytes.
    let (caught, hello) = mpsc::channel();
    let catcher = serve(move |mut stream| {
        let mut header = [0; 5];
        stream.read_exact(&mut header).unwrap();
        let mut hello = vec![0; u16::from_be_bytes([header[3], header[4]]).into()];
        stream.read_exact(&mut hello).unwrap();
        caught.send(hello).unwrap();
    });
    setup
        .door("*:* localhost:*", "c.test", catcher)
        .curl(setup.path("root.pem"))
        .arg("https://c.test/")
        .output()
        .unwrap();
    let hello = hello.recv_timeout(DEADLINE).unwrap();
    let mut stream = door.connect();
    for part in hello.chunks(3) {
        let record = [&[22, 3, 1, 0, u8::try_from(part.len()).unwrap()], part].concat();
        record.iter().for_each(|byte| stream.write_all(&[*byte]).unwrap());
    }
    assert!(door.denial().ends_with(&format!("--allow c.test:{port}")));
}

#[test]
fn new_rules_end_the_connections_that_they_do_not_allow() {
    let port = serve(|stream| _ = io::copy(&mut &stream, &mut &stream));
    let door = Setup::new().door("a.test:* localhost:*", "a.test", port);
    let mut stream = door.connect();
    for rules in [["*.test:*", "127.0.0.1:*"], ["b.test:*", "127.0.0.1:*"]] {
        stream.write_all(b"\0").and_then(|()| stream.read_exact(&mut [0])).unwrap();
        door.egress.set_rules(&rules.map(|rule| rule.parse().unwrap()));
    }
    assert!(door.denial().contains("no rule allows it"));
    assert_eq!(["a.test", "b.test"].map(|name| door.egress.allows_name(&Name::new(name).unwrap())), [false, true]);
}
