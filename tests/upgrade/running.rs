//! Sandboxes that the release left running. Their supervisor, monitor and agent are all the release's.

use std::fs;
use std::io::Write;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::https::{self, header, read_head, reply, say};
use crate::harness::{Guest, Scratch, assert_same_bytes, noise, wait_until};
use crate::release::{self, ByRelease};
use crate::{assert_keeps, counter, keeps};

/// Asserts that `inspect`, `ls` and `logs` tell what the release's do, of the only sandbox in its store.
#[track_caller]
fn assert_described_as_by_release(guest: &Guest<'_>) {
    let (home, name) = (guest.home, guest.name.as_str());
    let mut released = release::json(home, &["inspect", name]);
    // The figures grow from one call to the next.
    let usage = released.as_object_mut().unwrap().remove("usage").unwrap();
    let today = guest.inspect();
    assert_keeps(&today, &released);
    assert_eq!(today["usage"].is_object(), usage.is_object());
    assert_keeps(&home.json(&["ls"]), &json!([released]));
    assert_keeps(&home.json(&["logs", name]), &release::json(home, &["logs", name]));
}

#[test]
fn a_sandbox_takes_commands_and_copies_and_can_be_removed() {
    let (home, scratch) = (release::store(), Scratch::new());
    let guest = release::create(&home, &["--name", "old", "-e", "WORD=kept", "-w", "/tmp", "-u", "user"]);
    guest.exec(&["-u", "root"], &["sh", "-c", "echo hello >/dev/console"]).by_release().ok();
    wait_until("the line is logged", || home.cinderbox(&["logs", "old"]).ok().contains("console: hello"));
    assert_described_as_by_release(&guest);

    assert_eq!(guest.sh("echo $WORD $PWD $(whoami) $HOSTNAME"), "kept /tmp user old\n");
    let bytes = noise(300_000);
    let outcome = guest.exec(&["-i"], &["sh", "-c", "cat; echo aside >&2; exit 7"]).input(bytes.clone()).finish();
    assert_same_bytes(&outcome.exited(7).stdout, &bytes);
    assert_eq!(outcome.stderr, "aside\n");
    assert_eq!(guest.exec(&["-t"], &["tty"]).ok(), "/dev/pts/0\r\n");
    guest.exec(&[], &["no-such-program"]).finish().exited(127);
    guest.exec(&["--timeout", "2"], &["sleep", "300"]).finish().exited(124);
    let mut job = guest.exec(&[], &["sh", "-c", "trap 'exit 9' TERM; echo ready; sleep 300 & wait"]).spawn();
    job.expect_line("ready");
    job.signal(Signal::TERM);
    job.finish().exited(9);

    home.cinderbox(&["cp", &scratch.file("sent", &bytes), "old:/tmp/sent"]).ok();
    guest.sh("mkdir tree; mv sent tree/file; ln -s file tree/link");
    home.cinderbox(&["cp", "old:/tmp/tree", &scratch.path("tree")]).ok();
    assert_same_bytes(&fs::read(scratch.path("tree/link")).unwrap(), &bytes);

    home.cinderbox(&["rm", "old"]).ok();
    assert!(home.names(&["ls"]).is_empty());
    home.wait_until_no_process_remains();
}

#[test]
fn a_sandbox_can_be_committed_with_its_defaults() {
    let home = release::store();
    let guest = release::create(&home, &["-e", "WORD=kept", "-w", "/tmp", "-u", "user"]);
    guest.sh("echo mine >file");
    home.cinderbox(&["commit", &guest.name, "kept"]).finish().exited(0).said("WORD");
    assert_eq!(home.sh(&["--image", "kept", "--cold"], "echo $WORD $(whoami) $(cat file)").ok(), "kept user mine\n");
}

#[test]
fn a_sandbox_can_be_saved_and_forked_with_its_processes() {
    let home = release::store();
    let guest = release::create(&home, &["-e", "WORD=kept"]);
    release::sh(&guest, counter::START);
    assert_eq!(release::sh(&guest, counter::ASK), "1");
    // It must not take the release's files for leftovers.
    home.cinderbox(&["gc"]).ok();

    guest.save("saved");
    assert_eq!(guest.sh(counter::ASK), "2");
    let forks = guest.fork(2);
    assert_eq!(forks.len(), 2);
    assert_eq!(guest.sh(counter::ASK), "3");
    home.cinderbox(&["rm", &guest.name]).ok();

    for fork in &forks {
        assert_eq!(fork.sh(counter::ASK), "3");
        assert_eq!(fork.sh("echo $WORD $HOSTNAME"), format!("kept {}\n", fork.name));
    }
    assert_eq!(home.cinderbox(&["snapshot", "verify", "saved"]).ok(), "saved: ok\n");
    assert_eq!(home.sh(&["--from", "saved"], counter::ASK).ok(), "2");
}

