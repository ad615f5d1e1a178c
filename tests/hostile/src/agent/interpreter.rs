//! The code interpreter's answers.

use std::time::Duration;

use cinderbox_protocol::Reply;
use cinderbox_protocol::frame::{self, Kind};
use cinderbox_sandbox::testing::mock::MockAgent;
use cinderbox_sandbox::{CodeEvent, Result};
use serde_json::{Value, json};

use super::{add_mostly, check_message, converse, text};
use crate::input::Input;

pub fn call(input: &mut Input<'_>) {
    let (executes, mut stream) = (!input.one_in(3), Vec::new());
    add(&json!({ "ready": input.mostly(1u32) }), input, &mut stream);
    let context = json!({ "id": text(input), "language": "python", "cwd": "/" });
    let first = match (input.one_in(6), executes) {
        (true, _) => json!({ "refused": { "message": text(input), "is_not_found": input.one_in(2) } }),
        (_, true) => json!({ "queued": null }),
        (_, false) => json!({ "contexts": vec![context; input.below(3)] }),
    };
    add(&first, input, &mut stream);
    for _ in 0..input.below(6) {
        add(&event(input), input, &mut stream);
    }
    add(&json!({ "ended": null }), input, &mut stream);
    input.damage(&mut stream);

    let outcome = match executes {
        true => converse(&stream, follow),
        false => converse(&stream, |agent| agent.interpreter().restart_context("c")).map(drop),
    };
    if let Err(error) = outcome {
        check_message(&error.to_string());
    }
}

/// The server writes each result out again, and that has to be JSON too.
fn follow(agent: MockAgent) -> Result<()> {
    let mut execution = agent.run_code()?;
    loop {
        match execution.next_within(Duration::ZERO)?.expect("the agent has sent all, and closed its side") {
            CodeEvent::Ended => return Ok(()),
            CodeEvent::Result(result) => {
                let written = serde_json::to_string(&result).unwrap();
                serde_json::from_str::<cinderbox_sandbox::CodeResult>(&written).unwrap();
            }
            _ => {}
        }
    }
}

fn event(input: &mut Input<'_>) -> Value {
    match input.below(5) {
        0 => json!({ "started": input.number::<u64>() }),
        1 => json!({ input.pick(&["stdout", "stderr", "ready", "other"]): text(input) }),
        2 => json!({ "error": { "name": "E", "value": text(input), "traceback": "" } }),
        3 => json!({ "result": { "json": (0..input.below(200)).fold(json!(1), |inner, _| json!([inner])) } }),
        _ => json!({ "result": { input.pick(&["text", "png", "chart", "is_main_result"]): text(input) } }),
    }
}

/// A line may come in any number of frames.
fn add(answer: &Value, input: &mut Input<'_>, stream: &mut Vec<u8>) {
    if input.one_in(24) {
        add_mostly(&Reply::Done, input, stream);
    }
    for piece in format!("{answer}\n").as_bytes().chunks(input.pick(&[1 << 20, 1 << 20, 100, 1])) {
        stream.extend(frame::header(Kind::Contents, piece.len()).iter().chain(piece));
    }
}
