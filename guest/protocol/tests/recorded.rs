//! Snapshots keep their agent, so the bytes of each version must mean the same for ever. Never change a recorded line.

use std::fmt::Debug;

use cinderbox_protocol::frame::{self, Kind};
use cinderbox_protocol::tree::{Entry, Item, Time};
use cinderbox_protocol::{
    Bytes, Exit, Failure, FileAction, FileFacts, Granted, JobEnd, JobFacts, Mount, Question, RecordType, Reply,
    Request, Start, Status, TerminalSize, Wake,
};
use minicbor::{Decode, Encode};

/// One frame to a line: a label, and the bytes in hexadecimal.
const RECORDING: &str = concat!(
    include_str!("version_1.txt"),
    include_str!("version_2.txt"),
    include_str!("version_3.txt"),
    include_str!("version_4.txt")
);

fn recorded(label: &str) -> Vec<Vec<u8>> {
    let lines = RECORDING.lines().filter_map(|line| line.strip_prefix(label)?.strip_prefix(' '));
    let byte = |pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap();
    lines.map(|hex| hex.as_bytes().chunks(2).map(byte).collect()).collect()
}

fn check<T: Encode<()> + for<'a> Decode<'a, ()> + PartialEq + Debug>(label: &str, messages: &[T]) {
    let frames = recorded(label);
    assert_eq!(frames.len(), messages.len());
    for (bytes, message) in frames.iter().zip(messages) {
        let (mut payload, mut encoded) = (Vec::new(), Vec::new());
        assert_eq!(frame::read(&mut bytes.as_slice(), frame::MAX_PAYLOAD, &mut payload).unwrap(), Kind::Message);
        assert_eq!(&frame::decode::<T>(&payload).unwrap(), message);
        frame::encode(message, &mut encoded);
        assert_eq!(&encoded, bytes, "{message:?}");
    }
}

fn bytes(bytes: &[u8]) -> Bytes {
    bytes.to_vec().into()
}

fn bare_wake() -> Wake {
    Wake { time_ns: 1, entropy: bytes(b""), hostname: String::new(), max_processes: None, network: None, sudo: None }
}

#[test]
fn requests_are_as_recorded() {
    let size = TerminalSize { rows: 24, columns: 300 };
    let wake = Wake {
        time_ns: 1 << 60,
        entropy: bytes(&[1, 2, 3]),
        hostname: "box".into(),
        max_processes: None,
        network: None,
        sudo: None,
    };
    let start = Start {
        argv: vec![bytes(b"ls"), bytes(b"\xff")],
        env: vec![bytes(b"A=b")],
        workdir: Some(bytes(b"/tmp")),
        user: Some("ann:users".into()),
        stdin: true,
        terminal: Some(size),
    };
    let requests = [
        Request::Wake(wake.clone()),
        Request::Wake(Wake { max_processes: Some(100), ..wake }),
        Request::Start(Start::default()),
        Request::Start(start),
        Request::Attach { id: 1 },
        Request::Signal { id: 2, signal: 15, group: true },
        Request::Kill { id: 1 << 40 },
        Request::Resize { id: 3, size },
        Request::Freeze { deadline_ms: 500 },
        Request::Thaw,
        Request::CopyIn { destination: bytes(b"/to"), name: None, owner: None },
        Request::CopyIn { destination: bytes(b"/to"), name: Some(bytes(b"f")), owner: Some("ann".into()) },
        Request::CopyOut { source: bytes(b"/from") },
    ];
    check("request", &requests);
}

#[test]
fn replies_are_as_recorded() {
    let failed = |kind| Reply::Failed { kind, message: "why".into() };
    let exited = |status, out_of_memory| Reply::Exited(Exit { status, out_of_memory, cpu_us: 7, peak_memory: 1 << 33 });
    let replies = [
        Reply::Done,
        failed(Failure::Other),
        failed(Failure::Unsupported),
        failed(Failure::NotFound),
        failed(Failure::NotExecutable),
        Reply::Awake { version: 1 },
        Reply::Started { id: 1, pid: 70_000, dropped: 3 },
        exited(Status::Code(200), false),
        exited(Status::Signal(9), true),
    ];
    check("reply", &replies);
}

#[test]
fn the_items_of_a_tree_are_as_recorded() {
    let (accessed, modified) = (Time { seconds: -1, nanoseconds: 2 }, Time { seconds: 1 << 33, nanoseconds: 999 });
    let entry = Entry { name: bytes(b"n\xff"), mode: 0o4755, accessed, modified };
    let items = [
        Item::File(entry.clone()),
        Item::Folder(entry.clone()),
        Item::Symlink(entry, bytes(b"../t")),
        Item::Skipped(bytes(b"fifo")),
        Item::Hole(1 << 32),
        Item::End,
        Item::Failed("why".into()),
    ];
    check("item", &items);
}

