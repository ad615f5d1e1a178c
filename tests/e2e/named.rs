//! `create`, `exec`, `ls`, `inspect`, `logs`, `rm` and `gc`.

use std::process::Command;

use rustix::process::Signal;

use crate::harness::{Home, wait_until};

#[test]
fn a_sandbox_keeps_its_files_processes_and_defaults_between_commands() {
    let home = Home::with_template();
    let guest = home.create(&["--name", "work", "-e", "A=1", "-e", "B=1", "-w", "/tmp", "-u", "user"]);
    guest.sh("echo kept > file; (while echo tick; do sleep 0.1; done) & echo $! > pid");
    let script = "cat file; sleep 0.5; kill -0 $(cat pid); echo $A $B $PWD $(whoami) $(uname -n)";
    assert_eq!(guest.sh(script), "kept\n1 1 /tmp user work\n");
    let overridden = guest.exec(&["-e", "B=2", "-w", "/", "-u", "root"], &["sh", "-c", "echo $A $B $PWD $(whoami)"]);
    assert_eq!(overridden.ok(), "1 2 / root\n");

    assert_eq!(home.names(&["ls"]), ["work"]);
    assert!(home.cinderbox(&["ls"]).ok().lines().nth(1).unwrap().starts_with("work  running"));
    home.cinderbox(&["create", "--name", "work"]).finish().failed("already", "cinderbox rm work");
    home.cinderbox(&["rm", "work"]).ok();
    guest.exec(&[], &["true"]).finish().failed("no sandbox work", "cinderbox ls");
    home.wait_until_no_process_remains();
}

#[test]
fn many_commands_run_at_once_each_with_its_own_streams_and_status() {
    let home = Home::shared();
    let guest = home.create(&[]);
    // None ends before all have started.
    let script = "touch /tmp/$0; until [ -e /go ]; do sleep 1; done; cat; exit $0";
    let start =
        |code: i32| guest.exec(&["-i"], &["sh", "-c", script, &code.to_string()]).input(code.to_string()).spawn();
    let jobs: Vec<_> = (0..12).map(start).collect();
    guest.sh("until [ $(ls /tmp | wc -l) = 12 ]; do sleep 0.5; done; touch /go");
    for (code, mut job) in (0..).zip(jobs) {
        assert_eq!(job.finish().exited(code).text(), code.to_string());
    }
}

#[test]
fn a_time_limit_kills_that_commands_descendants_and_nothing_else() {
    let home = Home::shared();
    let guest = home.create(&[]);
    guest.sh("sleep 1001 &");
    let script = "trap '' TERM; setsid sleep 1002 & echo started; sleep 1003";
    assert_eq!(guest.exec(&["--timeout", "8"], &["sh", "-c", script]).finish().exited(124).text(), "started\n");
    assert_eq!(guest.sh("pgrep -a sleep | cut -d' ' -f2-"), "sleep 1001\n");
}

#[test]
fn a_sandbox_is_removed_when_its_time_to_live_runs_out() {
    let home = Home::with_template();
    let _guest = home.create(&["--ttl", "2s"]);
    wait_until("the sandbox is gone", || home.names(&["ls"]).is_empty());
    home.wait_until_no_process_remains();
}

#[test]
fn the_logs_outlive_a_crash_and_stay_text() {
    let home = Home::with_template();
    let guest = home.create(&["--cold", "--memory", "128M"]);
    guest.sh(r"printf 'hello \033]0;title\007\n' > /dev/console");
    let logs = || home.cinderbox(&["logs", &guest.name]).ok();
    wait_until("the line is logged", || logs().contains(r"console: hello \u{1b}]0;title\u{7}"));

    guest.exec(&[], &["sh", "-c", "echo c > /proc/sysrq-trigger"]).finish().failed("panicked", "cinderbox logs");
    assert!(guest.wait_until_dead().contains("panicked"));
    home.wait_until_no_process_remains();
    assert!(logs().contains("console: hello") && logs().contains("monitor: ended: the guest's kernel panicked"));
}

#[test]
fn a_killed_supervisor_or_monitor_shows_as_dead_and_can_be_removed() {
    let home = Home::with_template();
    let [alive, first, second] = [(); 3].map(|()| home.create(&[]));
    for (guest, role) in [(&first, "supervisor"), (&second, "monitor")] {
        guest.signal(role, Signal::KILL);
        assert!(guest.wait_until_dead().contains(&format!("{role} was killed")));
        guest.exec(&[], &["true"]).finish().failed("is dead", "cinderbox rm");
    }
    home.cinderbox(&["rm", &first.name]).ok();
    assert_eq!(home.json(&["gc"])["sandboxes"], serde_json::json!([second.name]));
    assert_eq!(home.names(&["ls"]), [alive.name.as_str()]);
    drop(alive);
    home.wait_until_no_process_remains();
}

