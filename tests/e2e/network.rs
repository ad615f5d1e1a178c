//! The guest's way out, and published ports. Every test has a network of its own, which holds only its servers.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;

use cinderbox_sandbox::Store;
use rustix::process::{Resource, Rlimit};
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
    except ConnectionRefusedError: return 'refused'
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
#[ignore = "slow: scripts/soak runs it"]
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
        assert_eq!(outcome.exited(0).text(), "unknown refused refused refused refused\n");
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
        assert_eq!(outcome.said("127.0.0.1 is not public").text(), "refused\n");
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
        outcome.exited(0).said("refused\n").said("cannot reach host.cinderbox.internal:7003");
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
fn connect_succeeds_only_if_the_host_has_connected() {
    const PROBES: &str = r#"import fcntl, select, struct
def probe(host, port, kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as s:
        try:
            s.connect((host, port))
            if kind == socket.SOCK_DGRAM: s.send(b"?"); s.recv(1)
        except OSError as error: return error.strerror.split()[-1]
        return "open"
host = "host.cinderbox.internal"
own = socket.create_server(("", 7001))
print(probe(host, 7000), probe(host, 7001), probe(host, 7002), probe("192.0.2.1", 53, socket.SOCK_DGRAM))
s = socket.socket(); s.setblocking(False); s.connect_ex((host, 7001)); select.select([], [s], [])
print(s.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), probe("10.9.8.7", 7001))
fcntl.ioctl(s, 0x8916, struct.pack("16sHH4s16x", b"lo:1", 2, 0, socket.inet_aton("10.9.8.7")))
print(probe("10.9.8.7", 7001), own.accept()[0].getsockname()[0], probe("10.9.8.7", 7002))
try: socket.socket().bind(("192.0.2.1", 0))
except OSError as error: print(error.strerror)"#;
    isolated(|_| {
        let server = Server::echo(7000);
        let rules = ["--allow", "host.cinderbox.internal:7000", "--allow", "host.cinderbox.internal:7001"];
        let outcome = python(&rules, &format!("{ASK}{PROBES}")).finish();
        let expected =
            "open refused refused refused\n111 refused\nopen 10.9.8.7 refused\nCannot assign requested address\n";
        assert_eq!((outcome.exited(0).text().as_str(), server.connections()), (expected, 1));
    });
}

