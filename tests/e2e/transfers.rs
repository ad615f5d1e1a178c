//! `run --in` and `--out`.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Call, Home, Outcome, Scratch, run, sh};

/// `call` with `scratch` as the host's working folder, and with a report.
fn within(scratch: &Scratch, call: Call) -> Call {
    call.after(&format!("cd '{}'", scratch.root().display())).reported()
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

fn outcomes(outcome: &Outcome) -> Value {
    outcome.report["outputs"].as_array().unwrap().iter().map(|output| output["outcome"].clone()).collect()
}

#[test]
fn files_and_trees_go_in_for_the_user_and_come_back_from_a_command_that_fails() {
    let scratch = Scratch::new();
    scratch.sh(
        "mkdir -p project data/sub results; echo old | tee project/a results/stale.xml; echo new >a:1; ln -s a:1 link
        echo 1 >data/sub/f; mkfifo data/pipe",
    );
    let options = words(
        "-u user --workspace project --in a:1:./a --in data:/new/deep/data --in data/sub:/tmp --in link:into/
        --out /new/deep:results/7/tree --out into/link:results/7/ --out stale.xml:results/stale.xml",
    );
    let script = "cat a /tmp/f; stat -c %U a into /new /new/deep/data/sub/f /tmp; echo 2 >/new/deep/g; exit 3";
    let outcome = within(&scratch, sh(&options, script)).finish();
    outcome.exited(3).said("the output /workspace/stale.xml is missing").said("without the special file pipe");
    assert_eq!(outcome.text(), "new\n1\nuser\nuser\nuser\nuser\nroot\n");
    assert_eq!(outcomes(&outcome), json!(["copied", "copied", "missing"]));
    assert_eq!(outcome.report["outputs"][2]["destination"], "results/stale.xml");
    assert_eq!(scratch.sh("cd results; grep -r . | LC_ALL=C sort"), "7/link:new\n7/tree/data/sub/f:1\n7/tree/g:2\n");
}

#[test]
fn outputs_come_back_after_a_time_limit_a_signal_and_a_missing_program() {
    let scratch = Scratch::new();
    scratch.file("given", "1\n");
    let options = |more| [words("--in given:/f"), words(more)].concat();
    let limited = run(&options("--timeout 1 --out /f:limited"), &["sleep", "3000"]);
    within(&scratch, limited).finish().exited(124);

    let mut job = within(&scratch, sh(&options("--out /f:signalled"), "echo ready; exec sleep 3000")).spawn();
    job.expect_line("ready");
    job.signal(Signal::INT);
    job.finish().exited(130);

    within(&scratch, run(&options("--out /f:not-found"), &["no-such-program"])).finish().exited(127);
    assert_eq!(scratch.sh("cat limited signalled not-found"), "1\n1\n1\n");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn outputs_outlast_a_lack_of_memory_and_are_reported_lost_with_the_guest() {
    let scratch = Scratch::new();
    for (options, script, status, outcome, words_said) in [
        ("--cold --memory 64M", "exec tail /dev/zero", 137, "copied", "--memory"),
        ("--cpu-time 5", "while :; do :; done", 124, "lost", "/f is lost: --cpu-time ends the whole guest"),
        ("", "echo c >/proc/sysrq-trigger", 125, "lost", "/f is lost: the guest crashed"),
        ("", "rm /f; mkfifo /f", 125, "failed", "/f was not copied"),
        ("", "rm /f", 0, "missing", "/f is missing"),
    ] {
        scratch.file("f", "stale");
        let options = [words(options), words("--out /f:f")].concat();
        let ended = within(&scratch, sh(&options, &format!("echo new >/f; {script}"))).finish();
        assert_eq!(outcomes(ended.exited(status).said(words_said)), json!([outcome]));
        assert_eq!(scratch.sh("! test -e f || cat f"), if outcome == "copied" { "new\n" } else { "" });
    }
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_run_from_a_snapshot_takes_inputs_and_applies_its_workspace_beside_its_outputs() {
    let (home, scratch) = (Home::with_template(), Scratch::new());
    scratch.sh("mkdir project; echo 1 >project/a; echo 2 >b");
    let guest = home.create(&["-u", "user"]);
    assert_eq!(guest.sh("echo $USER"), "user\n");
    guest.save("env");
    let options = words("--from env --workspace project --apply --in b:/b --out a:project/a --out /b:c");
    within(&scratch, home.sh(&options, "cat /b >>a; echo $USER >/b")).ok();
    assert_eq!(scratch.sh("cat project/a c"), "1\n2\nroot\n");

    let refused = within(&scratch, home.sh(&words("--in b:/etc/passwd/b --out /b:c"), "echo ran")).finish();
    refused.exited(125).said("cannot copy the input b: in the sandbox: cannot create /etc/passwd");
    assert_eq!((refused.text(), scratch.sh("cat c")), (String::new(), "root\n".into()));
}
