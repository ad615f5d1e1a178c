//! `run_code` under an operator's policy and on other images. tests/clients has the rest, through the SDKs.

use serde_json::{Value, json};

use crate::harness::api::{self, Access, Reply, Server};
use crate::harness::{Scratch, Served};

fn execute(server: &Server, Access(id, token): &Access, code: &str) -> Reply {
    let headers = [("E2b-Sandbox-Id", &**id), ("X-Access-Token", token), ("E2b-Sandbox-Port", "49999")];
    server.send("POST /execute", &headers, json!({ "code": code }).to_string().as_bytes())
}

/// The first line of the type `kind`.
#[track_caller]
fn event(reply: &Reply, kind: &str) -> Value {
    let text = reply.text();
    let mut events = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    events.find(|event| event["type"] == kind).unwrap_or_else(|| panic!("no {kind} in {text}"))
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_cell_has_the_policys_time_limit_and_is_in_the_audit_log() {
    let (served, scratch) = (Served::new(), Scratch::new());
    let (policy, audit) = (scratch.file("policy", "timeout = '45s'"), scratch.path("audit"));
    let server = served.serve(&["--policy", &policy, "--audit", &audit]);
    let sandbox = server.create(json!({}));
    let endless = execute(&server, &sandbox, "kept = 7; import time; time.sleep(9999)");
    assert_eq!(event(&endless, "keepalive"), json!({ "type": "keepalive" }));
    assert_eq!(event(&endless, "error")["name"], "TimeLimit");
    assert_eq!(event(&execute(&server, &sandbox, "kept"), "result")["text"], "7");
    assert!(std::fs::read_to_string(audit).unwrap().contains(r#"["run_code","python","kept"]"#));
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn an_image_without_python_runs_commands_and_says_why_it_runs_no_code() {
    let (served, scratch) = (Served::new(), Scratch::new());
    scratch.sh("mkdir -p root/bin; cp $(command -v busybox) root/bin/sh; printf '#!/bin/sh\\nsh \"$@\"' >root/bin/bash
        chmod +x root/bin/bash");
    served.0.cinderbox(&["image", "import", &scratch.path("root"), "code-interpreter-v1"]).ok();
    let server = served.serve(&[]);
    let sandbox = server.create(json!({ "templateID": "code-interpreter-v1" }));
    assert_eq!(server.sh(&sandbox, "echo here"), "here\n");
    execute(&server, &sandbox, "1").refused(400, "it has no python3");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_cell_gets_a_secrets_placeholder_and_its_ca_as_a_command_does() {
    let (served, scratch) = (Served::new(), Scratch::new());
    let policy = scratch.file("policy", "secrets = 'TOKEN@localhost:1'");
    let mut command = api::command("cinderbox", served.0.root(), &["--policy", &policy, "--max-memory", "64G"]);
    command.env("TOKEN", "the-real-value");
    let server = Server::start(command);
    let sandbox = server.create(json!({ "envVars": { "REQUESTS_CA_BUNDLE": "/tmp/own.pem" } }));
    server.sh(&sandbox, "touch /tmp/own.pem");
    let of_command = server.sh(&sandbox, "echo -n $TOKEN $REQUESTS_CA_BUNDLE $SSL_CERT_FILE");
    assert!(of_command.starts_with("cinderbox_secret_") && !of_command.contains("own.pem"), "{of_command}");
    let code = "import os; os.path.expandvars('$TOKEN $REQUESTS_CA_BUNDLE $SSL_CERT_FILE')";
    assert_eq!(event(&execute(&server, &sandbox, code), "result")["text"], of_command);
}
