//! The answers to calls on files and jobs.

use std::io::{self, Read, Write};

use cinderbox_protocol::frame::{self, Kind};
use cinderbox_protocol::tree::Time;
use cinderbox_protocol::{FileEventKind, FileFacts, GuestUsage, Reply};
use cinderbox_sandbox::testing::mock::MockAgent;
use cinderbox_sandbox::{Error, JobEvent, Result};

use super::{add_mostly, add_raw, check_message, converse, exit, frames, text};
use crate::input::Input;

pub fn call(input: &mut Input<'_>) {
    let (call, mut stream) = (input.below(8), Vec::new());
    match call {
        0 => add_mostly(
            &Reply::Job { pid: input.number(), label: text(input), id: Some(input.number()) },
            input,
            &mut stream,
        ),
        1..=3 => add_mostly(&Reply::Done, input, &mut stream),
        7 => add_mostly(&Reply::Usage(usage(input)), input, &mut stream),
        _ => {}
    }
    add_mostly_items(call, input, &mut stream);
    match call {
        0 => add_mostly(&Reply::Exited(exit(input)), input, &mut stream),
        1 => stream.extend(frame::header(Kind::Contents, 0)),
        _ => add_mostly(&Reply::Done, input, &mut stream),
    }
    input.damage(&mut stream);

    let mut got = Vec::new();
    let outcome = converse(&stream, |agent| match call {
        0 => follow(agent, &mut got),
        1 => agent.files().open("f")?.read_to_end(&mut got).map(drop).map_err(inner),
        2 => agent.files().watch("f", true)?.events().map(drop),
        3 => {
            let mut writer = agent.files().create("f")?;
            writer.write_all(b"x").map_err(inner)?;
            writer.finish().map(drop)
        }
        4 => agent.jobs().map(drop),
        5 => agent.files().list("f", 1).map(drop),
        6 => agent.files().info("f").map(drop),
        _ => agent.usage().map(drop),
    });
    if let Err(error) = outcome {
        check_message(&error.to_string());
    }
    let sent = frames(&stream).filter(|frame| frame.0 != Kind::Message as u8).map(|frame| frame.1);
    assert!(sent.collect::<Vec<_>>().concat().starts_with(&got), "the bytes changed on their way");
}

fn add_mostly_items(call: usize, input: &mut Input<'_>, stream: &mut Vec<u8>) {
    for _ in 0..input.below(5) {
        match call {
            0 => add_raw(input.pick(&[Kind::Stdout, Kind::Stderr]), input, stream),
            1 => add_raw(Kind::Contents, input, stream),
            2 => {
                let (name, facts) = (input.bytes(8).to_vec().into(), Some(facts(input).into()));
                add_mostly(&Reply::Changed { name, kind: FileEventKind::Written, facts }, input, stream);
            }
            4 => add_mostly(
                &Reply::Job { pid: input.number(), label: text(input), id: Some(input.number()) },
                input,
                stream,
            ),
            _ => add_mostly(&Reply::File(facts(input)), input, stream),
        }
    }
}

fn follow(agent: MockAgent, output: &mut Vec<u8>) -> Result<()> {
    let mut follower = agent.job().follow()?;
    while let JobEvent::Stdout(bytes) | JobEvent::Stderr(bytes) = follower.wait()? {
        output.extend(bytes);
    }
    Ok(())
}

fn facts(input: &mut Input<'_>) -> FileFacts {
    let seconds = input.pick(&[0, -1, i64::MIN, i64::MAX]);
    FileFacts {
        path: input.bytes(8).to_vec().into(),
        mode: input.number(),
        size: input.number(),
        owner: text(input),
        group: text(input),
        modified: Time { seconds, nanoseconds: input.number() },
        link_target: input.one_in(2).then(|| input.bytes(8).to_vec().into()),
        resolved_target: input.one_in(2).then(|| input.bytes(8).to_vec().into()),
        metadata: input.one_in(2).then(|| [(text(input), text(input))].into()),
    }
}

/// By way of the text that the host reads from a guest with an old agent.
fn usage(input: &mut Input<'_>) -> GuestUsage {
    let mut text = Vec::new();
    for (label, count) in [("cpu ", 8), ("MemTotal:", 1), ("MemAvailable:", 1), ("Cached:", 1), ("disk ", 3)] {
        let numbers: String = (0..count).map(|_| format!(" {}", input.number::<u64>())).collect();
        text.extend(format!("{label}{numbers}\n").bytes());
    }
    input.damage(&mut text);
    GuestUsage::parse(&String::from_utf8_lossy(&text)).unwrap_or_default()
}

fn inner(error: io::Error) -> Error {
    error.downcast().unwrap()
}
