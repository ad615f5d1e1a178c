//! The guest's way out, and published ports. Every test has a network of its own, which holds only its servers.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;

use cinderbox_sandbox::Store;
use serde_json::{Value, json};

use crate::harness::https::certify;
use crate::harness::network::{Server, isolated};
use crate::harness::{Guest, Home, Scratch, assert_same_bytes, noise, python, run, sh, wait_until};
use crate::oci::{Layer, tool};

/// `ask` says what becomes of a line that is sent to an echo server.
const ASK: &str = "import socket
def ask(to):
    try:
        if isinstance(to, tuple): to = socket.create_connection(to)
        to.sendall(b'echo\\n')
        return to.recv(9).decode().strip() or 'closed'
    except socket.gaierror: return 'unknown'
    except ConnectionError: return 'reset'
";

fn events(path: &str, event: &str, fields: &[&str]) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let pick = |line: Value| fields.iter().map(|field| line[field].clone()).collect();
    lines.filter(|line| line["event"] == event && line["source"] == "host").map(pick).collect()
}

fn ask(guest: &Guest<'_>, host: &str, port: u16) -> String {
    let program = format!("{ASK}print(ask(('{host}', {port})))");
    guest.exec(&[], &["python3", "-c", &program]).finish().exited(0).text().trim().into()
}

