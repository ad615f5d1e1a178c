//! What the agent sends, as the host reads it for a command, a copy and the audit log. Output arrives unchanged,
//! and all other text of the guest's is short and safe to print.

mod background;
mod calls;
mod copy;
mod interpreter;
mod questions;

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use cinderbox_protocol::frame::{self, Kind};
use cinderbox_protocol::{Exit, Failure, Limit, Observation, Reply, Request, Spawned, Status};
use cinderbox_sandbox::testing::mock::MockAgent;
use cinderbox_sandbox::{Ending, Report};

use crate::heap;
use crate::input::Input;
pub use questions::questions;

/// It fits into a socket, so no thread has to write it.
const MAX_STREAM: usize = 64 << 10;
const MAX_HEAP: usize = 1 << 20;

pub fn agent(bytes: &[u8]) {
    let input = &mut Input(bytes);
    match input.below(7) {
        0 => command(input),
        1 => copy::copy_out(input),
        2 => copy::apply(input),
        3 => calls::call(input),
        4 => audit(input),
        5 => background::call(input),
        _ => interpreter::call(input),
    }
}

fn command(input: &mut Input<'_>) {
    let (wakes, mut stream) = (input.one_in(2), Vec::new());
    if wakes {
        add_mostly(&Reply::Awake { version: input.number() }, input, &mut stream);
    }
    add_mostly(&Reply::Started { id: input.number(), pid: 2, dropped: 0 }, input, &mut stream);
    for _ in 0..input.below(8) {
        add_raw(input.pick(&[Kind::Stdout, Kind::Stderr]), input, &mut stream);
        if input.one_in(6) {
            add_mostly(
                &if input.one_in(2) { Reply::Unsent } else { Reply::Denied { notice: input.number() } },
                input,
                &mut stream,
            );
        }
    }
    add_mostly(&Reply::Exited(exit(input)), input, &mut stream);
    input.damage(&mut stream);

    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let report = converse(&stream, |agent| agent.run(wakes.then_some(Request::Thaw), &mut stdout, &mut stderr));
    let report = report.unwrap_or_else(|error| Report::from(&error));
    check_message(report.message.as_deref().unwrap_or_default());
    let finished = matches!(report.ending, Ending::Exit | Ending::Signal | Ending::OutOfMemory);
    assert!(finished || report.status >= 125, "a failure has the status {}", report.status);
    let goes_on = |&(kind, payload): &(u8, &[u8])| {
        kind != Kind::Message as u8 || matches!(frame::decode(payload), Ok(Reply::Denied { .. } | Reply::Unsent))
    };
    for (kind, got) in [(Kind::Stdout, stdout), (Kind::Stderr, stderr)] {
        let frames = frames(&stream).skip(1 + usize::from(wakes)).take_while(goes_on);
        let sent = frames.filter(|frame| frame.0 == kind as u8).map(|frame| frame.1).collect::<Vec<_>>().concat();
        assert!(if finished { sent == got } else { sent.starts_with(&got) }, "the output changed on its way");
    }
}

fn audit(input: &mut Input<'_>) {
    let mut stream = Vec::new();
    add_mostly(&Reply::Done, input, &mut stream);
    for _ in 0..input.below(8) {
        add_mostly(&Reply::Observed(observation(input)), input, &mut stream);
    }
    input.damage(&mut stream);

    let log = tempfile::NamedTempFile::new().unwrap();
    if let Err(error) = converse(&stream, |agent| agent.watch(log.path())) {
        check_message(&error.to_string());
    }
    for line in std::fs::read_to_string(log.path()).unwrap().lines() {
        assert!(line.len() <= 80 << 10 && !line.contains(steers_a_terminal), "{line:?}");
        let line: serde_json::Value = serde_json::from_str(line).unwrap();
        assert!(line["source"] == "guest" || line["event"] == "failure", "the guest spoke as the host: {line}");
    }
}

/// Runs `host` against an agent that has sent `stream` and then closed its side.
fn converse<T>(stream: &[u8], host: impl FnOnce(MockAgent) -> T) -> T {
    converse_within(MAX_HEAP, stream, host)
}

fn converse_within<T>(max_heap: usize, stream: &[u8], host: impl FnOnce(MockAgent) -> T) -> T {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(&stream[..stream.len().min(MAX_STREAM)]).unwrap();
    theirs.shutdown(Shutdown::Write).unwrap();
    heap::within(max_heap, || host(MockAgent(ours)))
}

/// The kind and payload of each frame, read without the code under test. The last may be cut short.
fn frames(mut stream: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (&[kind, a, b, c, d], rest) = stream.split_first_chunk()?;
        let payload;
        (payload, stream) = rest.split_at(rest.len().min(u32::from_le_bytes([a, b, c, d]) as usize));
        Some((kind, payload))
    })
}

fn check_message(message: &str) {
    assert!(message.len() < 8 << 10 && message.lines().count() <= 2, "{message:?}");
    assert!(!message.contains(steers_a_terminal), "{message:?}");
}

fn steers_a_terminal(character: char) -> bool {
    character.is_control() && !matches!(character, '\n' | '\t') || character == '\u{202e}'
}

fn add_mostly(usual: &Reply, input: &mut Input<'_>, stream: &mut Vec<u8>) {
    let kind =
        input.pick(&[Failure::Other, Failure::Unsupported, Failure::NotFound, Failure::NotExecutable, Failure::Full]);
    match input.below(24) {
        0 | 1 => frame::encode(&Reply::Failed { kind, message: text(input) }, stream),
        2 => frame::encode(&Reply::Observed(observation(input)), stream),
        3 => add_raw(input.pick(&[Kind::Message, Kind::Stdin, Kind::Stdout, Kind::Contents]), input, stream),
        _ => frame::encode(usual, stream),
    }
}

fn add_raw(kind: Kind, input: &mut Input<'_>, stream: &mut Vec<u8>) {
    let payload = input.bytes(40);
    let len: u32 = input.mostly(payload.len().try_into().unwrap());
    stream.extend(frame::header(kind, len as usize).iter().chain(payload));
}

fn text(input: &mut Input<'_>) -> String {
    let nasty = input.pick(&["", "\n", "\r\n", "\x1b[2J", "\u{9b}", "\u{202e}", "\0", "\"}\n{\"", "\u{e9}"]);
    (String::from_utf8_lossy(input.bytes(8)) + nasty).repeat(input.pick(&[1, 1, 3, 400]))
}

fn exit(input: &mut Input<'_>) -> Exit {
    let status = if input.one_in(2) { Status::Signal(input.mostly(9)) } else { Status::Code(input.byte()) };
    Exit { status, out_of_memory: input.one_in(2), cpu_us: input.number(), peak_memory: input.number() }
}

fn observation(input: &mut Input<'_>) -> Observation {
    match input.below(4) {
        0 => Observation::Dropped { count: input.number() },
        1 => {
            Observation::Limit { limit: input.pick(&[Limit::Memory, Limit::Pids, Limit::Disk]), count: input.number() }
        }
        _ => Observation::Spawned(Spawned {
            pid: input.number(),
            parent: Some(1),
            uid: None,
            is_exec: !input.one_in(4),
            program: Some(input.bytes(12).to_vec().into()),
            command_line: Some(text(input).into_bytes().into()),
        }),
    }
}