#[test]
fn records_are_looked_up_only_under_a_rule_that_names_their_domain() {
    const DIG: &str = r#"import ctypes
def dig(name, kind):
    reply = ctypes.create_string_buffer(4096)
    end = ctypes.CDLL(None).res_query(name.encode(), 1, kind, reply, 4096)
    print(name, reply.raw[3] & 15, reply.raw[7], reply.raw[11], reply.raw[max(end - 12, 0):max(end, 0)])
dig("_m._tcp.c.db.test", 33); dig("db.test", 15); dig("c.db.test", 16); dig("absent.db.test", 16)
dig("a.test", 16); dig("_http._tcp.web.test", 33)"#;
    let named = r"_m._tcp.c.db.test 0 1 0 b'\x02n1\x02db\x04test\x00'
db.test 0 1 0 b'\x02mx\x02db\x04test\x00'
c.db.test 0 4 0 b'tttttttttttt'
absent.db.test 3 0 0 b''
a.test 3 0 0 b''
_http._tcp.web.test 0 0 0 b''
";
    isolated(|resolver| {
        let under_any = python(&["--allow", "*"], DIG).ok();
        assert!(
            under_any.lines().all(|line| line.ends_with(" 0 0 0 b''")) && resolver.names().is_empty(),
            "{under_any}"
        );
        let outcome = python(&["--allow", "**.db.test", "--allow", "db.test", "--allow", "web.test"], DIG).finish();
        assert_eq!(outcome.exited(0).text(), named);
        assert_eq!(outcome.said("denied a.test").stderr.lines().count(), 1);
        assert_eq!(resolver.names(), ["_m._tcp.c.db.test", "absent.db.test", "c.db.test", "db.test"]);
    });
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_sandbox_has_1024_connections_and_is_still_in_order_when_all_are_full() {
    const CLIENT: &str = "import os, time
to = (socket.gethostbyname('host.cinderbox.internal'), 7000)
held = [socket.socket() for _ in range(1024)]
for s in held: s.setblocking(False); s.connect_ex(to)
for s in held: s.setblocking(True); assert s.recv(1) == b'+'
os.mkfifo('/in'); os.mkfifo('/out'); print()
open('/in').read()
with open('/out', 'w') as out:
    print(ask(to), len(held[-1].recv(1 << 16, socket.MSG_WAITALL)), file=out)
    held.pop().close()
    while ask(to) == 'refused': time.sleep(0.1)";
    isolated(|_| {
        let files = rustix::process::getrlimit(Resource::Nofile);
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
        let server = Server::start(7000, |mut stream| {
            stream
                .write_all(&[b'+'; 80 << 10])
                .and_then(|()| std::io::copy(&mut stream, &mut std::io::sink()).map(drop))
        });
        let home = Home::with_template();
        let create = home.cinderbox(&["create", "--allow", "host.cinderbox.internal:7000"]).after("ulimit -Sn 1024");
        let guest = home.guest(create.ok().trim());
        guest.start_python(&format!("{ASK}{CLIENT}"));
        guest.save("full");
        let outcome = guest.exec(&[], &["sh", "-c", "echo > /in; cat /out"]).finish();
        assert_eq!(outcome.exited(0).said("1024 connections are open").text(), "refused 65536\n");
        assert_eq!((server.connections(), home.run(&["--from", "full"], &["echo"]).ok()), (1025, "\n".into()));
    });
}

#[test]
fn a_published_port_reaches_a_server_on_whichever_address_it_has_bound() {
    const SERVERS: &str = "import socket, threading
def serve(listener):
    while True:
        with listener.accept()[0] as s: s.sendall(s.makefile('rb').read().upper())
for address, family in [(('127.0.0.1', 81), 2), (('::1', 82), 10), (('', 83), 2), (('127.0.1.1', 85), 2), (('198.19.255.254', 86), 2), (('::ffff:127.0.0.9', 87), 10)]:
    threading.Thread(target=serve, args=[socket.create_server(address, family=family, dualstack_ipv6=address[1] == 87)]).start()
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

        let guest =
            home.create(&["-p", "81", "-p", "8082:82", "-p", "0:83", "-p", "84", "-p", "85", "-p", "86", "-p", "87"]);
        guest.start_python(SERVERS);
        let ports = guest.inspect()["grants"]["ports"].clone();
        let chosen = ports[2].as_str().unwrap().strip_suffix(":83").unwrap().parse().unwrap();
        assert_eq!([81, 8082, chosen, 85, 86, 87].map(|port| exchange(port).unwrap()), ["HELLO"; 6]);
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
            assert_eq!(fates(&bare).said("--allow a.test:7000").text(), "reset refused");
        }
        assert!(home.cinderbox(&["logs", &bare.name]).ok().contains("network: denied a.test:7000"));

        let new_rules = ["b.test:7000", "127.0.0.1:7000"];
        let sandbox = Store::at(home.root()).unwrap().sandbox(&parent.name).unwrap();
        sandbox.set_allowed(&new_rules.map(|rule| rule.parse().unwrap())).unwrap();
        assert_eq!(fates(&parent).text(), "reset refused");
        let late = parent.fork(1).remove(0);
        assert_eq!(late.inspect()["grants"]["allow"], json!(new_rules));
        assert_eq!([&parent, &late, &early].map(|guest| ask(guest, "b.test", 7000)), ["echo", "echo", "unknown"]);
        assert_eq!(events(&log, "rules", &["allow"]), [json!([new_rules])]);
    });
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
