//! The audit log.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use cinderbox_sandbox::{Command, Options, Store};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Call, Home, Scratch, run, sh, wait_until};

struct Log {
    path: String,
    scratch: Scratch,
}

impl Log {
    fn new() -> Self {
        let scratch = Scratch::new();
        Self { path: scratch.path("audit"), scratch }
    }

    fn sh(&self, options: &[&str], script: &str) -> Call {
        sh(&[&["--audit", &self.path], options].concat(), script)
    }

    fn create(&self, options: &[&str]) -> Named {
        Named(cinderbox(&[&["create", "--audit", &self.path], options].concat()).ok().trim().into())
    }

    fn text(&self) -> String {
        fs::read_to_string(&self.path).unwrap()
    }

    /// A line that is being written is left out.
    fn lines(&self) -> Vec<Value> {
        let text = self.text();
        let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The lines that have all of `fields`.
    fn all(&self, fields: &Value) -> Vec<Value> {
        let fits = |line: &Value| fields.as_object().unwrap().iter().all(|(key, value)| line[key] == *value);
        self.lines().into_iter().filter(fits).collect()
    }

    #[track_caller]
    fn one(&self, fields: Value) -> Value {
        let mut found = self.all(&fields);
        assert!(found.len() == 1, "{} lines have {fields}:\n{:.6000}", found.len(), self.text());
        found.remove(0)
    }

    fn host_events(&self) -> Vec<Value> {
        self.all(&json!({"source": "host"})).iter().map(|line| line["event"].clone()).collect()
    }

    fn wait_for(&self, fields: Value) {
        wait_until(&format!("the log has {fields}"), || !self.all(&fields).is_empty());
    }
}

/// A sandbox in the shared store, which is removed when dropped.
struct Named(String);

impl Named {
    fn sh(&self, options: &[&str], script: &str) -> Call {
        cinderbox(&[&["exec"], options, &[&self.0, "bash", "-ec", script]].concat())
    }

