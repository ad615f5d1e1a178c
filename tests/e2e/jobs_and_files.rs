//! Jobs, in the library and on the command line, and the library's single operations on files.

use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use cinderbox_sandbox::{
    Command, ErrorKind, FileEventKind, FileKind, Follower, JobEvent, Options, Sandbox, Settings, Store, TerminalSize,
};
use serde_json::{Value, json};

use crate::harness::{Call, Guest, Home, Scratch, assert_same_bytes, noise, wait_until};

/// Removed when dropped.
struct Temporary(Sandbox);

impl Temporary {
    fn new() -> Self {
        Self(Store::open().unwrap().create(&Options::default(), &Settings::default()).unwrap())
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let _ = self.0.remove();
    }
}

fn script(text: &str) -> Command {
    let mut command = Command::new(["sh", "-c", text]);
    command.stdin = true;
    command
}

/// Standard output and the status.
fn finish(mut follower: Follower) -> (Vec<u8>, u8) {
    let mut output = Vec::new();
    loop {
        match follower.wait().unwrap() {
            JobEvent::Stdout(bytes) => output.extend(bytes),
            JobEvent::Ended(report) => return (output, report.status),
            other => panic!("{other:?}"),
        }
    }
}

fn sh(sandbox: &Sandbox, text: &str) -> String {
    let (output, status) = finish(sandbox.spawn(&script(text), "").unwrap());
    assert_eq!(status, 0, "{text}");
    String::from_utf8(output).unwrap()
}

#[test]
fn jobs_are_followed_by_several_and_live_on_in_a_fork() {
    let Temporary(sandbox) = &Temporary::new();
    let first = sandbox.spawn(&script("cat; exit 3"), "copier").unwrap();
    let (pid, job) = (first.pid(), sandbox.job(first.pid()));
    let Temporary(fork) = &Temporary(sandbox.fork(1).unwrap().remove(0));

    // More than the buffers hold, so the job stalls until its third follower gives up.
    let (data, second, idle) = (noise(3 << 20), job.follow().unwrap(), job.follow().unwrap());
    std::thread::scope(|scope| {
        let readers = [first, second].map(|follower| scope.spawn(|| finish(follower)));
        job.write(&data[..200_000]).unwrap();
        drop(idle);
        job.write(&data[200_000..]).and_then(|()| job.close_input()).unwrap();
        for (output, status) in readers.map(|reader| reader.join().unwrap()) {
            assert_same_bytes(&output, &data);
            assert_eq!(status, 3);
        }
    });
    assert_eq!(job.signal(libc::SIGKILL).unwrap_err().kind(), ErrorKind::NotFound);

    let listed: Vec<_> = fork.jobs().unwrap().into_iter().map(|job| (job.pid, job.label)).collect();
    assert_eq!(listed, [(pid, "copier".into())]);
    fork.job(pid).write(b"kept").and_then(|()| fork.job(pid).close_input()).unwrap();
    wait_until("the job ends", || fork.jobs().unwrap().is_empty());
    assert_eq!(finish(fork.job(pid).follow().unwrap()), (b"kept".into(), 3));

    let mut limited = script("setsid sleep 600 & echo $! >/child; sleep 600");
    limited.timeout = Some(Duration::from_secs(3));
    drop(sandbox.spawn(&limited, "").unwrap());
    wait_until("the time limit kills it", || sandbox.jobs().unwrap().is_empty());
    sh(sandbox, "child=$(cat /child); while test -d /proc/${child:-none}; do sleep 0.1; done");

    let mut shown = script("read -r line; stty size");
    shown.terminal = Some(TerminalSize { rows: 1, columns: 1 });
    let follower = sandbox.spawn(&shown, "").unwrap();
    let job = sandbox.job(follower.pid());
    job.resize(TerminalSize { rows: 30, columns: 100 }).and_then(|()| job.write(b"x\n")).unwrap();
    assert_eq!(finish(follower), (b"x\r\n30 100\r\n".into(), 0));
}

/// Starts `script` with `exec -d`, and returns the job's id.
#[track_caller]
fn detach(guest: &Guest<'_>, options: &[&str], script: &str) -> String {
    guest.exec(&[&["-d"], options].concat(), &["sh", "-c", script]).ok().trim().into()
}

/// `cinderbox WORDS NAME JOB`.
fn on_job(guest: &Guest<'_>, words: &[&str], job: &str) -> Call {
    guest.home.cinderbox(&[words, &[&guest.name, job]].concat())
}

