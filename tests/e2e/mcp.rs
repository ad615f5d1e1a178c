//! How `cinderbox mcp` ends. tests/clients/test_mcp.py drives its tools with the official client.

use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Write, pipe};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Home, Job, wait_until};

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
