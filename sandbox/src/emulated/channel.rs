//! What this program and its copy in the emulated host tell each other: CBOR, each message after its length.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use cinderbox_protocol::Bytes;
use cinderbox_snapshot::{CpuBaseline, Mount};
use minicbor::{Decode, Encode};

use crate::base::to_bytes;
use crate::types::{Command, Limits, Options, Report};

/// Twice the limit on a command's arguments and variables.
const MAX_LEN: u32 = 4 << 20;

/// The first message in. That host's store has its own names for the images and the kernel.
#[derive(Encode, Decode)]
pub struct Task {
    #[n(0)]
    snapshot: Option<String>,
    #[n(1)]
    cold: bool,
    #[n(2)]
    size: (Option<u8>, Option<u64>, Option<u64>),
    #[n(3)]
    limits: Limits,
    #[n(4)]
    console: bool,
    #[n(5)]
    argv: Vec<Bytes>,
    #[n(6)]
    env: Vec<(Bytes, Bytes)>,
    #[n(7)]
    workdir: Option<Bytes>,
    #[n(8)]
    user: Option<String>,
    #[n(9)]
    stdin: bool,
    #[n(10)]
    timeout: Option<Duration>,
    #[n(11)]
    cpu_baseline: Option<CpuBaseline>,
    #[n(12)]
    with_entrypoint: bool,
    /// The path of each mount, whose image is called by its place in this list.
    #[n(13)]
    mounts: Vec<Bytes>,
}

/// The later messages in.
#[derive(Encode, Decode)]
pub enum Order {
    /// Answers `Prepared` and `Ended`.
    #[n(0)]
    Proceed,
    /// Its number, and whether it is for the command's whole group.
    #[n(1)]
    Signal(#[n(0)] u8, #[n(1)] bool),
}

/// The messages out.
#[derive(Encode, Decode)]
pub enum News {
    /// With the name of a new template, whose state and layers follow.
    #[n(0)]
    Prepared(#[n(0)] Option<String>),
    #[n(1)]
    Started,
    #[n(2)]
    Ended(#[n(0)] Box<Report>),
}

impl Task {
    pub fn new(options: &Options, command: &Command, timeout: Duration) -> Self {
        Self {
            snapshot: options.snapshot.clone(),
            // Nothing there could tell that a user's kernel has changed since a template was made of it.
            cold: options.cold || options.kernel.is_some(),
            size: (options.cpus, options.memory, options.disk),
            limits: Limits { timeout, ..options.limits() },
            console: options.console,
            argv: command.argv.iter().map(to_bytes).collect(),
            env: command.env.iter().map(|(name, value)| (to_bytes(name), to_bytes(value))).collect(),
            workdir: command.workdir.as_ref().map(to_bytes),
            user: command.user.clone(),
            stdin: command.stdin,
            timeout: command.timeout,
            cpu_baseline: options.cpu_baseline,
            with_entrypoint: command.with_entrypoint,
            mounts: options.mounts.iter().map(|mount| to_bytes(&mount.path)).collect(),
        }
    }

    pub fn unpack(self) -> (Options, Command) {
        // What it learned would go with the emulated host.
        let mut options = Options::default().no_learning(true);
        (options.snapshot, options.cold, options.console) = (self.snapshot, self.cold, self.console);
        (options.cpus, options.memory, options.disk) = self.size;
        options.cpu_baseline = self.cpu_baseline;
        let Limits { timeout, pids, cpu_time, strict_jail, .. } = self.limits;
        (options.start_timeout, options.pids, options.cpu_time, options.strict_jail) =
            (Some(timeout), pids, cpu_time, strict_jail);
        let text = |bytes: &Bytes| OsString::from(OsStr::from_bytes(bytes));
        for (index, path) in self.mounts.iter().enumerate() {
            options = options.mount(Mount::file_name(index), text(path));
        }
        let command = Command {
            argv: self.argv.iter().map(text).collect(),
            env: self.env.iter().map(|(name, value)| (text(name), text(value))).collect(),
            workdir: self.workdir.as_ref().map(text).map(Into::into),
            user: self.user,
            stdin: self.stdin,
            terminal: None,
            timeout: self.timeout,
            with_entrypoint: self.with_entrypoint,
        };
        (options, command)
    }
}

pub fn send(to: &mut impl Write, message: &impl Encode<()>) -> io::Result<()> {
    let body = minicbor::to_vec(message).expect("a Vec accepts every write");
    let len = u32::try_from(body.len()).map_err(io::Error::other)?;
    to.write_all(&[&len.to_le_bytes()[..], &body].concat())
}

pub fn receive<T: for<'a> Decode<'a, ()>>(from: &mut impl Read) -> io::Result<T> {
    let mut len = [0; 4];
    from.read_exact(&mut len)?;
    let len @ ..=MAX_LEN = u32::from_le_bytes(len) else { return Err(io::ErrorKind::InvalidData.into()) };
    let mut body = vec![0; len as usize];
    from.read_exact(&mut body)?;
    minicbor::decode(&body).map_err(|_| io::ErrorKind::InvalidData.into())
}
