//! A private network for one test, with a resolver and servers on its loopback.

use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::{env, thread};

use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::Scratch;
use super::https::read_head;

const INSIDE: &str = "CINDERBOX_TEST_IS_ISOLATED";

/// Runs the calling test again in user, mount and network namespaces of its own, and `body` there. It can reach
/// nothing of the machine, may listen on any port, and resolves names through the resolver that it is given.
pub fn isolated(body: impl FnOnce(&Resolver)) {
    if env::var_os(INSIDE).is_some() {
        raise_loopback();
        return body(&Resolver::start());
    }
    let (scratch, test) = (Scratch::new(), thread::current().name().unwrap().to_owned());
    scratch.file("resolv.conf", "nameserver 127.0.0.1\n");
    scratch.file("hosts", "127.0.0.1 localhost\n");
    let script = r#"for file in resolv.conf hosts; do mount --bind "$0/$file" /etc/$file; done; exec "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "--net", "sh", "-ec", script]).arg(scratch.root());
    command
        .arg(env::current_exe().unwrap())
        .args(["--exact", &test, "--include-ignored", "--nocapture"])
        .env(INSIDE, "1");
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().to_lowercase().ends_with("_proxy")) {
        command.env_remove(name);
    }
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}\n{stderr}");
}

fn raise_loopback() {
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
    let up = libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: 1 } };
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    // SAFETY: this request reads one `ifreq`.
    assert_eq!(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const up) }, 0);
}

/// Says that every name under `.test` is 127.0.0.1 and has the same [`records`], and that no other exists.
pub struct Resolver(Arc<Mutex<Vec<String>>>);

impl Resolver {
    fn start() -> Self {
        let (socket, asked) = (UdpSocket::bind("127.0.0.1:53").unwrap(), Arc::<Mutex<Vec<String>>>::default());
        let resolver = Self(Arc::clone(&asked));
        thread::spawn(move || {
            let mut query = [0; 512];
            while let Ok((_, client)) = socket.recv_from(&mut query) {
                let (mut labels, mut at) = (Vec::new(), 12);
                while let len @ 1.. = usize::from(query[at]) {
                    labels.push(String::from_utf8_lossy(&query[at + 1..][..len]));
                    at += 1 + len;
                }
                let name = labels.join(".");
                let (exists, kind) = (name.ends_with(".test") && !name.starts_with("absent."), query[at + 2]);
                asked.lock().unwrap().push(name);
                let record = |kind: u8, data: &Vec<u8>| {
                    [&[0xc0, 12, 0, kind, 0, 1, 0, 0, 0, 0, 0, data.len().try_into().unwrap()], &data[..]].concat()
                };
                let found: Vec<_> = records(kind).iter().filter(|_| exists).map(|data| record(kind, data)).collect();
                let (code, count) = (if exists { 0x80 } else { 0x83 }, found.len().try_into().unwrap());
                let (head, additional) = ([0x85, code, 0, 1, 0, count, 0, 0, 0, 1], record(1, &vec![10, 0, 0, 1]));
                let answer = [&query[..2], &head, &query[12..at + 5], &found.concat(), &additional];
                socket.send_to(&answer.concat(), client).unwrap();
            }
        });
        resolver
    }

    /// The names that it has been asked for, sorted and each once.
    pub fn names(&self) -> Vec<String> {
        self.0.lock().unwrap().iter().cloned().collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }
}

/// The data for each type of record. The names in it are compressed, and the text does not fit into 512 bytes.
fn records(kind: u8) -> Vec<Vec<u8>> {
    match kind {
        1 => vec![vec![127, 0, 0, 1]],
        15 => vec![b"\0\x0a\x02mx\xc0\x0c".into()],
        16 => vec![[&[200], &[b't'; 200][..]].concat(); 4],
        33 => vec![b"\0\0\0\0\x1b\x58\x02n1\x02db\x04test\0".into()],
        _ => Vec::new(),
    }
}

/// Serves each connection to 127.0.0.1 on a thread, for as long as the process lives.
pub struct Server {
    connections: Arc<AtomicUsize>,
}

impl Server {
    pub fn start(port: u16, serve: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static) -> Self {
        let (listener, serve) = (TcpListener::bind((Ipv4Addr::LOCALHOST, port)).unwrap(), Arc::new(serve));
        rustix::net::listen(&listener, 2048).unwrap();
        let server = Self { connections: Arc::default() };
        let connections = Arc::clone(&server.connections);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                connections.fetch_add(1, Ordering::SeqCst);
                let serve = Arc::clone(&serve);
                thread::spawn(move || serve(stream));
            }
        });
        server
    }

    /// Sends back whatever it gets, and ends its direction after the client's.
    pub fn echo(port: u16) -> Self {
        Self::start(port, |stream| io::copy(&mut &stream, &mut &stream).map(drop))
    }

    /// HTTP, or HTTPS with `tls`. `respond` gets the head of a request, and gives the body unless it is a 404.
    pub fn web(
        port: u16,
        tls: Option<Arc<ServerConfig>>,
        respond: impl Fn(&str) -> Option<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        Self::start(port, move |mut stream| {
            let Some(tls) = &tls else { return exchange(&mut stream, &respond) };
            let mut stream = StreamOwned::new(ServerConnection::new(Arc::clone(tls)).unwrap(), stream);
            exchange(&mut stream, &respond)?;
            stream.conn.send_close_notify();
            stream.flush()
        })
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }
}

fn exchange(stream: &mut (impl Read + Write), respond: impl Fn(&str) -> Option<Vec<u8>>) -> io::Result<()> {
    let Some(head) = read_head(&mut BufReader::new(&mut *stream)) else { return Ok(()) };
    let (status, body) = respond(&head).map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
    let fields = format!("Content-Type: text/html\r\nContent-Length: {}\r\nConnection: close", body.len());
    stream.write_all(&[format!("HTTP/1.1 {status}\r\n{fields}\r\n\r\n").into_bytes(), body].concat())
}
