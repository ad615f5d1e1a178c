//! The library, from a program that is not `cinderbox`.

use std::io::Write;
use std::path::Path;

use cinderbox_sandbox::{Command, Ending, ErrorKind, Options, Settings, Store};

use crate::harness::wait_until;

#[path = "../../sandbox/examples/branch.rs"]
mod branch;
#[path = "../../sandbox/examples/run.rs"]
mod run;
#[path = "../../sandbox/examples/stream.rs"]
mod stream;

#[test]
fn the_examples_run() {
    run::main().unwrap();
    branch::main().unwrap();
    stream::main().unwrap();
}

#[test]
fn the_guide_quotes_the_examples() {
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let examples = words(concat!(
        include_str!("../../sandbox/examples/branch.rs"),
        include_str!("../../sandbox/examples/run.rs"),
        include_str!("../../sandbox/examples/stream.rs"),
        include_str!("../shared-library/lib.rs"),
    ));
    let blocks: Vec<_> = include_str!("../../docs/library.md").split("```rust\n").skip(1).collect();
    assert!(!blocks.is_empty());
    for block in blocks.iter().filter_map(|rest| rest.split("```").next()) {
        assert!(examples.contains(&words(block)), "no example has this:\n{block}");
    }
}

#[test]
fn a_named_program_supervises_a_sandbox_and_its_forks() {
    let path = std::env::var_os("PATH").unwrap();
    let program = std::env::split_paths(&path).map(|folder| folder.join("cinderbox")).find(|it| it.exists()).unwrap();
    let create = |program: &Path| {
        Store::open()
            .unwrap()
            .with_supervisor(program)?
            .create(&Options::default(), &Settings::default().transient(true))
    };
    let sandbox = create(&program).unwrap();
    let fork = sandbox.fork(1).unwrap().remove(0);
    let supervisors = [&sandbox, &fork].map(|it| format!("/proc/{}/exe", it.info().supervisor_pid.unwrap()));
    let supervisors = supervisors.map(|link| std::fs::read_link(link).unwrap());
    let output = fork.exec(&Command::new(["echo"]).arg("hello")).and_then(|process| process.output());
    fork.remove().unwrap();
    assert_eq!(supervisors, [(); 2].map(|()| program.canonicalize().unwrap()));
    assert_eq!(output.unwrap().stdout, b"hello\n");

    let error = create("/bin/true".as_ref()).unwrap_err();
    assert!(error.to_string().contains("true did not start as a supervisor"), "{error}");
    assert_eq!(create("/missing".as_ref()).unwrap_err().kind(), ErrorKind::NotFound);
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
