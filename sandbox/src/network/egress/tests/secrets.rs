//! Connections to a secret's host.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::https::{Tls, header, read_head, reply, say, serve_tls};
use super::*;

const VALUE: &str = "sk-real/Value+1";
const MASK: &str = "***************";

/// A secret for a.test, whose server records each request's head.
struct Api {
    setup: Setup,
    door: Door,
    port: u16,
    heads: mpsc::Receiver<String>,
    placeholder: String,
}

impl Api {
    /// `answer` says whether the connection stays open.
    fn new(answer: impl Fn(&mut Tls, &str) -> bool + Send + Sync + 'static) -> Self {
        let (mut setup, (seen, heads)) = (Setup::new(), mpsc::channel());
        let port = serve_tls("a.test", &setup.path("root.pem"), move |tls| {
            while read_head(tls).is_some_and(|head| seen.send(head.clone()).is_ok() && answer(tls, &head)) {}
        });
        setup.secrets.push(Secret::new("KEY", &format!("a.test:{port}"), VALUE).unwrap());
        setup.secrets.push(Secret::new("OTHER", &format!("b.test:{port}"), "for-b-alone").unwrap());
        let (door, placeholder) = (setup.door("127.0.0.1:*", "a.test", port), setup.secrets[0].placeholder());
        Self { setup, door, port, heads, placeholder }
    }

    fn echoing() -> Self {
        Self::new(|tls, head| {
            say(tls, reply(&format!("200 {VALUE}\r\nEcho: <{VALUE}>"), head));
            true
        })
    }

    fn curl(&self) -> Command {
        let mut curl = self.door.curl(self.setup.path("authority/certificate.pem"));
        curl.args(["-H", &format!("X-Key: a {} z", self.placeholder), &self.url()]);
        curl
    }

    fn url(&self) -> String {
        format!("https://a.test:{}/", self.port)
    }

    /// Runs `script` with `tls`, a connection that was verified as strictly as Python 3.13 does.
    fn python(&self, script: &str) -> String {
        let start = "import socket, ssl, sys
context = ssl.create_default_context(cafile=sys.argv[1])
context.verify_flags |= ssl.VERIFY_X509_STRICT
tls = context.wrap_socket(socket.create_connection(('127.0.0.1', sys.argv[2]), 60), server_hostname='a.test')
stream = tls.makefile('rb')\n";
        let mut python = Command::new("python3");
        python.args(["-c", &[start, script].concat()]).arg(self.setup.path("authority/certificate.pem"));
        stdout(python.arg(self.door.port.to_string()))
    }
}

#[test]
fn the_server_gets_the_value_on_every_request_and_the_client_never() {
    let api = Api::echoing();
    let (login, other) = (format!("me:{}", api.placeholder), api.setup.secrets[1].placeholder());
    let second = format!("{}?{}", api.url(), api.placeholder);
    let answer = stdout(api.curl().args(["-i", "--compressed", "-u", &login, "-H", &format!("B: {other}"), &second]));
    let basic = BASE64_STANDARD.encode(format!("me:{VALUE}"));
    for path in ["/".into(), format!("/?{}", api.placeholder)] {
        let head = api.heads.try_recv().unwrap();
        assert!(
            head.starts_with(&format!("GET {path} ")) && head.contains(&format!("X-Key: a {VALUE} z\r\n")),
            "{head}"
        );
        assert_eq!(header(&head, "authorization").unwrap(), format!("Basic {basic}"));
        assert_eq!((header(&head, "b"), header(&head, "accept-encoding")), (Some(&*other), Some("identity")));
    }
    for masked in [format!("200 {MASK}\r\n"), format!("Echo: <{MASK}>"), format!("a {MASK} z"), "Basic bWU6****".into()]
    {
        assert_eq!(answer.matches(&masked).count(), 2, "{masked} in {answer}");
    }
    let warnings: Vec<_> = api.door.warnings.try_iter().collect();
    assert_eq!(warnings.len(), 2);
    assert!(warnings[0].ends_with("OTHER and not its value: the secret is for another host"), "{warnings:?}");
    assert!(warnings[1].contains("KEY and not its value: it was in the URL"), "{warnings:?}");
    // Both requests shared one connection.
    assert_eq!(api.door.outcome().denial, None);
    assert!(api.door.endings.try_recv().is_err());
}

