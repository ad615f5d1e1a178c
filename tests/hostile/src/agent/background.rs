//! The answers to calls that name a job by its id.

use cinderbox_protocol::frame::Kind;
use cinderbox_protocol::{JobEnd, JobFacts, Reply};
use cinderbox_sandbox::testing::mock::MockAgent;
use cinderbox_sandbox::{JobOutput, Report, Result};

use super::{add_mostly, add_raw, check_message, converse, exit, frames, text};
use crate::input::Input;

pub fn call(input: &mut Input<'_>) {
    if input.one_in(2) { log(input) } else { history(input) }
}

fn log(input: &mut Input<'_>) {
    let (follow, mut stream, mut offset) = (input.one_in(2), Vec::new(), 0u64);
    for _ in 0..input.below(4) {
        let header = Reply::JobOutput { offset: input.mostly(offset), is_final: input.one_in(3) };
        add_mostly(&header, input, &mut stream);
        for _ in 0..input.below(4) {
            add_raw(input.pick(&[Kind::Stdout, Kind::Stderr]), input, &mut stream);
        }
        add_mostly(&Reply::Done, input, &mut stream);
        offset += 200;
    }
    input.damage(&mut stream);

    let mut got = Vec::new();
    if let Err(error) = converse(&stream, |agent| read(agent, follow, &mut got)) {
        check_message(&error.to_string());
    }
    let sent = frames(&stream).filter(|frame| frame.0 != Kind::Message as u8).map(|frame| frame.1);
    assert!(sent.collect::<Vec<_>>().concat().starts_with(&got), "the bytes changed on their way");
}

fn read(agent: MockAgent, follow: bool, output: &mut Vec<u8>) -> Result<()> {
    for piece in agent.job_log(follow)? {
        if let JobOutput::Stdout(bytes) | JobOutput::Stderr(bytes) = piece? {
            output.extend(bytes);
        }
    }
    Ok(())
}

fn history(input: &mut Input<'_>) {
    let (waits, mut stream) = (input.one_in(2), Vec::new());
    for _ in 0..input.below(5) {
        add_mostly(&Reply::JobFacts(facts(input)), input, &mut stream);
    }
    add_mostly(&Reply::Done, input, &mut stream);
    input.damage(&mut stream);

    if waits {
        let report = converse(&stream, MockAgent::wait_for_job).unwrap_or_else(|error| Report::from(&error));
        return check_message(report.message.as_deref().unwrap_or_default());
    }
    match converse(&stream, MockAgent::job_records) {
        // A byte that is not UTF-8 becomes three.
        Ok(jobs) => assert!(jobs.iter().all(|job| job.command.concat().len() <= 3 << 10)),
        Err(error) => check_message(&error.to_string()),
    }
}

fn facts(input: &mut Input<'_>) -> JobFacts {
    let exceeded_limit_ms = input.one_in(2).then(|| input.number());
    let end = JobEnd { exit: exit(input), ended_at: input.number(), exceeded_limit_ms };
    JobFacts {
        id: input.number(),
        pid: input.number(),
        command: text(input).into_bytes().into(),
        started_at: input.number(),
        end: (!input.one_in(4)).then_some(end),
    }
}