#[test]
fn a_supervisor_that_does_not_answer_can_be_removed() {
    let home = Home::with_template();
    let guest = home.create(&[]);
    guest.signal("supervisor", Signal::STOP);
    home.cinderbox(&["rm", &guest.name]).ok();
    home.wait_until_no_process_remains();
}

#[test]
fn a_recycled_process_id_is_never_signalled() {
    let home = Home::with_template();
    // In a namespace of its own, a test can choose the next process id.
    let script = r#"
        cinderbox create --name old >/dev/null
        set -- $(cinderbox inspect old | sed -n 's/.*_pid": \([0-9]*\),/\1/p')
        kill -KILL $1
        while [ -e /proc/$1 ] || [ -e /proc/$2 ]; do sleep 0.1; done
        for id; do echo $((id - 1)) > /proc/sys/kernel/ns_last_pid; sleep 300 & [ $! = $id ]; done
        cinderbox rm old
        cinderbox gc >/dev/null
        kill -0 $1 && kill -0 $2 && echo both live"#;
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--pid", "--fork", "--mount-proc", "bash", "-ec", script]);
    let output = unshare.env("CINDERBOX_HOME", home.root()).output().unwrap();
    assert_eq!(output.stdout, b"both live\n", "{output:?}");
}

#[test]
fn another_hosts_sandbox_is_never_taken_for_dead() {
    let home = Home::with_template();
    let guest = home.create(&[]);
    // From another host, even a sandbox that has died looks like one that may live.
    guest.signal("supervisor", Signal::KILL);
    guest.wait_until_dead();
    let elsewhere = |arguments: &[&str]| {
        let script =
            "echo other > /proc/sys/kernel/hostname; mount --bind /proc/version /proc/sys/kernel/random/boot_id";
        home.cinderbox(arguments).under(&["unshare", "--map-root-user", "--uts", "--mount"]).after(script)
    };
    assert!(elsewhere(&["ls"]).ok().contains("elsewhere"));
    elsewhere(&["gc"]).ok();
    elsewhere(&["rm", &guest.name]).finish().failed("belongs to the host", "--force");
    assert_eq!(home.names(&["ls"]), [guest.name.as_str()]);
    elsewhere(&["rm", "--force", &guest.name]).ok();
    assert!(home.names(&["ls"]).is_empty());
}

#[test]
fn a_name_that_could_be_a_path_is_refused() {
    let home = Home::empty();
    for name in ["../x", "a/b", ".", "", "a b", "a\x1b[2J", &"n".repeat(64)] {
        for command in [&["create", "--name"][..], &["rm"], &["snapshot", "rm"], &["run", "--from"]] {
            home.cinderbox(&[command, &[name]].concat()).finish().failed("cannot name", "letters");
        }
    }
}

#[test]
fn a_time_limit_holds_after_its_caller_was_killed_and_ends_with_its_command() {
    let home = Home::shared();
    let guest = home.create(&[]);
    guest.exec(&["--timeout", "8"], &["sh", "-c", "sleep 1001 &"]).ok();
    let mut job = guest.exec(&["--timeout", "10"], &["sh", "-c", "echo started; exec sleep 1002"]).spawn();
    job.expect_line("started");
    job.signal(Signal::KILL);
    wait_until("only the background child is left", || guest.sh("pgrep -a sleep | cut -d' ' -f2-") == "sleep 1001\n");
}

#[test]
fn two_hundred_exit_codes_in_one_guest_are_exact() {
    let home = Home::shared();
    let guest = home.create(&[]);
    let sandbox = cinderbox_sandbox::Store::at(home.root()).unwrap().sandbox(&guest.name).unwrap();
    let start = |code: u8| {
        let mut command = cinderbox_sandbox::Command::new(["sh", "-c", &format!("read -r line; exit {code}")]);
        command.stdin = true;
        sandbox.exec(&command).unwrap()
    };
    let mut processes: Vec<_> = (0..200).map(start).collect();
    processes.iter_mut().for_each(|process| drop(process.take_input()));
    for (code, process) in (0..).zip(processes) {
        assert_eq!(process.output().unwrap().report.exit_code, Some(code));
    }
}

#[test]
fn an_old_handle_does_not_remove_a_new_sandbox_of_its_name() {
    let home = Home::with_template();
    let first = home.create(&["--name", "reused"]);
    let handle = cinderbox_sandbox::Store::at(home.root()).unwrap().sandbox("reused").unwrap();
    drop(first);
    let second = home.create(&["--name", "reused"]);
    handle.remove().unwrap();
    assert_eq!(second.sh("echo alive"), "alive\n");
}

#[test]
fn gc_removes_a_template_once_it_is_old() {
    let home = Home::with_template();
    home.cinderbox(&["gc"]).ok();
    let state = home.templates()[0].join(cinderbox_snapshot::STATE_FILE);
    home.detach(&state).set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(home.json(&["gc"])["leftovers"], 1);
    assert!(home.templates().is_empty());
}
