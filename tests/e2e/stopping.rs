//! `stop`, `start`, `--idle-stop`, `update`, `stats`, labels, and the files of a dead sandbox.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::network::{Server, isolated};
use crate::harness::{Guest, Home, Scratch, wait_until};

const VALUE: &str = "a-value-that-is-never-stored";
const SHOUTER: &str = "import socket
listener = socket.create_server(('', 80))
print()
while True:
    with listener.accept()[0] as s: s.sendall(s.makefile('rb').read().upper())";

fn exchange(port: u16) -> std::io::Result<String> {
    let mut stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.write_all(b"hello").and_then(|()| stream.shutdown(Shutdown::Write))?;
    std::io::read_to_string(stream)
}

#[track_caller]
fn wait_until_stopped(guest: &Guest<'_>) {
    wait_until("the sandbox is stopped", || guest.inspect()["state"] == "stopped");
}

#[track_caller]
fn fetch(guest: &Guest<'_>, path: &str) -> String {
    let scratch = Scratch::new();
    guest.home.cinderbox(&["cp", &format!("{}:{path}", guest.name), &scratch.path("copy")]).finish().exited(0);
    fs::read_to_string(scratch.path("copy")).unwrap()
}

fn hosts_events(log: &str) -> Vec<Value> {
    let lines = fs::read_to_string(log).unwrap();
    lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).filter(|it| it["source"] == "host").collect()
}

#[test]
fn a_stopped_sandbox_has_no_process_and_starts_as_it_was_and_a_dead_one_gives_up_its_files() {
    let (home, scratch) = (Home::with_template(), Scratch::new());
    let log = scratch.path("audit");
    let guest = home.create(&[
        "--name", "a", "-e", "A=1", "--ttl", "1h", "--allow", "a.test", "--label", "team=x", "--audit", &log,
    ]);
    guest.sh("echo early >/early; sleep 1001 &");
    let before = guest.inspect();
    home.cinderbox(&["stop", "a", "a"]).ok();
    home.wait_until_no_process_remains();
    home.cinderbox(&["gc"]).ok();
    guest.exec(&[], &["true"]).finish().failed("the sandbox a is stopped", "cinderbox start a");
    assert_eq!(fetch(&guest, "/early"), "early\n");
    assert_eq!(home.cinderbox(&["ls", "-q", "--label", "team=x", "--label", "team"]).ok(), "a\n");
    assert_eq!(home.cinderbox(&["ls", "-q", "--label", "team=y"]).ok(), "");
    assert_eq!((&guest.inspect()["state"], guest.stat("memory_bytes")), (&json!("stopped"), 0.0));
    guest.call("update", &["--allow", "b.test", "--disallow", "a.test"]).ok();

    home.cinderbox(&["start", "a", "a"]).ok();
    let after = guest.inspect();
    assert_eq!((&after["expires_at"], &after["grants"]["allow"]), (&before["expires_at"], &json!(["b.test"])));
    assert!(after["usage"]["cpu_ms"].as_f64() > before["usage"]["cpu_ms"].as_f64());
    assert_eq!(guest.sh("echo $A $(uname -n) $(pgrep -c sleep); echo late >/late; rm /etc/issue; sync"), "1 a 1\n");
    guest.signal("monitor", Signal::KILL);
    guest.wait_until_dead();
    guest.call("start", &[]).finish().failed("is dead", "cinderbox cp");
    assert_eq!(fetch(&guest, "/late"), "late\n");

    let events: Vec<_> = hosts_events(&log).iter().map(|line| line["event"].as_str().unwrap().to_owned()).collect();
    assert_eq!(events.join(" "), "start command command_end stop update start command command_end failure end");
    assert!(hosts_events(&log).iter().all(|line| line["sandbox"] == hosts_events(&log)[0]["sandbox"]));
}