#[test]
fn the_headers_of_raw_frames_are_as_recorded() {
    let (kinds, headers) = ([Kind::Stdin, Kind::Stdout, Kind::Stderr, Kind::Contents], recorded("header"));
    assert_eq!(headers, kinds.map(|kind| frame::header(kind, 0x010203)));
    for (header, kind) in headers.into_iter().zip(kinds) {
        assert_eq!(frame::parse_header(header.try_into().unwrap(), frame::MAX_PAYLOAD).unwrap(), (kind, 0x010203));
    }
}

#[test]
fn the_messages_for_the_network_and_workspaces_are_as_recorded() {
    let network = Some(Granted { ca_pem: Some(bytes(b"A")) });
    let requests = [
        Request::Wake(Wake { network, ..bare_wake() }),
        Request::Network,
        Request::Allow { id: 1 },
        Request::Refuse { id: 2, notice: Some(3) },
        Request::Carry { id: 4 },
        Request::Reach { port: 80 },
        Request::Drain,
        Request::CopyOver { destination: bytes(b"/to"), owner: None },
        Request::CopyOver { destination: bytes(b"/to"), owner: Some("ann".into()) },
    ];
    check("request-2", &requests);
    let replies = [
        Reply::Asked { id: 1, question: Question::Name("a".into()) },
        Reply::Asked { id: 2, question: Question::Connect { host: "a".into(), port: 80 } },
        Reply::Denied { notice: 3 },
        Reply::Unsent,
    ];
    check("reply-2", &replies);
    check("item-2", &[Item::Unwanted(300)]);
}

#[test]
fn a_ranged_read_is_as_recorded() {
    let action = FileAction::ReadRange { offset: 1, len: 2 };
    check("request-range", &[Request::Files { user: None, path: bytes(b"f"), action }]);
}

#[test]
fn the_messages_for_dns_records_are_as_recorded() {
    let question = Question::Records { name: "a".into(), record_type: RecordType::Srv };
    check("request-settle", &[Request::Settle]);
    check("reply-3", &[Reply::Asked { id: 1, question }]);
    check("request-3", &[Some(vec![bytes(b"r")]), None].map(|records| Request::Records { id: 1, records }));
}

#[test]
fn a_mount_is_as_recorded() {
    check("request-mount", &[Request::Mount(vec![Mount { slot: 1, path: "/d".into() }])]);
}

#[test]
fn releasing_memory_is_as_recorded() {
    check("request-release", &[Request::ReleaseMemory]);
}

#[test]
fn the_messages_for_jobs_with_ids_are_as_recorded() {
    let requests = [
        Request::Detach { start: Start::default(), time_limit_ms: Some(5) },
        Request::JobHistory,
        Request::AwaitJob { id: 1 },
        Request::ReadJob { id: 1, from: 2, waits: true },
        Request::SignalJob { id: 1, signal: 15 },
    ];
    check("request-job", &requests);
    let exit = Exit { status: Status::Signal(9), out_of_memory: false, cpu_us: 7, peak_memory: 8 };
    let end = Some(JobEnd { exit, ended_at: 4, exceeded_limit_ms: Some(5) });
    let replies = [
        // An older agent's has no id.
        Reply::Job { pid: 2, label: "a".into(), id: None },
        Reply::Job { pid: 2, label: "a".into(), id: Some(1) },
        Reply::JobFacts(JobFacts { id: 1, pid: 2, command: bytes(b"a\0"), started_at: 3, end }),
        Reply::JobOutput { offset: 1, is_final: true },
    ];
    check("reply-job", &replies);
}

#[test]
fn calling_the_interpreter_is_as_recorded() {
    check("request-interpreter", &[Request::Interpreter]);
}

#[test]
fn a_files_metadata_and_resolved_target_are_as_recorded() {
    let metadata = [("k".into(), "v".into())];
    let action = FileAction::WriteWithMetadata(metadata.clone().into());
    check("request-metadata", &[Request::Files { user: None, path: bytes(b"f"), action }]);
    // An older agent's has neither.
    let old = FileFacts {
        path: bytes(b"f"),
        mode: 1,
        size: 2,
        owner: "o".into(),
        group: "g".into(),
        modified: Time { seconds: 3, nanoseconds: 4 },
        link_target: Some(bytes(b"t")),
        resolved_target: None,
        metadata: None,
    };
    let new = FileFacts { resolved_target: Some(bytes(b"r")), metadata: Some(metadata.into()), ..old.clone() };
    check("reply-metadata", &[old, new].map(Reply::File));
}

#[test]
fn a_guests_usage_is_as_recorded() {
    check("request-usage", &[Request::Usage]);
    let usage = cinderbox_protocol::GuestUsage {
        busy_ticks: 1,
        idle_ticks: 2,
        memory_total: 3,
        memory_available: 4,
        memory_cached: 5,
        disk_total: 6,
        disk_free: 7,
    };
    check("reply-usage", &[Reply::Usage(usage)]);
}

#[test]
fn the_grant_of_sudo_is_as_recorded() {
    check("request-sudo", &[Request::Wake(Wake { sudo: Some(true), ..bare_wake() })]);
}

#[test]
fn shutting_down_is_as_recorded() {
    check("request-shut-down", &[Request::ShutDown]);
}