/// The status and the ending of each job.
fn endings(guest: &Guest<'_>) -> Value {
    let jobs = guest.home.json(&["jobs", &guest.name]);
    jobs.as_array().unwrap().iter().map(|job| json!([job["status"], job["ending"]])).collect()
}

#[test]
fn a_background_command_is_read_signalled_and_waited_for_any_number_of_times() {
    let home = Home::shared();
    let guest = &home.create(&[]);
    // The shell ends only when the signal has also reached a child in a session of its own.
    let script = "trap 'wait; echo bye; exit 3' TERM; echo err >&2; setsid sh -c 'pwd; exec sleep 600' & wait";
    let job = &detach(guest, &[], script);
    let mut follower = on_job(guest, &["logs", "-f"], job).spawn();
    follower.expect_line("/");
    let so_far = on_job(guest, &["logs"], job).finish();
    assert_eq!((&*so_far.exited(0).text(), &*so_far.stderr), ("/\n", "err\n"));
    assert_eq!(endings(guest), json!([[null, null]]));

    on_job(guest, &["kill", "-s", "term"], job).ok();
    assert_eq!(follower.finish().exited(0).text(), "bye\n");
    for _ in 0..2 {
        assert_eq!(on_job(guest, &["wait"], job).finish().exited(3).text(), "");
    }
    assert_eq!(on_job(guest, &["logs", "-f"], job).finish().text(), "/\nbye\n");
    assert_eq!(endings(guest), json!([[3, "exit"]]));

    on_job(guest, &["kill"], job).finish().exited(125).said("has ended");
    on_job(guest, &["wait"], "999").finish().failed("there is no job 999", "cinderbox jobs");
    guest.exec(&["-d"], &["no-such-program"]).finish().exited(127).said("not found");
    guest.exec(&["-di"], &["cat"]).finish().failed("-i cannot go with -d", "leave it out");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn jobs_live_on_in_a_stopped_a_forked_and_a_restored_sandbox() {
    let home = Home::with_template();
    let guest = &home.create(&["-e", "A=b", "-w", "/tmp", "-u", "1000"]);
    let ended = &detach(guest, &[], "echo $A $PWD $(id -u); exit 7");
    let running = &detach(guest, &[], "echo before; until test -e go; do sleep 0.2; done; echo after");
    let mut cut_off = on_job(guest, &["logs", "-f"], running).spawn();
    cut_off.expect_line("before");
    let mut own_logs = home.cinderbox(&["logs", "-f", &guest.name]).spawn();
    guest.exec(&["-u", "root"], &["sh", "-c", "echo hello >/dev/console"]).ok();
    own_logs.expect_line("console: hello");
    guest.save("s");
    let copies = [guest.fork(1).remove(0), home.create(&["--from", "s"])];

    home.cinderbox(&["stop", &guest.name]).ok();
    cut_off.finish().exited(125).said("stopped");
    assert!(!own_logs.finish().ok().contains("hello"));
    home.cinderbox(&["start", &guest.name]).ok();
    for guest in copies.iter().chain([guest]) {
        let later = detach(guest, &[], "touch /tmp/go");
        assert!(![ended, running].contains(&&later));
        on_job(guest, &["wait"], running).ok();
        on_job(guest, &["wait"], ended).finish().exited(7);
        assert_eq!(
            [ended, running].map(|job| on_job(guest, &["logs"], job).ok()),
            ["b /tmp 1000\n", "before\nafter\n"]
        );
    }
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_stalled_reader_holds_no_job_up_and_is_told_what_it_has_missed() {
    const LEN: usize = 6_888_896;
    let home = Home::shared();
    let guest = &home.create(&[]);
    let job = &detach(guest, &[], "echo ready; until test -e /go; do sleep 0.2; done; seq 1000000");
    let mut stalled = on_job(guest, &["logs", "-f"], job).spawn();
    stalled.expect_line("ready");
    guest.sh("touch /go");
    on_job(guest, &["wait"], job).ok();
    for (outcome, len) in [(stalled.finish(), LEN), (on_job(guest, &["logs"], job).finish(), LEN + "ready\n".len())] {
        let dropped = outcome.stderr.lines().map(|line| line.split(' ').nth(1).unwrap().parse::<usize>().unwrap());
        assert_eq!(outcome.exited(0).stdout.len() + dropped.sum::<usize>(), len, "{outcome:?}");
        assert!(outcome.stdout.len() >= 1 << 20 && outcome.stdout.ends_with(b"\n999999\n1000000\n"));
        outcome.said("bytes of output were dropped");
    }

    // However fast a job writes, one look at its log has no holes.
    let busy = &detach(guest, &[], "exec yes");
    let look = || on_job(guest, &["logs"], busy).finish();
    wait_until("its log is full", || !look().stderr.is_empty());
    let outcome = look();
    assert!(outcome.stdout.len() >= 1 << 20 && outcome.stderr.lines().count() == 1, "{outcome:?}");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_time_limit_spares_what_a_job_that_ended_in_time_has_left() {
    let (home, scratch) = (Home::shared(), Scratch::new());
    let guest = &home.create(&["--audit", &scratch.path("audit")]);
    let quick = &detach(guest, &["--timeout", "4"], "setsid sleep 601 &");
    // By its end, both the guest's and the host's limits of the first have passed.
    let slow = &detach(guest, &["--timeout", "7"], "setsid sleep 602 & wait");
    guest.exec(&["-d"], &["/etc/passwd"]).finish().exited(126);
    on_job(guest, &["wait"], slow).finish().exited(124).said("time limit of 7s");
    assert_eq!(endings(guest), json!([[0, "exit"], [124, "time_limit"]]));
    wait_until("only the first one's child is left", || guest.sh("pgrep -a sleep | cut -d' ' -f3") == "601\n");
    on_job(guest, &["kill"], quick).ok();
    wait_until("that is gone too", || guest.sh("pgrep sleep || true").is_empty());

    home.cinderbox(&["rm", &guest.name]).ok();
    let log = std::fs::read_to_string(scratch.path("audit")).unwrap();
    let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let lines = lines.filter(|line| line["event"] == "command" || line["event"] == "command_end").take(6);
    let logged: Value =
        lines.map(|line| json!([line["command"], line["timeout_ms"].as_f64(), line["status"]])).collect();
    let unknown = json!([
        [1, 4000.0, null],
        [1, null, null],
        [2, 7000.0, null],
        [2, null, null],
        [3, null, null],
        [3, null, 126]
    ]);
    assert_eq!(logged, unknown);
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn the_host_keeps_the_time_limit_of_a_job_that_has_stopped_the_agent() {
    const STOP_AGENT: &str = "import ctypes, time; assert ctypes.CDLL(None).ptrace(16, 1, 0, 0) == 0; time.sleep(3000)";
    let home = Home::shared();
    let create = || home.guest(home.cinderbox(&["create"]).env("CINDERBOX_START_TIMEOUT", "30").ok().trim());
    let (detached, spawned) = (create(), create());
    detached.exec(&["-d", "--timeout", "20"], &["python3", "-c", STOP_AGENT]).ok();
    let (command, limit) = (Command::new(["python3", "-c", STOP_AGENT]), Duration::from_secs(20));
    drop(Store::open().unwrap().sandbox(&spawned.name).unwrap().spawn_within(&command, "", limit).unwrap());
    for guest in [detached, spawned] {
        assert!(guest.wait_until_dead().contains("killed to stop a command"));
    }
}

#[test]
fn a_file_changes_only_when_all_of_it_has_arrived_and_fits() {
    let Temporary(sandbox) = &Temporary::new();
    sh(
        sandbox,
        r#"mkdir /s; python3 -c 'import ctypes; ctypes.CDLL(None).mount(b"x", b"/s", b"tmpfs", 0, b"size=16k")'"#,
    );
    sh(
        sandbox,
        "mkdir /d; cd /d; echo old and long >file; chmod 750 file; ln file hard; ln -s file soft; echo old >/s/file",
    );
    let begin = |path: &str, bytes: &[u8]| {
        let mut writer = sandbox.files(None).create(path).unwrap();
        writer.write_all(bytes).unwrap();
        writer
    };
    drop(["/d/file", "/d/new"].map(|path| begin(path, b"cut short")));
    // There is room for its draft, and not for that and the file.
    assert_eq!(begin("/s/file", &[1; 12 << 10]).finish().unwrap_err().kind(), ErrorKind::Limit);
    assert_eq!(sh(sandbox, "ls -A /d; cat /d/file /s/file"), "file\nhard\nsoft\nold and long\nold\n");

    for path in ["/d/soft", "/proc/sys/kernel/domainname"] {
        begin(path, b"new\n").finish().unwrap();
    }
    assert_eq!(sh(sandbox, "stat -c %a /d/file; cat /d/hard /proc/sys/kernel/domainname"), "750\nnew\nnew\n");
}

#[test]
fn files_are_written_listed_watched_and_removed() {
    let Temporary(sandbox) = &Temporary::new();
    sh(sandbox, "echo ann:x:77:88::/ann:/bin/sh >>/etc/passwd; mkdir /ann /small");
    sh(sandbox, r#"python3 -c 'import ctypes; ctypes.CDLL(None).mount(b"x", b"/small", b"tmpfs", 0, b"size=4k")'"#);
    let (files, data) = (sandbox.files(Some("ann")), noise(300_000));
    let write = |path: &str| {
        let mut writer = files.create(path)?;
        writer.write_all(&data).map_err(|error| error.downcast::<cinderbox_sandbox::Error>().unwrap())?;
        writer.finish()
    };
    let info = write("~/a/b/file").unwrap();
    assert_eq!((&*info.path, info.size, info.mode), (Path::new("/ann/a/b/file"), 300_000, 0o644));
    let mut read = Vec::new();
    files.open("a/b/file").unwrap().read_to_end(&mut read).unwrap();
    assert_same_bytes(&read, &data);

    sh(sandbox, "cd /ann; ln -s a link; mkfifo pipe; echo old >/small/file");
    let listed = files.list("", 2).unwrap();
    let listed: Vec<_> = listed.iter().map(|it| (it.path.to_str().unwrap(), it.kind, &*it.owner)).collect();
    let folders = ["/ann/a", "/ann/a/b", "/ann/link"].map(|path| (path, FileKind::Folder, "ann"));
    assert_eq!(listed, [&folders[..], &[("/ann/pipe", FileKind::Other, "root")]].concat());

    let failures = [
        (files.open("pipe").err(), ErrorKind::Invalid),
        (files.info("a/b/file/x").err(), ErrorKind::NotFound),
        (files.create_dir("a").err(), ErrorKind::Exists),
        (files.create_dir("a/b/file").err(), ErrorKind::Invalid),
        (files.remove("/").err(), ErrorKind::Invalid),
        (write("/small/file").err(), ErrorKind::Limit),
        (write("/small/new").err(), ErrorKind::Limit),
    ];
    failures.into_iter().for_each(|(error, kind)| assert_eq!(error.as_ref().unwrap().kind(), kind, "{error:?}"));

    let mut watcher = files.watch("~", true).unwrap();
    write("fresh").unwrap();
    let events = watcher.events().unwrap();
    assert!(events.iter().all(|event| event.name == Path::new("fresh")), "{events:?}");
    assert!(events.iter().any(|event| event.kind == FileEventKind::Written), "{events:?}");
    let mut saw = |name: &str, kind| {
        let events = watcher.events().unwrap();
        assert!(events.iter().any(|event| event.name == Path::new(name) && event.kind == kind), "{events:?}");
    };
    files.rename("a", "new/z").unwrap();
    saw("new/z/b/file", FileEventKind::Created);
    write("new/z/b/file").unwrap();
    saw("new/z/b/file", FileEventKind::Written);
    sh(sandbox, "ln -s /small /ann/new/out");
    files.remove("new").unwrap();
    saw("new/z", FileEventKind::Removed);
    assert_eq!(files.list("/small", 1).unwrap().len(), 1, "a removal went through a symlink");

    sandbox.remove().unwrap();
    assert_eq!(files.info("/").unwrap_err().kind(), ErrorKind::Host);
}

#[test]
fn a_range_is_read_without_what_lies_before_it() {
    let Temporary(sandbox) = &Temporary::new();
    // To read all of this hole would take hours.
    sh(sandbox, "truncate -s 1T /sparse && printf abcdef >>/sparse");
    let read = |path: &str, offset: u64, len: u64| {
        let mut text = String::new();
        sandbox.files(None).open_range(path, offset, len).unwrap().read_to_string(&mut text).unwrap();
        text
    };
    assert_eq!(read("/sparse", (1 << 40) + 1, 3), "bcd");
    assert_eq!(read("/sparse", (1 << 40) + 4, u64::MAX), "ef");
    assert_eq!([read("/sparse", 1 << 41, 1), read("/sparse", u64::MAX, 1), read("/sparse", 0, 0)], [""; 3]);
    assert_eq!(read("/proc/version", 6, 7), "version");
    assert_eq!(sandbox.files(None).open_range("/missing", 1, 1).unwrap_err().kind(), ErrorKind::NotFound);
}
