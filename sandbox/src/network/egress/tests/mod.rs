//! Real clients and servers on loopback, with an [`Egress`] between them.

mod http2;
#[path = "../../../../../tests/fixtures/https.rs"]
mod https;
mod passing;
mod proxies;
mod secrets;

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use tempfile::TempDir;

use super::resolve::Resolver;
use super::{Denial, Egress, Name, Outcome, Owner, Target, Unreplaced};
use crate::store::Store;
use crate::types::policy::ProxySettings;
use crate::types::{Grants, Secret};

/// It only keeps a failing test from hanging.
const DEADLINE: Duration = Duration::from_secs(60);

/// Settings under which `*.test` resolves to 127.0.0.1, and nothing else resolves.
struct Setup {
    folder: TempDir,
    secrets: Vec<Secret>,
    proxy_settings: ProxySettings,
    lookups: Arc<Mutex<Vec<String>>>,
}

/// A port whose connections go where a guest's would.
struct Door {
    egress: Arc<Egress>,
    port: u16,
    endings: mpsc::Receiver<Result<Outcome, Denial>>,
    warnings: mpsc::Receiver<String>,
}

impl Owner for mpsc::Sender<String> {
    async fn stopped(&self) {
        std::future::pending().await
    }

    async fn warn(&self, unreplaced: Unreplaced) {
        let _ = self.send(unreplaced.to_string());
    }
}

impl Setup {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let proxy_settings =
            ProxySettings { certificate_file: Some(folder.path().join("root.pem")), ..Default::default() };
        Self { folder, secrets: Vec::new(), proxy_settings, lookups: Arc::default() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn door(&self, rules: &str, host: &str, port: u16) -> Door {
        let allow = rules.split_whitespace().map(|rule| rule.parse().unwrap()).collect();
        let proxy_settings = Some(self.proxy_settings.clone());
        let grants = Grants { allow, secrets: self.secrets.clone(), proxy_settings, ..Grants::default() };
        // As a supervisor gets them.
        let grants = minicbor::decode(&minicbor::to_vec(grants).unwrap()).unwrap();
        let mut egress = Egress::new(&Store::at(self.folder.path()).unwrap(), &grants).unwrap();
        let lookups = self.lookups.clone();
        egress.resolver = Resolver::new(Arc::new(move |name: &Name| {
            lookups.lock().unwrap().push(name.to_string());
            name.as_str().ends_with(".test").then(|| vec![[127, 0, 0, 1].into()]).ok_or(io::Error::other("unknown"))
        }));
        let (egress, target) = (Arc::new(egress), Target::new(host).unwrap());
        let (shared, (ended, endings)) = (egress.clone(), mpsc::channel());
        let (warned, warnings) = mpsc::channel();
        // Each connection's thread drives it in turn.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let door = https::serve(move |guest| {
            guest.set_nonblocking(true).unwrap();
            let ending = runtime.block_on(async {
                let upstream = shared.open(target.clone(), port).await?;
                Ok(shared.relay(guest.as_fd(), upstream, &warned).await)
            });
            drop(guest);
            let _ = ended.send(ending);
        });
        Door { egress, port: door, endings, warnings }
    }
}

impl Door {
    fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).and(stream.set_nodelay(true)).unwrap();
        stream
    }

    /// Sends `bytes`, closes that direction, and returns what comes back.
    fn exchange(&self, bytes: impl AsRef<[u8]>) -> String {
        let (mut stream, mut answer) = (self.connect(), Vec::new());
        let _ = stream.write_all(bytes.as_ref()).and_then(|()| stream.shutdown(Shutdown::Write));
        let _ = stream.read_to_end(&mut answer);
        String::from_utf8_lossy(&answer).into()
    }

    /// curl, whose every connection comes here.
    fn curl(&self, root: PathBuf) -> Command {
        let mut curl = Command::new("curl");
        curl.args(["-q", "-sS", "--max-time", "60", "--noproxy", "*", "--cacert"]).arg(root);
        curl.args(["--connect-to", &format!("::127.0.0.1:{}", self.port)]);
        curl
    }

    fn outcome(&self) -> Outcome {
        self.endings.recv_timeout(DEADLINE).unwrap().unwrap()
    }

    /// The next connection's denial, early or late, as the user reads it.
    fn denial(&self) -> String {
        let ending = self.endings.recv_timeout(DEADLINE).unwrap();
        ending.map_or_else(|denial| denial, |outcome| outcome.denial.unwrap()).to_string()
    }
}

fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A server that nobody should reach.
struct Untouched(TcpListener, u16);

impl Untouched {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        Self(listener, port)
    }

    fn check(&self) {
        assert_eq!(self.0.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
    }
}

/// Answers with all that it got, once the client has closed its direction.
fn echo_server() -> u16 {
    https::serve(|mut stream| {
        let mut bytes = Vec::new();
        let _ = stream.read_to_end(&mut bytes).and_then(|_| stream.write_all(&bytes));
    })
}