#[test]
fn a_secret_that_opts_in_is_replaced_in_the_query_and_masked_as_it_was_encoded() {
    let mut api = Api::echoing();
    api.setup.secrets[0].set_in_query(true);
    api.setup.secrets[0].set_prefix("sk-").unwrap();
    (api.door, api.placeholder) =
        (api.setup.door("127.0.0.1:*", "a.test", api.port), api.setup.secrets[0].placeholder());
    let mut curl = api.door.curl(api.setup.path("authority/certificate.pem"));
    let answer = stdout(curl.args(["-r", "3-5", &format!("{}p?a=1&key={}&z", api.url(), api.placeholder)]));
    let head = api.heads.try_recv().unwrap();
    assert!(head.starts_with("GET /p?a=1&key=sk-real%2FValue%2B1&z ") && header(&head, "range").is_none(), "{head}");
    assert!(answer.starts_with(&format!("GET /p?a=1&key={MASK}****&z ")), "{answer}");
    assert!(api.door.warnings.try_recv().is_err());
}

#[test]
fn a_whole_grpc_message_is_not_held_back() {
    let api = Api::new(|tls, _| {
        say(tls, "HTTP/1.1 200 OK\r\nContent-Type: application/grpc-web+proto\r\n\r\n\0\0\0\0\x04word");
        tls.read(&mut [0]).is_err()
    });
    let script = r"tls.sendall(b'GET / HTTP/1.0\r\nHost: a.test\r\n\r\n')
list(iter(stream.readline, b'\r\n')); print(stream.read(9)[5:].decode())";
    assert_eq!(api.python(script), "word\n");
}

#[test]
fn only_a_request_without_the_secret_may_ask_for_a_range() {
    let api = Api::echoing();
    let mut plain = api.door.curl(api.setup.path("authority/certificate.pem"));
    for (curl, expected) in [(&mut api.curl(), None), (plain.arg(api.url()), Some("bytes=3-5"))] {
        stdout(curl.args(["-r", "3-5"]));
        assert_eq!(header(&api.heads.try_recv().unwrap(), "range"), expected);
    }
}

#[test]
fn a_large_request_body_arrives_unchanged_and_a_reply_may_end_with_the_connection() {
    let api = Api::new(|tls, head| {
        let mut body = vec![0; header(head, "content-length").unwrap().parse().unwrap()];
        tls.read_exact(&mut body).unwrap();
        say(tls, [b"HTTP/1.0 200 OK\r\n\r\n", &*body].concat());
        false
    });
    let body = format!("{} {VALUE} ", api.placeholder).repeat(50_000) + "sk-real";
    std::fs::write(api.setup.path("body"), &body).unwrap();
    let answer = stdout(api.curl().arg("--data-binary").arg(format!("@{}", api.setup.path("body").display())));
    assert!(answer == body.replace(VALUE, MASK));
    assert!(api.door.warnings.try_recv().unwrap().contains("in a request's body"));
}

#[test]
fn events_stream_and_a_value_across_chunks_is_masked() {
    let (go_on, gate) = mpsc::channel();
    let gate = Mutex::new(gate);
    let api = Api::new(move |tls, _| {
        say(tls, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
        for chunk in ["data: 1\n", "data: 2\nsk-re", "al/Value+1\n"] {
            say(tls, format!("{:x}\r\n{chunk}\r\n", chunk.len()));
            gate.lock().unwrap().recv().unwrap();
        }
        say(tls, "2\r\nsk\r\n0\r\n\r\n");
        true
    });
    let mut curl = api.curl().arg("-N").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(curl.stdout.take().unwrap()).lines();
    for line in ["data: 1", "data: 2", MASK, "sk"] {
        assert_eq!(lines.next().unwrap().unwrap(), line);
        let _ = go_on.send(());
    }
    assert!(curl.wait().unwrap().success());
}

#[test]
fn a_reply_that_is_cut_short_or_compressed_is_no_success() {
    let api = Api::new(|tls, head| {
        let zipped = reply("200 OK\r\nContent-Encoding: gzip", "zipped");
        say(tls, if head.contains("Zip") { &zipped } else { "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nsk-real" });
        false
    });
    assert!(stdout(api.curl().args(["-i", "-H", "Zip: 1"])).starts_with("HTTP/1.1 502"));
    assert!(api.door.denial().contains("compressed"));
    let output = api.curl().output().unwrap();
    assert!(!output.status.success() && output.stdout.is_empty());
}

#[test]
fn an_upgraded_connection_works_both_ways_and_is_masked() {
    let api = Api::new(|tls, head| {
        assert_eq!(header(head, "sec-websocket-extensions"), None);
        say(tls, "HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nsk-");
        let mut line = String::new();
        tls.read_line(&mut line).unwrap();
        say(tls, format!("real/Value+1 {VALUE} {line}"));
        false
    });
    let answer = api.python(
        r"tls.sendall(b'GET / HTTP/1.1\r\nHost: a.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n'
    b'Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n')
print(*(line.decode().strip() for line in iter(stream.readline, b'\r\n')), stream.read(3).decode(), sep='|')
tls.sendall(b'hello\n')
print(stream.read().decode())",
    );
    assert_eq!(
        answer,
        format!("HTTP/1.1 101 Go|Connection: Upgrade|Upgrade: websocket|sk-\n{} {MASK} hello\n\n", &MASK[3..])
    );
}

