//! Guests that misbehave, and agents that lie. Each ends in a clear status, at a bounded cost to the host.

use std::time::Duration;

use crate::harness::{Home, Job, wait_until};

const SMALL: &[&str] = &["--cold", "--memory", "96M", "--disk", "32M"];

/// Stops the real agent, as root in a guest can, and takes its sockets to speak in its place.
const TAKE_OVER: &str = r#"
import ctypes, os, socket, struct, time
libc = ctypes.CDLL(None)
assert libc.ptrace(16, 1, 0, 0) == 0
os.waitpid(1, 0)
copies = [libc.syscall(438, os.pidfd_open(1), int(fd), 0) for fd in os.listdir("/proc/1/fd")]
sockets = [socket.socket(fileno=fd) for fd in copies if os.readlink(f"/proc/self/fd/{fd}").startswith("socket:")]
vsocks = {s.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN): s for s in sockets if s.family == socket.AF_VSOCK}
for s in vsocks.values(): s.setblocking(True)
host, listener = vsocks.get(0), vsocks[1]
frame = lambda kind, payload: struct.pack("<BI", kind, len(payload)) + payload
"#;

fn host_memory(job: &Job) -> u64 {
    job.processes().iter().map(|process| process.resident_bytes).sum()
}

#[test]
fn each_abuse_ends_clearly_and_a_neighbour_goes_on() {
    let home = Home::shared();
    let neighbour = home.create(&[]);
    neighbour.sh("sleep 3000 &");
    let cases: [(&[&str], &str, i32, &str); 8] = [
        (
            &["--pids", "40", "--timeout", "4"],
            "bomb() { bomb | bomb & }; bomb 2>/dev/null; exec sleep 300",
            124,
            "time_limit",
        ),
        (SMALL, "exec tail /dev/zero", 137, "out_of_memory"),
        (SMALL, "exec cat /dev/zero > /file", 1, "exit"),
        (&["--cpu-time", "3"], "while :; do :; done", 124, "cpu_time_limit"),
        (&["--timeout", "2"], "exec yes > /dev/console", 124, "time_limit"),
        (&[], "sleep 300 & kill -9 -1; kill -9 1; kill -9 $$", 137, "signal"),
        (&[], "python3 -c 'import ctypes; ctypes.CDLL(None).reboot(0x1234567)'", 125, "guest_shutdown"),
        (&[], "echo c > /proc/sysrq-trigger", 125, "guest_crash"),
    ];
    for (options, script, status, ending) in cases {
        let outcome = home.run(options, &["bash", "-c", script]).reported().finish();
        assert_eq!(outcome.exited(status).report["ending"], ending, "{outcome:?}");
        assert!(
            outcome.report["host"]["peak_memory_bytes"].as_u64().unwrap() < 128 << 20,
            "{script}: {}",
            outcome.report
        );
        assert_eq!(neighbour.sh("pgrep -c sleep"), "1\n");
    }
}

#[test]
fn the_limit_on_processes_holds_in_forks_too_and_a_bomb_can_be_killed() {
    const COUNT: &str = "import os, time
for count in range(100):
    try: os.fork() or time.sleep(300)
    except BlockingIOError: break
print(count, flush=True); os.kill(0, 9)";
    let home = Home::shared();
    let fork = home.create(&["--pids", "10"]).fork(1).remove(0);
    let bomb = ["bash", "-c", "bomb() { bomb | bomb & }; bomb 2>/dev/null; exec sleep 300"];
    fork.exec(&["--timeout", "3"], &bomb).finish().exited(124);
    assert_eq!(fork.exec(&[], &["python3", "-c", COUNT]).finish().text(), "9\n");
}

#[test]
fn a_named_sandbox_ends_at_its_cpu_time() {
    let home = Home::shared();
    let guest = home.create(&["--cpu-time", "6"]);
    guest.exec(&[], &["sh", "-c", "while :; do :; done"]).finish().exited(124).said("CPU time limit");
    assert!(guest.wait_until_dead().contains("CPU time limit"));
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_lying_agent_cannot_crash_hang_or_swell_a_run() {
    let lies = [
        ("host.sendall(struct.pack('<BI', 2, 0xffffffff))", 125, "over the limit"),
        ("host.sendall(frame(99, b''))", 125, "unknown frame kind"),
        ("host.sendall(frame(0, b'\\x82\\x01\\x82\\x00\\x7b' + b'\\xff' * 8))", 125, "malformed message"),
        ("host.sendall(frame(0, b'\\x82\\x00\\x80'))", 125, "out of turn"),
        ("host.sendall(frame(2, b'cut short')[:8]); host.shutdown(2)", 125, "hung up"),
        ("pass", 124, "time limit"),
        ("while True: host.sendall(frame(2, b'') * 100)", 124, "time limit"),
    ];
    for (lie, status, words) in lies {
        let program = format!("{TAKE_OVER}host.sendall(frame(2, b'mine'))\n{lie}\ntime.sleep(3000)");
        let timeout = if status == 124 { "20" } else { "170" };
        let outcome = Home::shared().run(&["--timeout", timeout], &["python3", "-c", &program]).finish();
        assert!(outcome.exited(status).said(words).stdout.starts_with(b"mine"), "{outcome:?}");
    }

    let flood = format!("{TAKE_OVER}while True: host.sendall(frame(2, bytes(1 << 20)))");
    let job = Home::shared().run(&[], &["python3", "-c", &flood]).spawn();
    job.wait_until_stalled();
    assert!(host_memory(&job) < 96 << 20, "{} bytes", host_memory(&job));
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_sandbox_whose_agent_never_answers_can_be_saved_and_is_killed_at_a_time_limit() {
    let home = Home::with_template();
    let guest = home.guest(home.cinderbox(&["create"]).env("CINDERBOX_START_TIMEOUT", "15").ok().trim());
    // It answers every connection with a trickle that never becomes a whole reply.
    let program = format!(
        "{TAKE_OVER}host.sendall(frame(2, b'mine\\n')); clients = []; listener.settimeout(0.5)
while True:
    try: clients.append(listener.accept()[0]); clients[-1].send(struct.pack('<BI', 0, 1 << 20))
    except OSError: pass
    for client in clients:
        try: client.send(b'x')
        except OSError: pass"
    );
    let mut liar =
        guest.exec(&["--timeout", "45"], &["python3", "-c", &program]).deadline(Duration::from_secs(300)).spawn();
    liar.expect_line("mine");
    let mut other = guest.exec(&[], &["true"]).spawn();
    guest.save("s");
    other.finish().failed("did not answer", "cinderbox logs");
    liar.finish().exited(124);
    assert!(guest.wait_until_dead().contains("killed to stop a command"));
    wait_until("its processes are gone", || home.processes().is_empty());
}
