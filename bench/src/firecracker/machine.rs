//! One Firecracker process with its folder, and the sockets that lead to it and to its guest.
//!
//! Every wait here blocks on the event itself. A poll with sleeps would count against Firecracker.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use cinderbox_protocol::{AGENT_PORT, READY_PORT};
use cinderbox_sandbox::testing::bench::TIMEOUT;
use cinderbox_sandbox::{Error, Result, printable};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::inotify;
use rustix::process::{Pid, PidfdFlags};
use serde_json::Value;

use crate::{Context, failure};

/// Files in its working folder. A snapshot records these names, so each clone needs a folder of its own.
pub const SCRATCH: &str = "scratch";
pub const VSOCK: &str = "vsock";
pub const API: &str = "api";
const LOG: &str = "log";

/// Dropping it kills and reaps the process, and removes the folder.
pub struct Machine<'a> {
    binary: &'a Path,
    pub folder: PathBuf,
    handle: File,
    origin: File,
    log: File,
    /// Where the agent announces itself after a boot.
    knocks: UnixListener,
    /// Tells of the API's socket. It stays open, since closing it waits for a grace period.
    creations: OwnedFd,
    child: Option<Child>,
    api: Option<BufReader<UnixStream>>,
}

impl<'a> Machine<'a> {
    /// Has `furnish` fill the new `folder`, and does all else that can be done before the clock starts.
    pub fn prepare(binary: &'a Path, folder: PathBuf, furnish: impl Fn(&Path) -> io::Result<()>) -> Result<Self> {
        let prepare = || -> io::Result<Self> {
            fs::create_dir(&folder)?;
            furnish(&folder)?;
            let (handle, log) = (File::open(&folder)?, File::create(folder.join(LOG))?);
            let knocks = UnixListener::bind(short_path(&handle, &format!("{VSOCK}_{READY_PORT}")))?;
            let creations = inotify::init(inotify::CreateFlags::CLOEXEC)?;
            inotify::add_watch(&creations, &folder, inotify::WatchFlags::CREATE | inotify::WatchFlags::ONESHOT)?;
            let origin = File::open(".")?;
            Ok(Self { binary, folder, handle, origin, log, knocks, creations, child: None, api: None })
        };
        prepare().to("prepare a folder for Firecracker")
    }

    pub fn spawn(&mut self, arguments: &[&str]) -> Result<()> {
        // `Command::current_dir` may take the slow way of a full fork, so this process steps in and out by itself.
        static WORKING_FOLDER: Mutex<()> = Mutex::new(());
        let mut spawn = || -> io::Result<()> {
            let mut command = Command::new(self.binary);
            command.args(["--level", "Error"]).args(arguments).env_clear().stdin(Stdio::null());
            command.stdout(self.log.try_clone()?).stderr(self.log.try_clone()?);
            let _turn = WORKING_FOLDER.lock();
            rustix::process::fchdir(&self.handle)?;
            let spawned = command.spawn().map(|child| self.child = Some(child));
            rustix::process::fchdir(&self.origin)?;
            spawned
        };
        spawn().to("start Firecracker")
    }

    pub fn wait_for_agent(&self) -> Result<()> {
        self.wait_for(&self.knocks).map_err(|error| self.explain(format_args!("its guest did not boot: {error}")))
    }

    pub fn wait_for_api(&mut self) -> Result<()> {
        let connect = || {
            self.wait_for(&self.creations)?;
            let deadline = crate::workload::now() + TIMEOUT;
            loop {
                match self.connect(API) {
                    // The socket appears one system call before it listens.
                    Err(error)
                        if error.kind() == io::ErrorKind::ConnectionRefused && crate::workload::now() < deadline =>
                    {
                        std::thread::yield_now();
                    }
                    other => return other,
                }
            }
        };
        let socket = connect().map_err(|error| self.explain(format_args!("its API did not come up: {error}")))?;
        self.api = Some(BufReader::new(socket));
        Ok(())
    }

    /// Makes a request such as `PUT /snapshot/load`, whose only good answer has no content.
    pub fn request(&mut self, line: &str, body: &Value) -> Result<()> {
        let api = self.api.as_mut().expect("the API is connected first");
        let body = body.to_string();
        let request = format!(
            "{line} HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let mut exchange = || {
            api.get_mut().write_all(request.as_bytes())?;
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") && api.read_line(&mut head)? > 0 {}
            match head.starts_with("HTTP/1.1 204") {
                true => Ok(()),
                false => Err(io::Error::other(format!("it answered {:?}", String::from_utf8_lossy(api.buffer())))),
            }
        };
        exchange().map_err(|error| self.explain(format_args!("{line}: {error}")))
    }

    /// A stream to the agent, after the handshake that Firecracker requires.
    pub fn connect_to_agent(&self) -> Result<UnixStream> {
        let connect = || {
            let mut socket = self.connect(VSOCK)?;
            socket.write_all(format!("CONNECT {AGENT_PORT}\n").as_bytes())?;
            // The agent is silent until it is asked, so nothing follows the line.
            let mut answer = [0; 32];
            let len = socket.read(&mut answer)?;
            match answer.starts_with(b"OK ") && answer[..len].ends_with(b"\n") {
                true => Ok(socket),
                false => Err(io::Error::from(io::ErrorKind::ConnectionRefused)),
            }
        };
        connect().map_err(|error| self.explain(format_args!("cannot reach the agent: {error}")))
    }

    /// One of KVM's counters for its guest, if this user may read debugfs.
    pub fn counter(&self, name: &str) -> Option<u64> {
        let prefix = format!("{}-", self.child.as_ref()?.id());
        let mut guests = fs::read_dir("/sys/kernel/debug/kvm").ok()?.flatten();
        let guest = guests.find(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))?;
        fs::read_to_string(guest.path().join(name)).ok()?.trim().parse().ok()
    }

    /// Returns without waiting for the teardown.
    pub fn kill(&mut self) {
        let _ = self.child.as_mut().map(Child::kill);
    }

    pub fn kill_and_wait(&mut self) {
        self.kill();
        let _ = self.child.as_mut().map(Child::wait);
    }

    pub fn explain(&self, problem: impl std::fmt::Display) -> Error {
        let log = fs::read(self.folder.join(LOG)).unwrap_or_default();
        let tail = printable(&log[log.len().saturating_sub(2000)..]);
        let message = format!("Firecracker failed: {problem}\n{}", tail.trim_end());
        failure(message, "give --firecracker a binary of version 1.16 that works on this host")
    }

    fn connect(&self, name: &str) -> io::Result<UnixStream> {
        let socket = UnixStream::connect(short_path(&self.handle, name))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(socket)
    }

    fn wait_for(&self, readable: &impl AsFd) -> io::Result<()> {
        let child = self.child.as_ref().expect("it is spawned first");
        let exit = rustix::process::pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
        let mut events = [PollFd::new(readable, PollFlags::IN), PollFd::new(&exit, PollFlags::IN)];
        match rustix::event::poll(&mut events, Timespec::try_from(TIMEOUT).ok().as_ref())? {
            0 => Err(io::ErrorKind::TimedOut.into()),
            _ if events[1].revents().is_empty() => Ok(()),
            _ => Err(io::Error::other("it exited")),
        }
    }
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        self.kill_and_wait();
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// A socket's address holds only 107 bytes.
fn short_path(folder: &File, name: &str) -> String {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd())
}
