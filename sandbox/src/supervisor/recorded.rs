//! A supervisor and its sandbox's folder outlive an upgrade, so released bytes must keep their meaning.
//! Never change a line of `recorded.txt`. For a new message, add the line that the failing test prints.

use std::time::Duration;

use cinderbox_protocol::{Bytes, Start};
use cinderbox_snapshot::{CpuBaseline, Guest, Image, Shape};
use cinderbox_vmm::control;
use cinderbox_vmm::jail::Layers;
use minicbor::{Decode, Encode};

use super::wire::{Answer, Expiry, HostId, Note, Plan, Record, Request, Status, Stopped, Terms, Used};
use crate::agent::Notice;
use crate::audit::{Invocation, Outcome, Text};
use crate::base::{Error, ErrorKind};
use crate::network::Totals;
use crate::types::policy::ProxySettings;
use crate::types::{Applied, Ending, Grants, GrantsInfo, Limits, NetworkDenial, Port, Report, Secret, Update, Usage};
use crate::workspace::GitEnvironment;

/// One value to a line: a label, and the bytes in hexadecimal.
const RECORDING: &str = include_str!("recorded.txt");

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Checks that `value` is written as recorded, and that reading it back loses nothing.
#[track_caller]
fn check<T: Encode<()> + for<'a> Decode<'a, ()>>(label: &str, value: T) {
    let bytes = minicbor::to_vec(&value).unwrap();
    let line = format!("{label} {}", hex(&bytes));
    assert!(RECORDING.lines().any(|recorded| recorded == line), "this line is not recorded:\n{line}");
    let decoded: T = minicbor::decode(&bytes).unwrap();
    assert_eq!(minicbor::to_vec(decoded).unwrap(), bytes, "{label}");
}

fn bytes(text: &str) -> Bytes {
    text.as_bytes().to_vec().into()
}

fn seconds(count: u64) -> Duration {
    Duration::new(count, 500)
}

fn error() -> Error {
    Error::new(ErrorKind::GuestCrash, "message", "remedy")
}

fn image() -> Image {
    Image {
        name: "image".into(),
        len: 1 << 33,
        crc32: 7,
        env: vec!["A=b".into()],
        user: Some("ann".into()),
        workdir: Some("/app".into()),
        command: vec!["sh".into()],
        ..Image::default()
    }
}

fn grants() -> Grants {
    Grants {
        allow: ["a.test", "*.b.test:22", "10.0.0.0/8:*", "*"].map(|rule| rule.parse().unwrap()).into(),
        secrets: vec![Secret::new("TOKEN", "c.test", "value").unwrap()],
        ports: vec![Port::new(9000, 80)],
        workspace: Some("/project".into()),
        proxy_settings: Some(ProxySettings {
            https_proxy: Some("https".into()),
            http_proxy: Some("http".into()),
            no_proxy: Some("no".into()),
            certificate_file: Some("/file".into()),
            certificate_folders: vec!["/folder".into()],
        }),
    }
}

#[test]
fn the_record_is_as_recorded() {
    let limits = Limits {
        timeout: seconds(30),
        pids: Some(100),
        cpu_time: Some(seconds(1)),
        strict_jail: true,
        wait_for_space: seconds(60),
        ..Limits::default()
    };
    let terms = Terms {
        update_workspace: None,
        env: vec![(bytes("NAME"), bytes("value"))],
        workdir: Some(bytes("/work")),
        user: Some("bob".into()),
        ttl: Some(seconds(2)),
        limits,
        audit: Some(bytes("/audit")),
        timeout: Some(seconds(3)),
        workspace: Some(bytes("/project")),
        ..Terms::default()
    };
    let record = Record {
        host: HostId { name: "host".into(), machine_id: "machine".into(), boot_id: "boot".into() },
        created_at: 1 << 31,
        shape: Shape { cpus: 2, memory: 1 << 29, disk: 1 << 32 },
        image: image(),
        snapshot: Some("snapshot".into()),
        parent: Some("parent".into()),
        terms,
        id: u64::MAX,
        cpu_baseline: Some(CpuBaseline::V3),
        mounts: None,
    };
    check("record", record);
}

#[test]
fn the_status_is_as_recorded() {
    let status = Status {
        supervisor_pid: 10,
        monitor_pid: 11,
        console: "console".into(),
        log: "log".into(),
        usage: Some((seconds(1), 1 << 20)),
        last_pause: Some(seconds(2)),
        ending: Some(error()),
        expires_at: Some(1 << 31),
        jail: Some(Layers { not_root: true, namespaces: false, landlock: true }),
        grants: Some(GrantsInfo::from(&grants())),
        denials: Some("denied\n".into()),
        ..Status::default()
    };
    check("status", status);
    check("status-empty", Status::default());
    check(
        "status-troubled",
        Status { paused_ago: Some(seconds(1)), connect_failure: Some(error()), ..Status::default() },
    );
}

#[test]
fn the_plan_is_as_recorded() {
    let plan = Plan {
        store: bytes("/store"),
        staging: bytes("/staging"),
        name: "name".into(),
        boot: Some(Guest {
            has_workspace: None,
            mounts: None,
            image: image(),
            protocol: 2,
            working_sets: Vec::new(),
            cpu_baseline: Some(CpuBaseline::V2),
        }),
        console: false,
        audit_id: Some("id".into()),
        grants: grants(),
        transient: true,
        git: None,
        resume: None,
        has_work: None,
    };
    check("plan", plan);
}

