//! Real guests, through each step that depends on the host's KVM.

use std::time::{Duration, Instant};

use crate::agent::Process;
use crate::base::{Error, ErrorKind, Result, one_line, random_name};
use crate::handle::Sandbox;
use crate::store::Store;
use crate::types::{Check, Command, Options, Origin, Settings, Verdict};

const TIMER_RESTORES: usize = 10;
/// A lost timer would keep it waiting for ever.
const SLEEP_ON_EACH_VCPU: &str = "taskset -c 0 sleep 0.05 && taskset -c 1 sleep 0.05";
const WRITE: &str = "echo kept >/file && echo kept >/dev/shm/file";
const READ: &str = "[ \"$(cat /file /dev/shm/file | grep -c kept)\" = 2 ]";

type Step = fn(&Store) -> Result<String>;

/// It stops at the first step that fails, since the later ones build on it.
pub fn check(store: &Store) -> Vec<Check> {
    let steps: [(&str, Step); 5] =
        [("boot", boot), ("restore", restore), ("timers", timers), ("save", save), ("fork", fork)];
    let mut checks: Vec<Check> = Vec::new();
    for (name, step) in steps {
        if checks.last().is_none_or(|last| last.verdict == Verdict::Ok) {
            checks.push(Check::new(name, Verdict::Failure, step(store)));
        }
    }
    checks
}

fn boot(store: &Store) -> Result<String> {
    let (_, time) = timed(|| succeed(store.run(&options().cold(true), &sh(":"))))?;
    Ok(format!("{time:.1?} for a command, with 2 vCPUs"))
}

fn restore(store: &Store) -> Result<String> {
    // The first may have to build the template.
    succeed(store.run(&options(), &sh(":")))?;
    match timed(|| succeed(store.run(&options(), &sh(":"))))? {
        (Some(Origin::Restored), time) => Ok(format!("{time:.1?} for a command")),
        _ => Err(Error::new(ErrorKind::Host, "the guest was booted instead", "make the store writable")),
    }
}

fn timers(store: &Store) -> Result<String> {
    for _ in 0..TIMER_RESTORES {
        succeed(store.run(&options(), &sh(SLEEP_ON_EACH_VCPU)))?;
    }
    Ok(format!("fired on both vCPUs after each of {TIMER_RESTORES} restores"))
}

fn save(store: &Store) -> Result<String> {
    let (sandbox, name) = (with_files(store)?, format!("doctor-{:.8}", random_name()));
    let saved = timed(|| sandbox.save(&name));
    let ((), time) = sandbox.remove().and(saved)?;
    let read = succeed(store.run(&Options::default().snapshot(&name), &sh(READ)));
    store.remove_snapshot(&name)?;
    read.map(|_| format!("{time:.1?}, and the snapshot has its memory and disk"))
}

fn fork(store: &Store) -> Result<String> {
    let sandbox = with_files(store)?;
    let forked = timed(|| sandbox.fork(1));
    let (forks, time) = sandbox.remove().and(forked)?;
    let read = succeed(forks[0].exec(&sh(READ)));
    forks[0].remove()?;
    read.map(|_| format!("{time:.1?}, and the fork has its memory and disk"))
}

/// Even if this process is killed, neither it nor a fork stays for long.
fn with_files(store: &Store) -> Result<Sandbox> {
    let settings = Settings { transient: true, ttl: Some(Duration::from_secs(600)), ..Settings::default() };
    let sandbox = store.create(&options(), &settings)?;
    succeed(sandbox.exec(&sh(WRITE))).map(|_| sandbox)
}

fn options() -> Options {
    Options::default().cpus(2)
}

fn sh(script: &str) -> Command {
    let timeout = Some(options().limits().timeout);
    Command { user: Some("0".into()), timeout, ..Command::new(["sh", "-c", script]) }
}

/// Returns how the guest started.
fn succeed(process: Result<Process>) -> Result<Option<Origin>> {
    let output = process?.output()?;
    if output.report.status == 0 {
        return Ok(output.report.start);
    }
    let cause = output.report.message.unwrap_or_else(|| one_line(&String::from_utf8_lossy(&output.stderr)));
    let message = format!("a command ended with the status {}: {cause}", output.report.status);
    Err(Error::new(ErrorKind::GuestCrash, message, "please report it, with all of this output"))
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Duration)> {
    let began = Instant::now();
    work().map(|result| (result, began.elapsed()))
}
