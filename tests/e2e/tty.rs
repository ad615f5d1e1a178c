//! `-t`, from a real terminal.

use rustix::process::Signal;

use crate::harness::{Call, Home, Job};

/// Starts `call` with all three streams on a terminal, and returns the terminal's mode from before it.
fn at_a_terminal(call: Call) -> (Job, String) {
    let mut job = call.on_terminal().after("exec <&2 >&2; echo waiting; read -r line").spawn();
    job.expect_on_terminal("waiting");
    let mode = job.terminal_mode();
    job.press(b"\n");
    (job, mode)
}

#[test]
fn an_interactive_shell_feels_like_ssh() {
    let (mut job, mode) = at_a_terminal(Home::shared().run(&["-it", "-e", "PS1=ready>"], &["bash", "--norc"]));
    job.expect_on_terminal("ready>");
    job.press(b"echo $TERM $(stty size) $(tty)\r");
    job.expect_on_terminal("xterm 24 100 /dev/pts/0\r\n");
    assert_ne!(job.terminal_mode(), mode);

    job.press(b"echo $((6 * 7)); until [ \"$(stty size)\" = '50 132' ]; do sleep 0.1; done; echo resized$?\r");
    job.expect_on_terminal("42\r\n");
    job.resize_terminal(50, 132);
    job.expect_on_terminal("resized0");

    // Ctrl-C and Ctrl-Z reach the foreground job, and the shell goes on.
    for (key, status) in [(b"\x03", "status 130"), (b"\x1a", "status 148")] {
        // Python's own handler would miss a signal that comes just before the sleep.
        job.press(b"python3 -c 'from signal import *; signal(SIGINT, SIG_DFL); print(7 * 8); pause()'\r");
        job.expect_on_terminal("56\r\n");
        job.press(key);
        job.expect_on_terminal("ready>");
        job.press(b"echo status $?\r");
        job.expect_on_terminal(status);
    }
    job.press(b"exec sh -c 'exit 3'\r");
    assert_eq!(job.wait().code(), Some(3));
    assert_eq!(job.terminal_mode(), mode);
}

#[test]
fn the_terminal_is_restored_on_every_ending() {
    let home = Home::shared();
    let guest = home.create(&[]);
    let script = ["sh", "-c", "echo started; read -r line; echo c > /proc/sysrq-trigger"];
    type End = fn(&mut Job);
    let endings: [(&[&str], End, i32); 4] = [
        (&["-it"], |job| job.signal(Signal::TERM), 143),
        (&["-it"], |job| job.signal(Signal::HUP), 129),
        (&["-it", "--timeout", "10"], |_| {}, 124),
        (&["-it"], |job| job.press(b"\r"), 125),
    ];
    for (options, end, status) in endings {
        let (mut job, mode) = at_a_terminal(guest.exec(options, &script));
        job.expect_on_terminal("started");
        end(&mut job);
        assert_eq!(job.wait().code(), Some(status));
        assert_eq!(job.terminal_mode(), mode, "after status {status}");
    }
}

#[test]
fn a_command_gets_a_terminal_even_if_its_caller_has_none() {
    assert_eq!(Home::shared().sh(&["-t"], "test -t 0; stty size; echo error >&2").ok(), "24 80\r\nerror\r\n");
}

#[test]
fn a_shell_ends_with_its_input_even_if_its_caller_has_no_terminal() {
    let home = Home::shared();
    home.run(&["-it"], &["bash"]).input("(exit 3)\n").finish().exited(3);
    home.run(&["-t"], &[]).finish().exited(0);
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn every_reader_of_a_terminal_sees_the_end_of_the_input() {
    let home = Home::shared();
    let guest = home.create(&[]);
    for (argv, input, status, output) in [
        (&["bash"][..], "", 0, "exit"),
        (&["bash"], "sleep 1; echo $((6 * 7))\n", 0, "42\r\n"),
        (&["bash"], "exit 3", 3, ""),
        (&["bash"], "bash\nif true\n", 2, "unexpected end of file"),
        (&["sh"], "exit 4", 4, ""),
        (&["python3"], "print(6 * 7)", 0, "42\r\n"),
        (&["sh", "-c", "stty -echo; wc -c; cat; cat"], "abc", 0, "3\r\n"),
    ] {
        let outcome = guest.exec(&["-it"], argv).input(input).finish();
        assert!(outcome.exited(status).text().contains(output), "{outcome:?}");
    }
    // Without -i, any other program's terminal stays idle.
    guest.exec(&["-t"], &["bash", "-c", "read -t 1 line"]).finish().exited(142);
}
