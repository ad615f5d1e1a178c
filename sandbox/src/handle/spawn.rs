//! Starts the process that supervises a new named sandbox.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Child;

use cinderbox_vmm::control;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};

use super::remote::SUPERVISOR_TIMEOUT;
use crate::base::{Context, Error, ErrorKind, Result};
use crate::store::Store;
use crate::store::spawn::detached;
use crate::supervisor::wire::{Answer, PROGRAM_NAME, Plan};

const NAME_THE_PROGRAM: &str = "give Store::with_supervisor the path of the `cinderbox` program";

/// The socket to a supervisor that waits for its plan. The process that is started here forks it, and exits at once.
pub fn supervisor(store: &Store) -> Result<UnixStream> {
    let Some(program) = &store.supervisor else {
        if !is_in_the_executable() {
            return Err(Error::invalid("a shared library cannot supervise a named sandbox itself", NAME_THE_PROGRAM));
        }
        let (mut parent, socket) = detached("/proc/self/exe".as_ref(), PROGRAM_NAME).to("start the supervisor")?;
        let _ = parent.wait();
        return Ok(socket);
    };
    let (mut parent, socket) = detached(program, PROGRAM_NAME).on("start the supervisor", program)?;
    // Some other program might wait for its input for ever.
    if matches!(exits_soon(&parent), Ok(false)) {
        let _ = parent.kill();
    }
    if parent.wait().is_ok_and(|status| !status.success()) {
        return Err(wrong_program(program));
    }
    Ok(socket)
}

/// Sends a new supervisor its plan. Returns when the guest is ready, with warnings for the user.
pub fn instruct(store: &Store, socket: &UnixStream, plan: &Plan, files: &[BorrowedFd<'_>]) -> Result<Vec<String>> {
    control::send(socket, plan, files).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => no_answer(store),
        _ => Error::io("start the supervisor", &error),
    })?;
    match control::receive(socket) {
        Ok(Some((Answer::Done, _))) => Ok(Vec::new()),
        Ok(Some((Answer::Started(warnings), _))) => Ok(warnings),
        Ok(Some((Answer::Failed(error), _))) => Err(error),
        _ => Err(no_answer(store)),
    }
}

/// Why a supervisor hung up before it answered its plan.
fn no_answer(store: &Store) -> Error {
    match &store.supervisor {
        Some(program) => wrong_program(program),
        None => Error::new(ErrorKind::Host, "the supervisor was killed as it started", "try again"),
    }
}

fn wrong_program(program: &Path) -> Error {
    Error::new(ErrorKind::Host, format!("{} did not start as a supervisor", program.display()), NAME_THE_PROGRAM)
}

fn exits_soon(child: &Child) -> io::Result<bool> {
    let process = rustix::process::pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let timeout = Timespec::try_from(SUPERVISOR_TIMEOUT).map_err(io::Error::other)?;
    let exited = &mut [PollFd::new(&process, PollFlags::IN)];
    Ok(rustix::io::retry_on_intr(|| rustix::event::poll(exited, Some(&timeout)))? > 0)
}

/// Whether this code is part of the program that the kernel started, and not of a library that it loaded.
fn is_in_the_executable() -> bool {
    unsafe extern "C" {
        /// The linker gives this name to the ELF header of whatever it links, and nothing writes to that.
        safe static __ehdr_start: libc::Elf64_Ehdr;
    }
    // SAFETY: the call only reads what the kernel told this process at its start.
    let program_headers = unsafe { libc::getauxval(libc::AT_PHDR) };
    program_headers == (&raw const __ehdr_start).addr() as u64 + __ehdr_start.e_phoff
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_fails_or_waits_is_no_supervisor() {
        for program in ["/bin/false", "/bin/cat"] {
            let error = supervisor(&Store::at("/nowhere").unwrap().with_supervisor(program).unwrap()).unwrap_err();
            assert!(error.message().ends_with("did not start as a supervisor"), "{error}");
        }
    }
}