#[test]
fn a_sandbox_and_its_fork_keep_their_grants_limits_and_audit_log() {
    const HOST: &str = "host.cinderbox.internal";
    let (home, scratch) = (release::store(), Scratch::new());
    let [allowed, denied] = [(); 2].map(|()| https::serve(|mut stream| stream.write_all(b"hi\n").unwrap()));
    let api = https::serve_tls(HOST, scratch.path("root.pem").as_ref(), |tls| {
        let Some(head) = read_head(tls) else { return };
        let has_secret = header(&head, "authorization") == Some("the-real-value");
        say(tls, reply("200 OK", if has_secret { "welcome" } else { "who?" }));
    });
    let policy = format!(
        "allow = ['{HOST}:{allowed}']\nsecrets = ['TOKEN@{HOST}:{api}']\nports = ['0:8080']\n\
         pids = 77\ncpu-time = '1h'\ntimeout = '2s'"
    );
    let (policy, log) = (scratch.file("policy", policy), scratch.path("audit"));
    let create = home.cinderbox(&["create", "--name", "old", "--policy", &policy, "--audit", &log, "--ttl", "2h"]);
    create.env("TOKEN", "the-real-value").env("SSL_CERT_FILE", scratch.path("root.pem")).by_release().ok();
    let parent = home.guest("old");
    release::assert_supervises(&home, "old");

    let assert_policy_holds = |guest: &Guest<'_>| {
        let sh = |script: &str| guest.exec(&["--timeout", "10m"], &["bash", "-ec", script]).finish();
        assert_eq!(sh(&format!("cat </dev/tcp/{HOST}/{allowed}")).ok(), "hi\n");
        sh(&format!("cat </dev/tcp/{HOST}/{denied}")).exited(1).said(&format!("--allow {HOST}:{denied}"));
        assert_eq!(sh(&format!(r#"curl -sS -H "Authorization: $TOKEN" https://{HOST}:{api}"#)).ok(), "welcome");
        guest.exec(&[], &["sleep", "300"]).finish().exited(124);
        let info = guest.inspect();
        assert_keeps(&info, &json!({ "pids": 77, "cpu_time_ms": 3_600_000.0 }));
        // The time to live begins when the guest is ready.
        let ttl = info["expires_at"].as_u64().unwrap() - info["created_at"].as_u64().unwrap();
        assert!((7200..7500).contains(&ttl), "{info}");
    };
    assert_policy_holds(&parent);
    assert_described_as_by_release(&parent);
    parent.save("saved");
    let fork = parent.fork(1).remove(0);
    home.cinderbox(&["rm", "old"]).ok();
    assert_policy_holds(&fork);
    home.cinderbox(&["rm", &fork.name]).ok();

    let text = fs::read_to_string(&log).unwrap();
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let assert_logged = |fields: Value| {
        assert!(lines.iter().any(|line| keeps(line, &fields)), "no line has {fields}:\n{text}");
    };
    for name in ["old", &fork.name] {
        assert_logged(json!({ "name": name, "event": "command", "argv": ["sleep", "300"], "timeout_ms": 2000.0 }));
        assert_logged(json!({ "name": name, "event": "command_end", "ending": "time_limit", "status": 124 }));
        assert_logged(json!({ "name": name, "event": "command_end", "ending": "exit", "exit_code": 1 }));
        assert_logged(json!({ "name": name, "event": "process", "program": "/usr/bin/curl" }));
        assert_logged(json!({ "name": name, "event": "denial", "port": denied }));
        assert_logged(json!({ "name": name, "event": "end", "reason": "removed" }));
    }
    assert_logged(json!({ "name": "old", "event": "save", "snapshot": "saved" }));
    assert_logged(json!({ "name": "old", "event": "fork", "child": fork.name }));
}

#[test]
fn a_sandbox_that_dies_tells_why_and_is_collected() {
    let home = release::store();
    let guest = release::create(&home, &[]);
    guest.exec(&[], &["sh", "-c", "echo c >/proc/sysrq-trigger"]).finish().failed("panicked", "");
    assert!(guest.wait_until_dead().contains("panicked"));
    home.wait_until_no_process_remains();
    assert_described_as_by_release(&guest);
    assert_eq!(home.json(&["gc"])["sandboxes"], json!([guest.name]));
}

#[test]
fn a_workspace_can_be_compared_and_applied() {
    let (home, project, logs) = (release::store(), Scratch::new(), Scratch::new());
    for name in ["applied", "changed", "contested", "removed"] {
        project.file(name, "0\n");
    }
    let read = |name| fs::read_to_string(project.path(name)).ok();
    let guest = release::create(&home, &["--workspace", &project.path(""), "--audit", &logs.path("audit")]);
    let call = |action, guest: &Guest<'_>| home.cinderbox(&[action, &guest.name]);
    release::sh(&guest, "echo 1 >applied");
    call("apply", &guest).by_release().ok();
    release::sh(&guest, "echo 1 | tee changed added; rm removed");
    // Only the release's record of its last apply shows that this change is the host's alone.
    project.file("applied", "host\n");

    let patch = call("diff", &guest).ok();
    assert!(patch.contains("--- a/changed\n+++ b/changed\n@@ -1,1 +1,1 @@\n-0\n+1\n"), "{patch}");
    assert_eq!(patch, call("diff", &guest).by_release().ok());
    assert_eq!(call("apply", &guest).ok(), "1 added, 1 changed, 1 removed\n");
    let found = ["added", "applied", "changed", "removed"].map(read);
    assert_eq!(found.each_ref().map(Option::as_deref), [Some("1\n"), Some("host\n"), Some("1\n"), None]);
    let log = fs::read_to_string(logs.path("audit")).unwrap();
    let last: Value = serde_json::from_str(log.lines().rfind(|line| line.contains(r#""apply""#)).unwrap()).unwrap();
    assert_keeps(&last, &json!({ "added": 1, "changed": 1, "removed": 1 }));

    let fork = guest.fork(1).remove(0);
    fork.sh("echo fork >contested");
    assert_eq!(call("apply", &fork).ok(), "0 added, 1 changed, 0 removed\n");
    guest.sh("echo parent >contested");
    call("apply", &guest).finish().exited(1).said("both the host and the sandbox changed contested");
    assert_eq!(read("contested").unwrap(), "fork\n");
}
