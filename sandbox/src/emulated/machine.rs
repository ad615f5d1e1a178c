//! The emulated host's process, from scripts that are embedded in the library.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io};

use rustix::fs::{Mode, OFlags, fcntl_getfl, fcntl_setfl};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal, setsid};
use rustix::stdio;

use super::files::Shown;
use super::inside::{PROGRAM, STORE};
use crate::base::{Context, Error, ErrorKind, Result};
use crate::store::Store;
use crate::store::setup::Recipe;
use crate::store::staging::Staging;

const SCRIPTS: Recipe = &[
    ("host", include_str!("../../../emulator/host")),
    ("build", include_str!("../../../emulator/build")),
    ("debian", include_str!("../../../emulator/debian")),
    ("init", include_str!("../../../emulator/init")),
];
/// All that the scripts and QEMU see of the environment.
const VARIABLES: [&str; 4] = ["PATH", "HOME", "XDG_CACHE_HOME", "CINDERBOX_EMULATOR_KERNEL"];

/// Checks for the emulator's tools, and fetches its kernel unless that is in the user's cache.
pub fn prepare(store: &Store) -> Result<()> {
    prepared(store).map(drop)
}

fn prepared(store: &Store) -> Result<Staging> {
    let scripts = store.write_out(SCRIPTS)?;
    // The download may need the user's proxy settings.
    let mut host = Command::new("bash");
    host.arg(scripts.path().join("host")).arg("--prepare").envs(cache(store));
    if !host.stdin(Stdio::null()).stdout(Stdio::null()).status().to("start bash")?.success() {
        let remedy = "mend what the lines above name, and try again";
        return Err(Error::new(ErrorKind::Host, "cannot prepare the emulated host", remedy));
    }
    Ok(scripts)
}

/// A service may have no home folder.
fn cache(store: &Store) -> Option<(&'static str, PathBuf)> {
    let is_unset = |name| env::var_os(name).is_none_or(|value| value.is_empty());
    (is_unset("HOME") && is_unset("XDG_CACHE_HOME")).then(|| ("XDG_CACHE_HOME", store.root().join("cache")))
}

/// Ends when it is dropped, and with the thread that started it.
pub struct Machine {
    host: Child,
    _scripts: Staging,
}

impl Machine {
    /// Also returns the channel to this program's copy inside.
    pub fn start(store: &Store, shown: &Shown, stdin: bool) -> Result<(Self, UnixStream)> {
        let scripts = prepared(store)?;
        let (ours, theirs) = UnixStream::pair().to("create a socket")?;
        let (channel, parent) = (theirs.as_raw_fd(), getpid());
        // Beyond the guest's own: page tables, a kernel, this program and a cache of files.
        let memory = (shown.shape.memory + shown.shape.memory / 16) / (1 << 20) + 512;

        let mut host = Command::new("bash");
        host.env_clear().envs(VARIABLES.iter().filter_map(|name| Some((name, env::var_os(name)?)))).envs(cache(store));
        host.arg(scripts.path().join("host")).args(["--deadline", "0", "--memory", &format!("{memory}M")]);
        host.args(["--channel", &channel.to_string()]).arg("--disk").arg(&shown.store).arg(STORE);
        host.arg("--read").arg(&shown.links).arg("--ram").arg(env::current_exe().to("find this program")?).arg(PROGRAM);
        let libraries = libraries();
        for library in &libraries {
            host.arg("--ram").args([library, library]);
        }
        let folders = env::join_paths(libraries.iter().filter_map(|library| library.parent())).unwrap_or_default();
        host.arg("--env").arg([OsStr::new("LD_LIBRARY_PATH"), &folders].join(OsStr::new("=")));
        host.args(["--", PROGRAM]).stdin(if stdin { blocking(stdio::stdin())? } else { Stdio::null() });
        host.stdout(blocking(stdio::stdout())?).stderr(blocking(stdio::stderr())?);

        let follow_parent = move || {
            // A terminal's signals are for the command, and would end QEMU.
            setsid()?;
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // SAFETY: `theirs` is open until the child has started.
            rustix::io::fcntl_setfd(unsafe { BorrowedFd::borrow_raw(channel) }, rustix::io::FdFlags::empty())?;
            if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Other.into()) }
        };
        // SAFETY: `follow_parent` makes only system calls, and allocates nothing.
        unsafe { host.pre_exec(follow_parent) };
        Ok((Self { host: host.spawn().to("start bash")?, _scripts: scripts }, ours))
    }

    /// The exit status of a host that is about to end.
    pub fn wait_a_moment(&mut self) -> Option<i32> {
        let began = Instant::now();
        while began.elapsed() < Duration::from_secs(10) {
            match self.host.try_wait().ok()? {
                Some(status) => return status.code(),
                None => std::thread::sleep(Duration::from_millis(5)),
            }
        }
        None
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // On SIGTERM, the script waits until QEMU has gone.
        if let Ok(None) = self.host.try_wait() {
            let _ = rustix::process::kill_process(rustix::process::Pid::from_child(&self.host), Signal::TERM);
            self.wait_a_moment();
        }
        let _ = self.host.kill().and_then(|()| self.host.wait());
    }
}

/// The relays would give up on a stream that the caller left non-blocking. Its flags are the caller's too, so it is
/// opened anew.
fn blocking(stream: BorrowedFd<'_>) -> Result<Stdio> {
    let flags = fcntl_getfl(stream).to("inspect a standard stream")?;
    if !flags.contains(OFlags::NONBLOCK) || rustix::fs::tell(stream).is_ok() {
        return Ok(Stdio::inherit());
    }
    let path = format!("/proc/self/fd/{}", stream.as_raw_fd());
    let own = rustix::fs::open(path, flags | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty());
    let own = own.and_then(|own| fcntl_setfl(&own, flags - OFlags::NONBLOCK).map(|()| own.into()));
    own.to("use a non-blocking stream with --emulate").map_err(|error| error.with_remedy("pipe it through `cat`"))
}

/// This program's loader and shared libraries, by the names under which they were loaded. A static one has none.
fn libraries() -> Vec<PathBuf> {
    extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: glibc passes an entry whose name is a C string, and the vector from below.
        let (name, found) = unsafe { (CStr::from_ptr((*info).dlpi_name), &mut *found.cast::<Vec<PathBuf>>()) };
        found.extend(
            Some(Path::new(OsStr::from_bytes(name.to_bytes())).into()).filter(|path: &PathBuf| path.is_absolute()),
        );
        0
    }
    let mut found: Vec<PathBuf> = Vec::new();
    // SAFETY: `note` uses the vector only during this call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut found).cast()) };
    found
}