    fn fork(&self) -> Self {
        Self(cinderbox(&["fork", &self.0]).ok().trim().into())
    }
}

impl Drop for Named {
    fn drop(&mut self) {
        cinderbox(&["rm", "--force", &self.0]).finish();
    }
}

fn cinderbox(arguments: &[&str]) -> Call {
    Home::shared().cinderbox(arguments)
}

#[test]
fn a_run_logs_its_policy_its_command_and_its_end() {
    let log = Log::new();
    log.sh(&["--pids=50", "--cpu-time=10m", "--timeout=5m", "-u", "7", "-w", "/tmp"], "exit 3").finish().exited(3);
    assert_eq!(log.host_events(), ["start", "command", "command_end", "end"]);
    let start = log.one(json!({"image": "default", "start": "restored", "cpus": 1, "memory_bytes": 512 << 20}));
    assert_eq!(json!([start["pids"], start["cpu_time_ms"], start["jail"]["seccomp"]]), json!([50, 600_000.0, true]));
    log.one(json!({"argv": ["bash", "-ec", "exit 3"], "user": "7", "workdir": "/tmp", "timeout_ms": 300_000.0}));
    log.one(json!({"event": "command_end", "command": 1, "ending": "exit", "exit_code": 3}));
    let end = log.one(json!({"reason": "finished", "caught_up": true, "dropped": 0}));
    assert_eq!(log.lines().last(), Some(&end));
}

#[test]
fn variables_are_logged_without_their_values() {
    let log = Log::new();
    log.sh(&["-e", "TOKEN=swordfish"], "/bin/true").ok();
    assert!(log.one(json!({"event": "command"}))["env"].as_array().unwrap().contains(&json!("TOKEN")));
    assert!(!log.text().contains("swordfish"));
}

#[test]
fn sandboxes_share_a_file_that_only_its_owner_can_read() {
    let log = Log::new();
    for mut job in [(); 2].map(|()| log.sh(&[], "/bin/true").spawn()) {
        job.finish().ok();
    }
    let ends = log.all(&json!({"event": "end"}));
    assert_ne!(ends[0]["sandbox"], ends[1]["sandbox"]);
    assert_eq!(fs::metadata(&log.path).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn every_short_program_is_logged_with_its_parent_and_user() {
    for machine in [&[][..], &["--cpus=2", "--cold"]] {
        let log = Log::new();
        let script = "for i in {1..60}; do /bin/true $i; done; echo $$";
        let shell: u32 = log.sh(&[machine, &["-u", "7"]].concat(), script).ok().trim().parse().unwrap();
        let children = log.all(&json!({"source": "guest", "via": "exec", "parent": shell, "uid": 7}));
        let found: Vec<_> = children.iter().map(|child| child["argv"].clone()).collect();
        assert_eq!(found, (1..=60).map(|i| json!(["/bin/true", i.to_string()])).collect::<Vec<_>>(), "{machine:?}");
    }
}

#[test]
fn a_process_that_starts_no_program_is_logged() {
    let log = Log::new();
    let ids: Value = log.sh(&[], "(echo \"[$BASHPID, $$]\"); :").ok().parse().unwrap();
    log.one(json!({"event": "process", "via": "fork", "pid": ids[0], "parent": ids[1]}));
}

#[test]
fn a_guests_arguments_stay_text() {
    let log = Log::new();
    log.sh(&[], r#"(exec -a $'\e[2J\n\x7f\xc2\x9b\xe2\x80\xae\xff"' /usr/bin/true)"#).ok();
    log.one(json!({"program": "/usr/bin/true", "argv": ["\x1b[2J\n\x7f\u{9b}\u{202e}\\xff\""]}));
    assert!(log.text().bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')));
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_flood_is_bounded_and_counted_and_the_end_is_still_logged() {
    let log = Log::new();
    log.sh(&[], r"word=$(head -c 8000 /dev/zero | tr '\0' '\1'); for i in {1..200}; do /bin/true $word; done").ok();
    let kept = log.all(&json!({"program": "/usr/bin/true"})).len() as u64;
    assert!(kept < 200 && log.text().len() < 16 << 20);
    assert!(log.one(json!({"event": "end"}))["dropped"].as_u64().unwrap() >= 200 - kept);
    log.one(json!({"event": "command_end", "status": 0}));
}

#[test]
fn the_hosts_time_limits_are_logged() {
    for (option, limit, reason) in
        [("--timeout=1", "time", "time_limit"), ("--cpu-time=3", "cpu_time", "cpu_time_limit")]
    {
        let log = Log::new();
        log.sh(&[option], "while :; do :; done").finish().exited(124);
        log.one(json!({"source": "host", "limit": limit}));
        log.one(json!({"event": "end", "reason": reason, "caught_up": false}));
    }
}

#[test]
fn the_limit_on_processes_is_logged() {
    let log = Log::new();
    run(&["--audit", &log.path, "--pids=1"], &["sh", "-c", "/bin/true; :"]).finish().said("fork");
    log.one(json!({"source": "guest", "limit": "pids", "count": 1}));
}

#[test]
fn a_kill_for_want_of_memory_is_logged() {
    let log = Log::new();
    log.sh(&["--cold", "--memory=96M"], "tail /dev/zero").finish().exited(137);
    log.one(json!({"source": "guest", "limit": "memory"}));
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_disk_that_was_full_is_logged_although_it_was_emptied() {
    let log = Log::new();
    log.sh(&["--cold", "--disk=64M"], "cat /dev/zero >/big || rm /big; :").finish().exited(0).said("No space");
    log.one(json!({"source": "guest", "limit": "disk"}));
}

#[test]
fn a_start_that_fails_is_logged() {
    for action in ["run", "create"] {
        let log = Log::new();
        cinderbox(&[action, "--audit", &log.path, "--from", "no-such-snapshot"]).finish().exited(125);
        assert_eq!(log.host_events(), ["failure", "end"]);
        assert!(log.lines()[0]["message"].as_str().unwrap().contains("no-such-snapshot"));
    }
}

#[test]
fn a_log_that_cannot_be_opened_stops_the_start() {
    let log = Log::new();
    sh(&["--audit", &log.scratch.path("no/log")], "echo ran").finish().failed("cannot open the audit log", "path");
    sh(&["--audit", &log.scratch.path("")], "echo ran").finish().failed("not a regular file", "--audit");
}

#[test]
fn a_log_that_cannot_be_written_stops_the_start() {
    let log = Log::new();
    sh(&[], "true").ok();
    // Sparse, and beyond a limit that is above the size of every other file.
    fs::File::create(&log.path).unwrap().set_len(16 << 30).unwrap();
    let limited = log.sh(&[], "echo ran").under(&["prlimit", &format!("--fsize={}", 8u64 << 30)]);
    limited.finish().failed("cannot write the audit log", "make room");
}

#[test]
fn a_process_that_the_library_drops_ends_its_log() {
    let (log, mut options) = (Log::new(), Options::default());
    options.audit = Some(log.path.clone().into());
    drop(Store::open().unwrap().run(&options, &Command::new(["sleep", "300"])).unwrap());
    log.one(json!({"event": "end", "reason": "abandoned"}));
}

#[test]
fn a_named_sandbox_logs_its_commands_saves_and_removal() {
    let log = Log::new();
    let sandbox = log.create(&[]);
    sandbox.sh(&[], "/bin/true first").ok();
    log.one(json!({"name": sandbox.0, "argv": ["/bin/true", "first"]}));
    sandbox.sh(&["--timeout=1"], "sleep 300").finish().exited(124);
    cinderbox(&["snapshot", "save", &sandbox.0, &sandbox.0]).ok();
    cinderbox(&["snapshot", "rm", &sandbox.0]).ok();
    drop(sandbox);
    assert_eq!(
        log.host_events(),
        ["start", "command", "command_end", "command", "command_end", "limit", "save", "end"]
    );
    log.one(json!({"event": "end", "reason": "removed", "caught_up": true}));
}

#[test]
fn a_fork_logs_to_the_same_file_under_its_own_name() {
    let log = Log::new();
    let parent = log.create(&[]);
    let child = parent.fork();
    child.sh(&[], "/bin/true child").ok();
    parent.sh(&[], "/bin/true parent").ok();
    log.one(json!({"event": "fork", "name": parent.0, "child": child.0}));
    log.one(json!({"event": "start", "name": child.0, "parent": parent.0}));
    assert_eq!(log.one(json!({"argv": ["/bin/true", "child"]}))["name"], child.0);
    assert_eq!(log.one(json!({"argv": ["/bin/true", "parent"]}))["name"], parent.0);
}

#[test]
fn a_snapshot_of_an_audited_sandbox_stops_watching() {
    let log = Log::new();
    let sandbox = log.create(&[]);
    cinderbox(&["snapshot", "save", &sandbox.0, &sandbox.0]).ok();
    let script = "until [[ $(ls /proc/1/task) == 1 ]]; do sleep 0.1; done";
    let restored = sh(&["--from", &sandbox.0, "--timeout=60"], script).finish();
    cinderbox(&["snapshot", "rm", &sandbox.0]).ok();
    restored.ok();
}

#[test]
fn an_exec_that_is_killed_gets_an_end_without_a_status() {
    let log = Log::new();
    let sandbox = log.create(&[]);
    let mut job = sandbox.sh(&[], "echo ready; sleep 300").spawn();
    job.expect_line("ready");
    job.signal(Signal::KILL);
    log.wait_for(json!({"event": "command_end", "status": null}));
}

#[test]
fn a_time_to_live_that_runs_out_is_logged() {
    let log = Log::new();
    let _sandbox = log.create(&["--ttl=1"]);
    log.wait_for(json!({"event": "end", "reason": "ttl"}));
    log.one(json!({"source": "host", "limit": "ttl"}));
}
