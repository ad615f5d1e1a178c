//! The library, from a program that is not `cinderbox`.

use std::io::Write;

use cinderbox_sandbox::{Command, Ending, ErrorKind, Options, Store};

use crate::harness::wait_until;

#[path = "../../sandbox/examples/branch.rs"]
mod branch;
#[path = "../../sandbox/examples/run.rs"]
mod run;

#[test]
fn the_examples_run() {
    run::main().unwrap();
    branch::main().unwrap();
}

#[test]
fn a_process_takes_input_and_signals_and_its_monitor_is_reaped() {
    let store = Store::open().unwrap();
    let mut command = Command::new(["sh", "-c", "read -r word; echo $word; echo $word >&2; exit 3"]);
    command.stdin = true;
    let mut process = store.run(&Options::default(), &command).unwrap();
    process.take_input().unwrap().write_all(b"hello\n").unwrap();
    let output = process.output().unwrap();
    assert_eq!(
        (&*output.stdout, &*output.stderr, output.report.exit_code),
        (&b"hello\n"[..], &b"hello\n"[..], Some(3))
    );

    let process = store.run(&Options::default(), &Command::new(["sleep", "300"])).unwrap();
    // Zombies are children too.
    let children = || std::fs::read_to_string("/proc/thread-self/children").unwrap();
    assert!(!children().is_empty());
    process.control().signal(libc::SIGTERM).unwrap();
    let report = process.output().unwrap().report;
    assert_eq!((report.ending, report.status), (Ending::Signal, 143));
    wait_until("the monitors are reaped", || children().is_empty());
}

#[test]
fn collected_output_is_bounded() {
    let process = Store::open().unwrap().run(&Options::default(), &Command::new(["cat", "/dev/zero"])).unwrap();
    assert_eq!(process.output().unwrap_err().kind(), ErrorKind::Limit);
}
