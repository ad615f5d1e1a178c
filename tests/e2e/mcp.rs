//! How `cinderbox mcp` ends. tests/clients/test_mcp.py drives its tools with the official client.

use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Write, pipe};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Home, Job, Scratch, wait_until};

struct Client {
    job: Job,
    requests: PipeWriter,
    replies: BufReader<PipeReader>,
}

impl Client {
    fn start(home: &Home, options: &[&str]) -> Self {
        let ((stdin, requests), (replies, stdout)) = (pipe().unwrap(), pipe().unwrap());
        let job = home.cinderbox(&[&["mcp"], options].concat()).stdin(stdin).stdout(stdout).spawn();
        let mut client = Self { job, requests, replies: BufReader::new(replies) };
        let about = json!({ "name": "test", "version": "1" });
        client.send("initialize", json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": about }));
        assert_eq!(client.result()["serverInfo"]["name"], "cinderbox");
        writeln!(client.requests, "{}", json!({ "jsonrpc": "2.0", "method": "notifications/initialized" })).unwrap();
        client
    }

    fn send(&mut self, method: &str, params: Value) {
        writeln!(self.requests, "{}", json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }))
            .unwrap();
    }

    /// Fails at any line that is not the protocol's.
    fn result(&mut self) -> Value {
        let mut line = String::new();
        self.replies.read_line(&mut line).unwrap();
        serde_json::from_str::<Value>(&line).expect(&line)["result"].take()
    }

    fn call(&mut self, tool: &str, arguments: Value) -> String {
        self.send("tools/call", json!({ "name": tool, "arguments": arguments }));
        self.result()["content"][0]["text"].as_str().unwrap().into()
    }
}

#[test]
fn no_sandbox_checkpoint_or_process_outlasts_the_server() {
    let home = Home::with_template();
    let held = || {
        let folders = ["sandboxes", "snapshots", "tmp"].map(|name| std::fs::read_dir(home.root().join(name)));
        folders.into_iter().flatten().flatten().count()
    };
    for signal in [None, Some(Signal::TERM), Some(Signal::KILL)] {
        let mut client = Client::start(&home, &["--name", "mine", "--timeout", "0.5"]);
        assert_eq!(held(), 0, "the sandbox starts on first use");
        assert_eq!(client.call("checkpoint", json!({ "name": "a" })), "saved");
        assert_eq!(client.call("roll_back", json!({ "name": "a" })), "rolled back");
        let ending = client.call("run", json!({ "command": "sleep 300", "timeout": 1000 }));
        assert!(ending.contains("time limit of 500ms"), "{ending}");
        assert_eq!(held(), 2);

        let Client { mut job, requests, replies } = client;
        match signal {
            Some(signal) => job.signal(signal),
            None => drop(requests),
        }
        let status = job.wait();
        if signal == Some(Signal::KILL) {
            wait_until("the supervisor has cleaned up", || held() == 0);
        } else {
            assert_eq!((status.code(), held()), (Some(0), 0));
        }
        home.wait_until_no_process_remains();
        assert_eq!(replies.lines().count(), 0);
    }
}

#[test]
fn the_end_of_a_client_saves_or_applies_the_models_work() {
    let (home, project) = (Home::with_template(), Scratch::new());
    let (path, unapplied) = (project.path(""), home.root().join("unapplied"));
    project.sh("echo 0 >a");
    let work = |options: &[&str]| {
        let mut client = Client::start(&home, &[&["--workspace", &path], options].concat());
        client.call("edit_file", json!({ "path": "a", "old_text": "0", "new_text": "1" }));
        client
    };
    let take_saved = || project.sh(&format!("cat {0}/*/files/a; rm -r {0}", unapplied.display()));

    let Client { mut job, requests, .. } = work(&[]);
    drop(requests);
    job.finish().exited(0).said(&format!("changes are saved in {}", unapplied.display()));
    assert_eq!(take_saved(), "1\n");

    // Clients kill a server that is slow to end.
    work(&[]).job.signal(Signal::KILL);
    wait_until("the sandbox has gone", || home.names(&["ls"]).is_empty());
    assert_eq!((take_saved(), project.sh("cat a")), ("1\n".into(), "0\n".into()));

    let mut client = work(&["--apply"]);
    client.job.signal(Signal::TERM);
    client.job.finish().exited(0).said("0 added, 1 changed");
    assert!(project.sh("cat a") == "1\n" && !unapplied.exists());
}

#[test]
fn work_that_cannot_be_taken_out_is_kept_and_a_dead_sandbox_leaves_its_checkpoint() {
    let (home, project) = (Home::with_template(), Scratch::new());
    let finish = |command: &str, has_checkpoint: bool| {
        let mut client = Client::start(&home, &["--workspace", &project.path("")]);
        client.call("write_file", json!({ "path": "a", "content": "work" }));
        if has_checkpoint {
            client.call("checkpoint", json!({ "name": "a" }));
        }
        client.call("run", json!({ "command": command }));
        drop(client.requests);
        client.job.finish()
    };
    finish("truncate -s 1T huge", false).failed("cannot read the workspace's changes", "create --from");
    assert_eq!(home.run(&["--from", &home.names(&["snapshot", "ls"])[0]], &["cat", "/workspace/a"]).ok(), "work");

    finish("echo c >/proc/sysrq-trigger", true).exited(0).said("newest checkpoint");
    assert_eq!(project.sh(&format!("cat {}/unapplied/*/files/a", home.root().display())), "work");
}