#[test]
fn an_idle_sandbox_keeps_only_its_supervisor_and_a_command_or_a_client_starts_it() {
    isolated(|_| {
        let home = Home::with_template();
        let guest = home.create(&["--idle-stop", "500ms", "-p", "80"]);
        guest.start_python(SHOUTER);
        wait_until_stopped(&guest);
        wait_until("the monitor is gone", || home.processes().len() == 1);
        assert_eq!(exchange(80).unwrap(), "HELLO");
        wait_until_stopped(&guest);
        assert_eq!((guest.stat("received_bytes"), guest.stat("sent_bytes")), (5.0, 5.0));
        // As after a restart of the host.
        guest.signal("supervisor", Signal::KILL);
        home.wait_until_no_process_remains();
        assert_eq!(guest.sh("sleep 1.5; pgrep -c python3"), "1\n");
    });
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_job_or_an_open_connection_keeps_a_sandbox_from_stopping() {
    isolated(|_| {
        let home = Home::with_template();
        let guest = home.create(&["--idle-stop", "1s", "-p", "80"]);
        guest.start_python(SHOUTER);
        let stays = |monitor| {
            // Nothing shows that a stop will not come, but that it has not after several times its delay.
            std::thread::sleep(std::time::Duration::from_secs(4));
            assert_eq!(guest.inspect()["monitor_pid"], monitor);
        };
        let client = TcpStream::connect("127.0.0.1:80").unwrap();
        wait_until("it runs", || guest.inspect()["state"] == "running");
        stays(guest.inspect()["monitor_pid"].clone());
        let job = guest.exec(&["-d"], &["sleep", "1000"]).ok();
        drop(client);
        stays(guest.inspect()["monitor_pid"].clone());
        guest.call("kill", &[job.trim()]).ok();
        wait_until_stopped(&guest);
        // Clients that come at any moment of a stop or a start are all served.
        for delay in 0..20 {
            std::thread::sleep(std::time::Duration::from_millis(950 + delay * 15));
            assert_eq!(if delay % 2 == 0 { exchange(80).unwrap() } else { guest.sh("printf HELLO") }, "HELLO");
        }
        wait_until_stopped(&guest);
        drop(guest);
        home.wait_until_no_process_remains();
        assert_eq!(home.names(&["ls"]), [""; 0]);
    });
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn update_changes_rules_and_ports_all_or_not_at_all_and_a_denial_suggests_it() {
    isolated(|_| {
        let (home, scratch, _server, _taken) =
            (Home::shared(), Scratch::new(), Server::echo(7), TcpListener::bind("127.0.0.1:90").unwrap());
        let guest = home.create(&["--audit", &scratch.path("audit")]);
        let talk = || guest.exec(&[], &["bash", "-ec", "exec 3<>/dev/tcp/127.0.0.1.test/7; echo hi >&3; head -1 <&3"]);
        talk().finish().exited(1).said(&format!("run: cinderbox update {} --allow 127.0.0.1.test", guest.name));
        let rules = ["--allow", "127.0.0.1.test:7", "--allow", "127.0.0.1:7"];
        guest.call("update", &[&rules[..], &["-p", "90:80"]].concat()).finish().failed("already in use", "-p");
        guest.call("update", &["--disallow", "a.test"]).finish().failed("no rule a.test", "it has none");
        assert_eq!(guest.inspect()["grants"]["allow"], json!([]));
        guest.call("update", &[&rules[..], &["-p", "8080:80", "--ttl", "1h"]].concat()).ok();
        assert_eq!(talk().ok(), "hi\n");
        guest.start_python(SHOUTER);
        assert_eq!(exchange(8080).unwrap(), "HELLO");

        let mut client = TcpStream::connect("127.0.0.1:8080").unwrap();
        client.write_all(&[0; 1000]).unwrap();
        wait_until("an open connection is counted", || guest.stat("received_bytes") >= 1008.0);
        guest.call("update", &["--unpublish", "80", "--disallow", "127.0.0.1.test:7"]).ok();
        assert!(client.read(&mut [0]).is_err() && TcpListener::bind("127.0.0.1:8080").is_ok());
        talk().finish().exited(1);
        let updates = hosts_events(&scratch.path("audit")).into_iter().filter(|line| line["event"] == "update");
        let updates: Vec<_> = updates.map(|line| json!([line["ports"], line["ttl_ms"]])).collect();
        assert_eq!(updates, [json!([["8080:80"], 3_600_000.0]), json!([[], null])]);

        guest.call("update", &["-p", "8081:80"]).ok();
        guest.call("stop", &[]).ok();
        let rival = TcpListener::bind("127.0.0.1:8081").unwrap();
        guest.call("start", &[]).finish().failed("already in use", "--unpublish");
        drop(rival);
        guest.call("start", &[]).ok();
        assert_eq!(exchange(8081).unwrap(), "HELLO");
        guest.call("update", &["--ttl", "1ms"]).ok();
        wait_until("the sandbox is gone", || !home.names(&["ls"]).contains(&guest.name));
    });
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn start_takes_secrets_from_its_environment_and_names_all_that_are_missing() {
    let (home, scratch) = (Home::with_template(), Scratch::new());
    scratch.sh("mkdir project; echo one >project/file");
    let options =
        ["create", "--secret", "ONE@a.test", "--secret", "TWO@b.test", "--workspace", &scratch.path("project")];
    let create = home
        .cinderbox(&options)
        .env("ONE", VALUE)
        .env("TWO", VALUE)
        .env("HTTPS_PROXY", format!("http://u:{VALUE}@p.test"));
    let guest = home.guest(create.ok().trim());
    let placeholder = guest.sh("echo two >file; echo $ONE");
    guest.call("stop", &[]).ok();
    assert_eq!(scratch.sh(&format!("grep -rlF {VALUE} {}/sandboxes || true", home.root().display())), "");
    guest.call("start", &[]).finish().failed("environment: ONE, TWO", "export");
    guest.call("start", &[]).env("ONE", VALUE).finish().failed("environment: TWO", "export");
    guest.call("start", &[]).env("ONE", VALUE).env("TWO", "\n").finish().failed("TWO has a line break", "set it");
    guest.call("start", &[]).env("ONE", VALUE).env("TWO", VALUE).ok();
    assert_eq!(guest.sh("test -s $SSL_CERT_FILE; echo $ONE"), placeholder);
    guest.call("apply", &[]).ok();
    assert_eq!(scratch.sh("cat project/file"), "two\n");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn every_limit_carries_across_a_stop() {
    let home = Home::with_template();
    let brief = home.create(&["--ttl", "1h"]);
    brief.call("stop", &[]).ok();
    brief.call("update", &["--ttl", "1ms"]).ok();
    assert_eq!(home.names(&["ls"]), [""; 0]);

    let guest = home.create(&["--cpu-time", "12s"]);
    let mut limited = guest.exec(&["--timeout", "5s"], &["sh", "-c", "echo started; exec sleep 1000"]).spawn();
    limited.expect_line("started");
    guest.call("stop", &[]).ok();
    limited.finish().failed("is stopped", "cinderbox start");
    guest.call("start", &[]).ok();
    wait_until("the time limit has held", || guest.sh("sleep 1; pgrep -c sleep || true") == "0\n");

    guest.sh("while :; do :; done &");
    wait_until("most of its time is used", || guest.stat("cpu_ms") > 7000.0);
    guest.call("stop", &[]).ok();
    guest.call("start", &[]).ok();
    assert!(guest.wait_until_dead().contains("CPU time limit of 12s"));
    assert!((11_900.0..13_000.0).contains(&guest.stat("cpu_ms")), "{}", guest.stat("cpu_ms"));
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_stopped_sandbox_can_be_saved_and_forked_and_is_started_once_by_many() {
    let home = Home::with_template();
    let guest = home.create(&["--cold", "--label", "a=b"]);
    guest.sh("echo one >/file; sleep 1000 &");
    guest.call("stop", &[]).ok();
    guest.save("still");
    assert_eq!(home.sh(&["--from", "still"], "cat /file").ok(), "one\n");
    let forks = guest.fork(1);
    assert_eq!((forks[0].sh("pgrep -c sleep"), &forks[0].inspect()["labels"]), ("1\n".into(), &json!({"a": "b"})));
    drop(forks);
    for command in ["start", "stop", "start"] {
        let mut calls: Vec<_> = (0..4).map(|_| guest.call(command, &[]).spawn()).collect();
        calls.iter_mut().for_each(|call| drop(call.finish().ok()));
    }
    wait_until("there is one supervisor and one monitor", || home.processes().len() == 2);

    // Its disk now lies in several layers and a scratch file.
    guest.sh("mkdir /out; seq 100000 >/out/new; mv /usr/share/zoneinfo/Europe /out/moved; rm /etc/issue; sync");
    // Only the old file's blocks are discarded at once, so either file may be found, and both are as long.
    guest.sh("sed -i s/1/2/ /out/new");
    guest.signal("supervisor", Signal::KILL);
    guest.wait_until_dead();
    assert_eq!((fetch(&guest, "/file").len(), fetch(&guest, "/out/new").lines().count()), (4, 100_000));
    let (scratch, from) = (Scratch::new(), |path: &str| format!("{}:{path}", guest.name));
    home.cinderbox(&["cp", &from("/out/moved/Berlin"), &scratch.path("")]).finish().exited(0).said("is dead");
    home.cinderbox(&["cp", &from("/etc/issue"), &scratch.path("")]).finish().exited(125).said("no such file");
}

#[test]
fn a_bad_label_is_refused() {
    for label in ["=a", "a=\x1b[2J", &format!("a={}", "x".repeat(4097))] {
        Home::shared().cinderbox(&["create", "--label", label]).finish().failed("is not valid", "4 KiB");
    }
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_stop_that_fails_leaves_the_sandbox_running_and_nothing_behind() {
    let home = Home::with_template();
    let guest = home.create(&[]);
    guest.sh("echo kept >/dev/shm/file");
    let folder = home.root().join("sandboxes").join(&guest.name);
    let layers = || {
        fs::read_dir(&folder)
            .unwrap()
            .filter(|it| it.as_ref().unwrap().path().to_string_lossy().contains("layer-"))
            .count()
    };
    let before = layers();
    fs::create_dir(folder.join("state.draft")).unwrap();
    guest.call("stop", &[]).finish().failed("cannot stop", "");
    assert_eq!((guest.sh("cat /dev/shm/file"), layers()), ("kept\n".into(), before));
    fs::remove_dir(folder.join("state.draft")).unwrap();
    fs::create_dir(folder.join("stopped.draft")).unwrap();
    guest.call("stop", &[]).finish().failed("cannot stop", "");
    guest.sh("echo more >>/dev/shm/file");
    fs::remove_dir(folder.join("stopped.draft")).unwrap();
    ["stop", "start"].into_iter().for_each(|command| drop(guest.call(command, &[]).ok()));
    assert_eq!(guest.sh("cat /dev/shm/file"), "kept\nmore\n");
}