#[test]
fn requests_are_as_recorded() {
    let start = Start {
        argv: vec![bytes("ls"), bytes("-l")],
        env: vec![bytes("NAME=value")],
        workdir: Some(bytes("/work")),
        user: Some("bob".into()),
        ..Start::default()
    };
    let applied =
        Applied { added: 1, changed: 2, removed: 3, conflicts: 4, saved: Some("/saved".into()), ..Applied::default() };
    let notes = vec![
        Note::Saved(Text::new("saved")),
        Note::Forked(Text::new("forked")),
        Note::Failed(Text::new("failed")),
        Note::Applied(applied),
    ];
    check("request-connect", Request::Connect);
    check("request-save", Request::Save { folder: bytes("/folder"), copy_ahead: None });
    check("request-status", Request::Status);
    check("request-explain", Request::Explain);
    check("request-end", Request::End(error()));
    check("request-command", Request::Command(Invocation::new(&start, Some(seconds(1)))));
    check("request-notes", Request::Notes(notes));
    check("request-expire", Request::Expire { ttl: seconds(1), save_as: Some("name".into()) });
    check("request-wake", Request::Wake);
    check("request-kill", Request::Kill { id: 5, after: seconds(1) });
    check("request-grants", Request::Grants);
    check("request-allow", Request::Allow(grants().allow));
    check("request-notice", Request::Notice(6));
    check("request-denials", Request::Denials(seconds(1)));
}

#[test]
fn what_a_stopped_sandbox_stores_is_as_recorded() {
    let Grants { allow, secrets, ports, .. } = grants();
    let (host, network) =
        (Usage { cpu: seconds(1), peak_memory_bytes: 2 }, Totals { connections: 3, sent: 4, received: 5 });
    let stopped = Stopped {
        is_idle: true,
        expiry: Expiry { at: Some(seconds(1 << 31)), save_as: Some("name".into()), stop_after: Some(seconds(6)) },
        used: Used { host, network, commands: 7 },
        allow: allow.clone(),
        secrets: secrets.iter().map(Secret::without_value).collect(),
        ports: ports.clone(),
        audit_id: Some("id".into()),
        time_limits: vec![(8, seconds(9))],
    };
    check("stopped", stopped);
    let labels = Some([("key".into(), "value".into())].into());
    check("terms-labelled", Terms { labels, idle_stop: Some(seconds(1)), ..Terms::default() });
    check("status-measured", Status { network: Some(network), memory: Some((2, 1)), ..Status::default() });
    let update =
        Update { disallow: allow[..1].into(), allow, publish: ports, unpublish: Vec::new(), ttl: Some(seconds(1)) };
    check(
        "requests-of-stopping",
        vec![Request::Stop, Request::Start, Request::StopAfter(seconds(1)), Request::Update(update)],
    );
    check("error-kind-stopped", ErrorKind::Stopped);
}

#[test]
fn answers_are_as_recorded() {
    check("answer-started", Answer::Started(vec!["a".into()]));
    check("git-environment", GitEnvironment::new([("A", "b".into())]));
    check("answer-done", Answer::Done);
    check("answer-failed", Answer::Failed(error()));
    check("answer-status", Answer::Status(Box::default()));
    check("answer-grants", Answer::Grants(grants().into()));
    check("answer-notice", Answer::Notice(Some(Notice { host: "a.test".into(), text: "denied".into() })));
    check("answer-no-notice", Answer::Notice(None));
    let denial = NetworkDenial { target: "a".into(), reason: "b".into(), by_policy: true };
    check("answer-denials", Answer::Denials(vec![denial]));
    check("answer-failed-with-source", Answer::Failed(error().caused_by(&std::io::Error::other("c"))));
}

#[test]
fn the_endings_of_commands_and_the_kinds_of_errors_are_as_recorded() {
    let mut report = Report::from(&error());
    (report.exit_code, report.signal) = (Some(1), Some(9));
    check("outcome", Outcome::from(&report));
    let endings = vec![
        Ending::Exit,
        Ending::Signal,
        Ending::TimeLimit,
        Ending::CpuTimeLimit,
        Ending::OutOfMemory,
        Ending::NotFound,
        Ending::NotExecutable,
        Ending::GuestCrash,
        Ending::GuestShutdown,
        Ending::Failure,
    ];
    check("endings", endings);
    let kinds = vec![
        ErrorKind::Invalid,
        ErrorKind::NotFound,
        ErrorKind::Exists,
        ErrorKind::Host,
        ErrorKind::Snapshot,
        ErrorKind::GuestCrash,
        ErrorKind::GuestShutdown,
        ErrorKind::Limit,
        ErrorKind::CpuTimeLimit,
        ErrorKind::Denied,
        ErrorKind::Network,
        ErrorKind::Conflict,
    ];
    check("error-kinds", kinds);
}

#[test]
fn a_message_follows_its_length_in_four_little_endian_bytes() {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
    control::send(&ours, &Request::Status, &[]).unwrap();
    drop(ours);
    let sent: Vec<u8> = std::io::Read::bytes(std::io::BufReader::new(theirs)).map(Result::unwrap).collect();
    assert_eq!(hex(&sent), "03000000820280");
}
