//! Starts a command's main process. All that the [`Child`] does is bound by the rules of [`vfork_into`].

use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char};
use std::os::fd::BorrowedFd;
use std::ptr;

use cinderbox_protocol::Failure;
use rustix::fs::{Access, Mode, OFlags};
use rustix::io::{self, Errno};
use rustix::process::{Pid, WaitOptions};

use super::accounts::Account;
use super::program::Program;
use super::scheduling;
use super::vfork::vfork_into;
use crate::error::{Context, Error, Result, check, last_errno};

const SHELL: &CStr = c"/bin/sh";

pub struct Plan<'a> {
    pub program: &'a Program,
    pub account: &'a Account,
    pub stdio: [BorrowedFd<'a>; 3],
    /// Whether standard input is to become the controlling terminal.
    pub has_terminal: bool,
    /// Must not be frozen, or the agent would wait for ever.
    pub cgroup: BorrowedFd<'a>,
}

/// Returns once the program runs, or the child that could not run it is gone.
pub fn spawn(plan: &Plan) -> Result<Pid> {
    let mut child =
        Child { plan, argv: pointers(Some(SHELL), &plan.program.argv), env: pointers(None, &plan.program.env) };
    let mut failure = None;
    let pid = match vfork_into(plan.cgroup, 0, &mut || failure = child.run().err()) {
        Err(Errno::AGAIN) => Err(Error::other("cannot create a process: the sandbox is at its limit of processes")),
        outcome => outcome.or_cannot("create a process"),
    }?;
    let Some(failure) = failure else { return Ok(pid) };
    // The child is already exiting, and its cgroup cannot be removed until it has.
    let _ = rustix::process::waitpid(Some(pid), WaitOptions::empty());
    Err(failure.explain(plan.program))
}

fn pointers(first: Option<&'static CStr>, strings: &[CString]) -> Vec<*const c_char> {
    first.into_iter().chain(strings.iter().map(CString::as_c_str)).map(CStr::as_ptr).chain([ptr::null()]).collect()
}

struct Child<'a> {
    plan: &'a Plan<'a>,
    /// The shell comes before the program's arguments, for a script without `#!`.
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
}

#[derive(Clone, Copy)]
enum ChildFailure {
    Setup(&'static str, Errno),
    Workdir(Errno),
    NotFound,
    MissingInterpreter,
    Exec(Errno),
}

impl Child<'_> {
    fn run(&mut self) -> std::result::Result<Infallible, ChildFailure> {
        let Plan { program, account, stdio: [stdin, stdout, stderr], has_terminal, .. } = *self.plan;
        let failed_to = |action| move |errno| ChildFailure::Setup(action, errno);
        rustix::process::setsid().map_err(failed_to("start a session"))?;
        rustix::stdio::dup2_stdin(stdin)
            .and_then(|()| rustix::stdio::dup2_stdout(stdout))
            .and_then(|()| rustix::stdio::dup2_stderr(stderr))
            .map_err(failed_to("connect the standard streams"))?;
        if has_terminal {
            rustix::process::ioctl_tiocsctty(stdin).map_err(failed_to("take the terminal"))?;
        }
        switch_to(account).map_err(failed_to("change the user"))?;
        if let Some(workdir) = &program.workdir {
            rustix::process::chdir(workdir.as_c_str()).map_err(ChildFailure::Workdir)?;
        }
        unblock_signals().map_err(failed_to("unblock signals"))?;
        // Last, because the agent waits for this process.
        scheduling::become_ordinary().map_err(failed_to("reset the priority"))?;
        Err(self.execute_any())
    }

    fn execute_any(&mut self) -> ChildFailure {
        let program = self.plan.program;
        let exists = |path: &CString| rustix::fs::access(path.as_c_str(), Access::EXISTS).is_ok();
        let mut denied = false;
        for path in &program.candidates {
            match self.execute(path) {
                Errno::NOENT | Errno::NOTDIR | Errno::NAMETOOLONG => {}
                // A folder in PATH that the user cannot enter says nothing about the program.
                Errno::ACCESS => denied |= !program.is_searched || exists(path),
                errno => return ChildFailure::Exec(errno),
            }
        }
        if denied {
            ChildFailure::Exec(Errno::ACCESS)
        } else if program.candidates.iter().any(exists) {
            ChildFailure::MissingInterpreter
        } else {
            ChildFailure::NotFound
        }
    }

    fn execute(&mut self, path: &CStr) -> Errno {
        // SAFETY: both arrays end with a null pointer, and point to strings in the plan.
        unsafe { libc::execve(path.as_ptr(), self.argv[1..].as_ptr(), self.env.as_ptr()) };
        let errno = last_errno();
        if errno == Errno::NOEXEC && is_plain_script(path) {
            let name = std::mem::replace(&mut self.argv[1], path.as_ptr());
            // SAFETY: as above.
            unsafe { libc::execve(SHELL.as_ptr(), self.argv.as_ptr(), self.env.as_ptr()) };
            self.argv[1] = name;
        }
        errno
    }
}

/// Whether it is text that names no interpreter. A shell would take the bytes of anything else for commands.
fn is_plain_script(path: &CStr) -> bool {
    let mut start = [0; 512];
    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    let is_binary = |byte: &u8| matches!(byte, 0..=6 | 0x0e..=0x1a | 0x7f);
    let len = file.and_then(|file| io::read(file, &mut start));
    len.is_ok_and(|len| !start.starts_with(b"#!") && !start[..len].iter().any(is_binary))
}

/// With raw system calls, because the C library's would try to change the agent's threads too.
fn switch_to(&Account { uid, gid, ref groups, .. }: &Account) -> io::Result<()> {
    rustix::thread::set_thread_groups(groups)?;
    if !gid.is_root() {
        rustix::thread::set_thread_gid(gid)?;
    }
    if !uid.is_root() {
        rustix::thread::set_thread_uid(uid)?;
    }
    Ok(())
}

fn unblock_signals() -> io::Result<()> {
    let none = 0u64;
    // SAFETY: the call reads the kernel's signal set of eight bytes, and is given nowhere to write.
    check(unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &raw const none, 0usize, 8usize) })
        .map(drop)
}

impl ChildFailure {
    #[cold]
    fn explain(self, program: &Program) -> Error {
        let name = program.argv[0].to_string_lossy();
        let cannot_run = |kind, reason: &str| Error::new(kind, format!("cannot run {name:?}: {reason}"));
        match self {
            Self::Setup(action, errno) => Error::cannot(&format_args!("{action} for {name:?}"), errno.into()),
            Self::Workdir(errno) => {
                let workdir = program.workdir.as_deref().unwrap_or_default().to_string_lossy();
                Error::cannot(&format_args!("enter the working folder {workdir:?}"), errno.into())
            }
            Self::NotFound if program.is_searched => cannot_run(Failure::NotFound, "not found in the guest's PATH"),
            Self::NotFound => cannot_run(Failure::NotFound, "no such file in the guest"),
            Self::MissingInterpreter => cannot_run(Failure::NotExecutable, "its interpreter or loader is missing"),
            Self::Exec(Errno::NOEXEC) => {
                cannot_run(Failure::NotExecutable, "exec format error: it is no program for x86-64 Linux")
            }
            Self::Exec(errno) => {
                let lacks_resources = [Errno::TOOBIG, Errno::NOMEM, Errno::AGAIN, Errno::MFILE, Errno::NFILE];
                let kind = if lacks_resources.contains(&errno) { Failure::Other } else { Failure::NotExecutable };
                Error { kind, ..Error::cannot(&format_args!("run {name:?}"), errno.into()) }
            }
        }
    }
}