#[test]
fn a_later_request_for_another_host_is_not_sent() {
    let api = Api::echoing();
    for second in [r"/ HTTP/1.1\r\nHost: b.test", r"https://b.test/ HTTP/1.1\r\nHost: a.test", "/ HTTP/1.0"] {
        let script = format!(r"tls.sendall(b'GET / HTTP/1.1\r\nHost: a.test\r\n\r\nGET {second}\r\n\r\n')");
        assert!(api.python(&(script + "\nprint(stream.read())")).contains(" 403 Forbidden"));
        assert!(api.door.denial().contains("names"));
        assert_eq!(api.heads.try_iter().count(), 1);
    }
}

#[test]
fn a_server_that_cannot_prove_its_name_gets_no_request() {
    let api = Api::echoing();
    let as_b = api.setup.door("127.0.0.1:*", "b.test", api.port);
    assert!(
        !as_b
            .curl(api.setup.path("authority/certificate.pem"))
            .arg("https://b.test")
            .output()
            .unwrap()
            .status
            .success()
    );
    assert!(as_b.denial().contains("the certificate of b.test is not trusted"));
    // The root is now another one.
    serve_tls("a.test", &api.setup.path("root.pem"), |_| {});
    assert!(!api.curl().output().unwrap().status.success());
    assert!(api.door.denial().contains("the certificate of a.test is not trusted"));
    assert!(api.heads.try_recv().is_err());
}

#[test]
fn clear_text_carries_only_the_placeholder() {
    let (mut setup, port) = (Setup::new(), echo_server());
    setup.secrets.push(Secret::new("KEY", &format!("127.0.0.1:{port}"), VALUE).unwrap());
    let head = format!("GET / HTTP/1.1\r\nHost: 127.0.0.1\r\nKey: {}\r\n\r\n", setup.secrets[0].placeholder());
    let basic = BASE64_STANDARD.encode(format!("me:{}", setup.secrets[0].placeholder()));
    let late = format!("{}\n{}", "x\n".repeat(100_000), setup.secrets[0].placeholder());
    let door = setup.door("", "127.0.0.1", port);
    for text in [head, format!("GET / HTTP/1.0\r\nAuthorization: Basic {basic}\r\n\r\n"), late] {
        assert!(door.exchange(&text) == text);
        assert_eq!(door.warnings.try_iter().filter(|warning| warning.ends_with("without TLS")).count(), 1);
    }
}

#[test]
fn racing_starts_agree_on_one_private_authority() {
    let mut setup = Setup::new();
    setup.door("a.test", "a.test", 443);
    assert!(!setup.path("authority").exists());
    setup.secrets.push(Secret::new("KEY", "a.test", VALUE).unwrap());
    let pems = std::thread::scope(|scope| {
        let pem = || setup.door("", "a.test", 443).egress.ca_pem().unwrap().to_owned();
        [(); 8].map(|()| scope.spawn(pem)).map(|thread| thread.join().unwrap())
    });
    assert!(pems.iter().all(|pem| *pem == pems[0]));
    assert_eq!(setup.path("authority/key.der").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
