//! Signals to cinderbox reach the command.

use rustix::process::Signal;

use crate::harness::{Call, Job, sh};

/// Once it has printed `ready`, it names each signal that it gets, and exits with 7 after SIGTERM.
const LISTENER: &str = r#"
for name in HUP INT QUIT USR1 USR2; do trap "echo $name" $name; done
trap 'echo TERM; exit 7' TERM
echo ready
while :; do sleep 0.05; done"#;

fn ready(call: Call) -> Job {
    let mut job = call.spawn();
    job.expect_line("ready");
    job
}

#[test]
fn the_command_can_handle_each_signal() {
    let mut job = ready(sh(&[], LISTENER));
    for (signal, name) in [
        (Signal::HUP, "HUP"),
        (Signal::INT, "INT"),
        (Signal::QUIT, "QUIT"),
        (Signal::USR1, "USR1"),
        (Signal::USR2, "USR2"),
        (Signal::TERM, "TERM"),
    ] {
        job.signal(signal);
        job.expect_line(name);
    }
    job.finish().exited(7);
}

#[test]
fn a_signal_that_is_not_handled_ends_the_command() {
    let mut job = ready(sh(&[], "echo ready; exec sleep 3000").reported());
    job.signal(Signal::TERM);
    assert_eq!(job.finish().exited(143).report["signal"], libc::SIGTERM);
}

#[test]
fn a_signal_is_not_lost_while_output_is_stalled() {
    let mut job = sh(&[], "exec yes").spawn();
    job.wait_until_stalled();
    job.signal(Signal::TERM);
    job.finish().exited(143);
}

#[test]
fn a_hang_up_is_ignored_under_nohup() {
    let mut job = ready(sh(&[], LISTENER).under(&["nohup"]));
    job.signal(Signal::HUP);
    job.signal(Signal::TERM);
    assert_eq!(job.finish().exited(7).text(), "TERM\n");
}

#[test]
fn ctrl_c_reaches_the_commands_children_too() {
    let script = "trap : INT; sh -c 'echo ready; exec sleep 3000' || echo child $?";
    let mut job = ready(sh(&[], script).on_terminal());
    job.press(b"\x03");
    assert_eq!(job.finish().exited(0).text(), "child 130\n");
}