#[test]
fn curl_git_and_pip_work_through_a_rule_with_and_without_tls() {
    const PUBLISH: &str = "mkdir -p /site/simple/tiny /wheel/tiny-1.dist-info; cd /wheel
        echo 'print(42)' > tiny.py; touch tiny-1.dist-info/RECORD
        printf 'Metadata-Version: 2.1\\nName: tiny\\nVersion: 1\\n' > tiny-1.dist-info/METADATA
        printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n' > tiny-1.dist-info/WHEEL
        git init -qb main; git add .; git -c user.name=a -c user.email=a@a commit -qm first
        git archive -o /site/tiny.zip HEAD; mv /site/tiny.zip /site/tiny-1-py3-none-any.whl
        echo '<a href=\"/tiny-1-py3-none-any.whl\">tiny</a>' > /site/simple/tiny/index.html
        git update-server-info; mv .git /site/repo";
    isolated(|resolver| {
        let (home, scratch, (authority, tls)) = (Home::shared(), Scratch::new(), certify("site.test"));
        let _servers = [(80, None), (443, Some(tls))].map(|(port, tls)| {
            let root = scratch.path("site");
            Server::web(port, tls, move |head| {
                let path = format!("{root}{}", head.split([' ', '?']).nth(1)?);
                fs::read(&path).or_else(|_| fs::read(path + "index.html")).ok()
            })
        });
        let authority = format!("AUTHORITY={authority}");
        let guest = home.create(&["--allow", "site.test", "--allow", "127.0.0.1", "-e", &authority]);
        guest.sh(PUBLISH);
        home.cinderbox(&["cp", &format!("{}:/site", guest.name), &scratch.path("site")]).ok();
        let fetched = guest.sh("echo \"$AUTHORITY\" > /ca; export CURL_CA_BUNDLE=/ca GIT_SSL_CAINFO=/ca
            for scheme in http https; do
                curl -sSf $scheme://SITE.test/simple/tiny/ | grep -c whl
                git clone -q $scheme://site.test/repo /$scheme; cat /$scheme/tiny.py
            done");
        assert_eq!(fetched, "1\nprint(42)\n1\nprint(42)\n");
        let installed = guest.sh("export PIP_CERT=/ca
            pip install -q --root-user-action ignore --disable-pip-version-check -i https://site.test/simple tiny
            python3 -m tiny; getent ahostsv4 site.test | grep -c '^198.18.0.1 *STREAM'");
        assert_eq!(installed, "42\n1\n");
        assert_eq!(resolver.names(), ["site.test"]);
    });
}

#[test]
fn what_no_rule_allows_is_neither_looked_up_nor_dialled_and_the_user_learns_the_rule() {
    isolated(|resolver| {
        let (server, scratch) = (Server::echo(7000), Scratch::new());
        let outcome = sh(&[], "curl -s a.test:7000 || echo $?; curl -s a.test:7000 || echo $?").finish();
        assert_eq!(outcome.exited(0).text(), "6\n6\n");
        assert_eq!(outcome.said("add --allow a.test\n").stderr.lines().count(), 1);

        let tries = "[('a.test', 7000), ('port.test', 7000), ('127.0.0.1', 7000), ('192.0.2.1', 7000),
            ('host.cinderbox.internal', 7000)]";
        let program = format!("{ASK}print(*map(ask, {tries}))");
        let (log, other_port) = (scratch.path("audit"), "host.cinderbox.internal:7001");
        let outcome = python(&["--allow", "port.test", "--allow", other_port, "--audit", &log], &program).finish();
        assert_eq!(outcome.exited(0).text(), "unknown reset reset reset reset\n");
        outcome.said("--allow port.test:7000\n").said("--allow host.cinderbox.internal:7000\n");
        let denials = [
            json!(["a.test", null, "a.test"]),
            json!(["port.test", 7000, "port.test:7000"]),
            json!(["192.0.2.1", 7000, "192.0.2.1:7000"]),
            json!(["host.cinderbox.internal", 7000, "host.cinderbox.internal:7000"]),
        ];
        assert_eq!(events(&log, "denial", &["host", "port", "allow"]), denials);
        assert_eq!((resolver.names().len(), server.connections()), (0, 0));

        let outcome = python(&["--allow", "*:7000"], &format!("{ASK}print(ask(('inner.test', 7000)))")).finish();
        assert_eq!(outcome.said("127.0.0.1 is not public").text(), "reset\n");
        assert_eq!((resolver.names(), server.connections()), (vec!["inner.test".to_owned()], 0));
    });
}

#[test]
fn bytes_pass_whole_each_direction_ends_alone_and_the_log_counts_them() {
    const CLIENT: &str = "import socket, sys, time
connect = lambda port: socket.create_connection(('host.cinderbox.internal', port))
s = connect(7000); s.sendall(sys.stdin.buffer.read()); s.shutdown(socket.SHUT_WR); time.sleep(1)
sys.stdout.buffer.write(s.makefile('rb').read()); sys.stdout.flush()
s = connect(7001); assert s.makefile('rb').read() == b'first'; s.sendall(b'second'); s.close()
print(ask(('host.cinderbox.internal', 7003)), file=sys.stderr)
connect(7002).sendall(b'last words'); import os; os._exit(0)";
    isolated(|_| {
        let (scratch, bytes, (sender, heard)) = (Scratch::new(), noise(9 << 20), mpsc::channel());
        Server::start(7000, |mut stream| {
            let mut all = Vec::new();
            stream.read_to_end(&mut all).and_then(|_| stream.write_all(&all[1..]))
        });
        for (port, greeting) in [(7001, "first"), (7002, "")] {
            let sender = sender.clone();
            Server::start(port, move |mut stream| {
                stream.write_all(greeting.as_bytes()).and_then(|()| stream.shutdown(Shutdown::Write))?;
                std::io::read_to_string(stream).map(|text| sender.send(text).unwrap())
            });
        }
        let (log, rules) =
            (scratch.path("audit"), (7000..7004).map(|port| format!("--allow=host.cinderbox.internal:{port}")));
        let options: Vec<_> = rules.chain(["-i".into(), format!("--audit={log}")]).collect();
        let options: Vec<_> = options.iter().map(String::as_str).collect();
        let outcome = python(&options, &format!("{ASK}{CLIENT}")).input(bytes.clone()).finish();
        outcome.exited(0).said("reset\n").said("cannot reach host.cinderbox.internal:7003");
        assert_same_bytes(&outcome.stdout, &bytes[1..]);
        assert_eq!([(); 2].map(|()| heard.recv_timeout(crate::harness::DEADLINE).unwrap()), ["second", "last words"]);
        let ends = [json!([7000, 9 << 20, (9 << 20) - 1]), json!([7001, 6, 5]), json!([7002, 10, 0])];
        assert_eq!(events(&log, "connection_end", &["port", "sent_bytes", "received_bytes"]), ends);
        assert_eq!(events(&log, "connection", &["host", "direction"])[0], json!(["host.cinderbox.internal", "out"]));
        assert_eq!(events(&log, "connection_failure", &["port"]), [json!([7003])]);
        assert_eq!(events(&log, "start", &["grants"])[0][0]["allow"][0], "host.cinderbox.internal:7000");
    });
}

#[test]
fn only_256_connections_are_open_at_once() {
    const CLIENT: &str = "import time
to = (socket.gethostbyname('host.cinderbox.internal'), 7000)
held = [socket.create_connection(to) for _ in range(260)]
answers = [ask(s) for s in held]
print(answers.count('echo'), answers.count('reset'))
held[0].close()
while ask(to) != 'echo': time.sleep(0.1)";
    isolated(|_| {
        let server = Server::echo(7000);
        let outcome = python(&["--allow", "host.cinderbox.internal:7000"], &format!("{ASK}{CLIENT}")).finish();
        assert_eq!(outcome.exited(0).said("256 connections are open").text(), "256 4\n");
        assert_eq!(server.connections(), 257);
    });
}

#[test]
fn a_published_port_reaches_a_server_on_any_loopback_address() {
    const SERVERS: &str = "import socket, threading
def serve(listener):
    while True:
        with listener.accept()[0] as s: s.sendall(s.makefile('rb').read().upper())
for address, family in [(('127.0.0.1', 81), 2), (('::1', 82), 10), (('', 83), 2)]:
    threading.Thread(target=serve, args=[socket.create_server(address, family=family)]).start()
print()";
    let exchange = |port: u16| {
        let mut stream = TcpStream::connect(("127.0.0.1", port))?;
        stream.write_all(b"hello").and_then(|()| stream.shutdown(Shutdown::Write))?;
        std::io::read_to_string(stream)
    };
    isolated(|_| {
        let (home, _taken) = (Home::shared(), TcpListener::bind("127.0.0.1:90").unwrap());
        run(&["-p", "90"], &["true"]).finish().failed("127.0.0.1:90: address already in use", "-p HOSTPORT:PORT");
        run(&["-p", "0:80"], &["true"]).finish().exited(0).said("port 80 is published at 127.0.0.1:");

        let guest = home.create(&["-p", "81", "-p", "8082:82", "-p", "0:83", "-p", "84"]);
        guest.start_python(SERVERS);
        let ports = guest.inspect()["grants"]["ports"].clone();
        let chosen = ports[2].as_str().unwrap().strip_suffix(":83").unwrap().parse().unwrap();
        assert_eq!([81, 8082, chosen].map(|port| exchange(port).unwrap()), ["HELLO"; 3]);
        assert!(exchange(84).is_err() && TcpStream::connect("127.0.0.2:81").is_err());
        assert_eq!(guest.fork(1)[0].inspect()["grants"]["ports"], json!([]));
        drop(guest);
        wait_until("the port is free", || TcpListener::bind("127.0.0.1:81").is_ok());
    });
}

#[test]
fn forks_inherit_the_rules_of_their_time_and_snapshots_none() {
    /// Answers a line on a pipe with the fate of its old connection, and of a new one to the same fake IP.
    const HOLDER: &str = "import os
held = socket.create_connection(('a.test', 7000)); address = held.getpeername()
os.mkfifo('/in'); os.mkfifo('/out'); print(ask(held))
while True:
    open('/in').read()
    with open('/out', 'w') as out: out.write(ask(held) + ' ' + ask(address))";
    isolated(|_| {
        let (home, scratch, _server) = (Home::with_template(), Scratch::new(), Server::echo(7000));
        let (log, rules) = (scratch.path("audit"), ["--allow", "a.test:7000", "--allow", "127.0.0.1:7000"]);
        let fates = |guest: &Guest<'_>| guest.exec(&[], &["sh", "-c", "echo > /in; cat /out"]).finish();
        let parent = home.create(&[&rules[..], &["--audit", &log]].concat());
        parent.start_python(&format!("{ASK}{HOLDER}"));
        parent.save("held");
        let early = parent.fork(1).remove(0);
        assert_eq!([&parent, &early].map(|guest| fates(guest).ok()), ["echo echo", "reset echo"]);
        assert_eq!(fates(&home.create(&[&rules[..], &["--from", "held"]].concat())).ok(), "reset echo");
        let bare = home.create(&["--from", "held"]);
        for _ in 0..2 {
            assert_eq!(fates(&bare).said("--allow a.test:7000").text(), "reset reset");
        }
        assert!(home.cinderbox(&["logs", &bare.name]).ok().contains("network: denied a.test:7000"));

        let new_rules = ["b.test:7000", "127.0.0.1:7000"];
        let sandbox = Store::at(home.root()).unwrap().sandbox(&parent.name).unwrap();
        sandbox.set_allowed(&new_rules.map(|rule| rule.parse().unwrap())).unwrap();
        assert_eq!(fates(&parent).text(), "reset reset");
        let late = parent.fork(1).remove(0);
        assert_eq!(late.inspect()["grants"]["allow"], json!(new_rules));
        assert_eq!([&parent, &late, &early].map(|guest| ask(guest, "b.test", 7000)), ["echo", "echo", "unknown"]);
        assert_eq!(events(&log, "rules", &["allow"]), [json!([new_rules])]);
    });
}

#[test]
fn only_a_sandbox_with_a_secret_gets_its_placeholder_and_the_authority() {
    const SHOW: &str = "echo ${TOKEN-none} ${SSL_CERT_FILE-none} $(grep -c BEGIN /etc/ssl/certs/ca-certificates.crt) \
        $(grep -c BEGIN /dev/cinderbox-ca.pem)";
    let extra_authorities = |shown: String, has_secret| {
        let words: Vec<_> = shown.split_whitespace().collect();
        assert!(words[..2].iter().all(|word| (*word != "none") == has_secret && *word != "hunter2"), "{shown}");
        words[3].parse::<u32>().unwrap() - words[2].parse::<u32>().unwrap()
    };
    let (home, secret) = (Home::with_template(), ["--secret", "TOKEN@a.test"]);
    for options in [&secret[..], &[&secret[..], &["--cold"]].concat()] {
        assert_eq!(extra_authorities(home.sh(options, SHOW).env("TOKEN", "hunter2").ok(), true), 1);
    }
    let guest = home.guest(home.cinderbox(&["create", secret[0], secret[1]]).env("TOKEN", "hunter2").ok().trim());
    let fork = guest.fork(1).remove(0);
    assert_eq!(extra_authorities(fork.sh(SHOW), true), 1);
    assert_eq!(fork.inspect()["grants"]["secrets"], json!(["TOKEN@a.test:443"]));
    guest.save("s");
    assert_eq!(extra_authorities(home.sh(&["--from", "s"], SHOW).ok(), false), 0);
}

#[test]
fn an_image_of_one_musl_program_has_names_and_a_workspace_and_its_warm_up_is_denied() {
    isolated(|resolver| {
        let (home, scratch, server) = (Home::without_templates(), Scratch::new(), Server::echo(7000));
        let (source, client) = (scratch.file("client.c", include_str!("../fixtures/client.c")), scratch.path("client"));
        tool("musl-gcc", &["-static", &source, "-o", &client]);
        // Under this name, it also warms the template.
        let root = Layer::new().file("bin/true", fs::read(client).unwrap());
        let root = root.entry(tar::EntryType::Symlink, "etc/resolv.conf", b"../run/absent/resolv.conf", |_| {});
        home.cinderbox(&["image", "import", "-", "default"]).input(root.bytes()).finish().exited(0);

        let project = Scratch::new();
        project.file("question", "hello");
        let options = ["--allow=a.test:7000", "--allow=127.0.0.1:7000", "--apply", "--workspace", &project.path("")];
        home.run(&options, &["true"]).ok();
        assert_eq!(fs::read_to_string(project.path("answer")).unwrap(), "hello");
        assert_eq!((resolver.names(), server.connections()), (vec!["a.test".to_owned()], 1));
    });
}
