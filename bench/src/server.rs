//! A `cinderbox serve` of the benchmark's own, and a small client for it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use cinderbox_sandbox::{Result, printable};
use rustix::process::{Pid, Signal};
use serde_json::Value;

use crate::session::Session;
use crate::workload::MEMORY_MIB;
use crate::{Context, failure};

/// A request to a sandbox.
pub struct Call<'a> {
    pub route: &'a str,
    pub headers: &'a str,
    pub body: &'a [u8],
    /// A part of the right reply.
    pub expected: &'a str,
}

/// Stopped when dropped.
pub struct Server {
    child: Child,
    address: String,
    /// The header with its API key.
    key: String,
}

impl Server {
    pub fn start(session: &Session, arguments: &[&str]) -> Result<Self> {
        let (folder, store) = (session.bench_store.folder(), session.bench_store.store.root());
        let (policy, log) = (folder.join("server.toml"), folder.join("server.log"));
        std::fs::write(&policy, format!("memory = '{MEMORY_MIB}M'")).to("write a policy")?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("cinderbox").args(["serve", "--listen", "127.0.0.1:0", "--policy"]).arg(policy).args(arguments);
        command.env("CINDERBOX_HOME", store).env_remove("CINDERBOX_API_KEY").stdin(Stdio::null());
        command.stdout(Stdio::piped()).stderr(std::fs::File::create(&log).to("create a log")?);
        let child = command.spawn().to("start the server")?;
        let (mut server, mut line) = (Self { child, address: String::new(), key: String::new() }, String::new());
        let stdout = server.child.stdout.take().expect("it is piped");
        BufReader::new(stdout).read_line(&mut line).to("hear from the server")?;
        let Some((_, address)) = line.trim().split_once("//") else {
            let log = printable(&std::fs::read(log).unwrap_or_default());
            return Err(failure(format!("the server did not start\n{}", log.trim_end()), ""));
        };
        let key = std::fs::read_to_string(store.join("server/key")).to("read the server's key")?;
        (server.address, server.key) = (address.into(), format!("x-api-key: {}", key.trim()));
        Ok(server)
    }

    pub fn call(&self, route: &str) -> Result<String> {
        exchange(&mut self.connect()?, route, &self.key, b"")
    }

    /// Creates a sandbox, and makes one call to it on the same connection. Returns its id.
    pub fn create_and_call(&self, template: &str, call: &Call<'_>) -> Result<String> {
        let (mut socket, wish) = (self.connect()?, format!(r#"{{"templateID":"{template}"}}"#));
        let created = exchange(&mut socket, "POST /v2/sandboxes", &self.key, wish.as_bytes())?;
        let created: Value = serde_json::from_str(&created).to("read the server's reply")?;
        let [id, token] = ["sandboxID", "envdAccessToken"].map(|field| created[field].as_str().unwrap_or_default());
        let headers = format!("e2b-sandbox-id: {id}\r\nx-access-token: {token}\r\n{}", call.headers);
        let events = exchange(&mut socket, call.route, &headers, call.body)?;
        match events.contains(call.expected) {
            true => Ok(id.into()),
            false => Err(failure(format!("{} failed in the guest: {}", call.route, printable(events.as_bytes())), "")),
        }
    }

    fn connect(&self) -> Result<BufReader<TcpStream>> {
        TcpStream::connect(&self.address).map(BufReader::new).to("connect to the server")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (rustix::process::kill_process(Pid::from_child(&self.child), Signal::TERM), self.child.wait());
    }
}

/// The whole body of a reply that says the request succeeded.
fn exchange(socket: &mut BufReader<TcpStream>, route: &str, headers: &str, body: &[u8]) -> Result<String> {
    let head = format!("{route} HTTP/1.1\r\nhost: localhost\r\n{headers}\r\ncontent-length: {}\r\n\r\n", body.len());
    socket.get_mut().write_all(&[head.as_bytes(), body].concat()).to("write to the server")?;
    let (head, body) = read_reply(socket).to("hear from the server")?;
    match head.starts_with("HTTP/1.1 2") {
        true => Ok(String::from_utf8_lossy(&body).into()),
        false => Err(failure(format!("the server refused {route}: {}", printable(&body)), "")),
    }
}

fn read_reply(socket: &mut impl BufRead) -> io::Result<(String, Vec<u8>)> {
    let (mut head, mut body) = (String::new(), Vec::new());
    while !head.ends_with("\r\n\r\n") {
        if socket.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let len = crate::family::numbers(&head, "content-length:").sum();
    socket.take(len).read_to_end(&mut body)?;
    let mut has_chunks = head.contains("transfer-encoding: chunked");
    while has_chunks {
        let mut line = String::new();
        socket.read_line(&mut line)?;
        let len = u64::from_str_radix(line.trim(), 16).map_err(io::Error::other)?;
        socket.take(len).read_to_end(&mut body)?;
        socket.read_line(&mut line)?;
        has_chunks = len > 0;
    }
    Ok((head, body))
}
