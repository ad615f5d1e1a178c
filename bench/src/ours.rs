//! Our side of a sample: the real binary, from its spawn until it has exited and its output has ended.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use cinderbox_sandbox::Result;
use cinderbox_sandbox::testing::bench::BenchStore;
use serde_json::Value;

use crate::results::{Part, Profile, milliseconds};
use crate::workload::{Caller, Finished, Ready, SECRET_VARIABLE, Size, Start, Workload, now, own_cpu, words};
use crate::{Context, failure};

/// `cinderbox run` for `workload`. With `profiled`, it writes a trace, and so takes a little longer.
pub fn run<'a>(bench_store: &BenchStore, workload: &Workload, profiled: bool) -> Result<Ready<'a>> {
    let trace = bench_store.folder().join("trace.json");
    let mut arguments = words(&["run"]);
    if profiled {
        arguments.extend(["--trace".into(), trace.clone().into()]);
    }
    arguments.extend(match &workload.start {
        Start::Restored => Size::STANDARD.options(),
        Start::Cold => [Size::STANDARD.options(), words(&["--cold"])].concat(),
        Start::Large => Size::LARGE.options(),
        Start::Saved(name) => words(&["--from", name]),
        Start::With(options) | Start::Own(options) => options.clone(),
    });
    arguments.extend(workload.input.is_some().then(|| "-i".into()));
    arguments.extend(words(&["--"]).into_iter().chain(workload.argv.iter().cloned()));
    let ready = call(bench_store, &arguments, workload)?;
    Ok(Box::new(move || {
        let finished = ready()?;
        let profile = profiled.then(|| read_profile(&trace, finished.began, finished.ended)).transpose()?;
        Ok(Finished { profile, ..finished })
    }))
}

/// Any other command of cinderbox, in the benchmark's store.
pub fn command<'a>(bench_store: &BenchStore, arguments: &[&str]) -> Result<Ready<'a>> {
    call(bench_store, &words(arguments), &Workload::default())
}

/// The same, with all of its output kept.
pub fn listing<'a>(bench_store: &BenchStore, arguments: &[&str]) -> Result<Ready<'a>> {
    call(bench_store, &words(arguments), &Workload { keeps_output: true, ..Workload::default() })
}

fn call<'a>(bench_store: &BenchStore, arguments: &[OsString], workload: &Workload) -> Result<Ready<'a>> {
    let what = format!("`cinderbox {}`", arguments.join(" ".as_ref()).display());
    let (caller, streams) = Caller::new(workload)?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("cinderbox").args(arguments).stdin(streams.input.map_or_else(Stdio::null, Stdio::from));
    command.stderr(streams.output.try_clone().to("share a pipe")?).stdout(streams.output);
    if !matches!(workload.start, Start::Own(_)) {
        command.env("CINDERBOX_HOME", bench_store.store.root()).env(SECRET_VARIABLE, "made-up");
    }
    Ok(Box::new(move || {
        let (cpu, began) = (own_cpu(), now());
        let child = command.spawn();
        // It holds the pipes open.
        drop(command);
        let status = child.and_then(|mut child| child.wait()).to("start cinderbox")?;
        let exited = now();
        let output = caller.finish(&what, status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))?;
        let (ended, own_cpu) = (output.ended.max(exited), own_cpu() - cpu);
        Ok(Finished { began, ended, own_cpu, profile: None, output: output.tail, remains: None })
    }))
}

fn read_profile(path: &Path, began: Duration, ended: Duration) -> Result<Profile> {
    let trace = serde_json::from_slice(&std::fs::read(path).to("read a trace")?).to("read a trace")?;
    profile(&trace, began, ended).ok_or_else(|| failure("a trace lacks some of its phases", "please report this"))
}

fn profile(trace: &Value, began: Duration, ended: Duration) -> Option<Profile> {
    let events = trace["traceEvents"].as_array()?;
    let track = |name: &'static str| events.iter().filter(move |event| event["cat"] == name);
    let phase = |name: &str| track("supervisor").find(|event| event["name"] == name);
    let start = |event: &Value| Some(event["ts"].as_f64()? / 1e3);
    let length = |event: &Value| Some(event["dur"].as_f64()? / 1e3);
    let end = |event: &Value| Some(start(event)? + length(event)?);
    let ends = [
        ("start", start(phase("prepare")?)?),
        ("prepare", end(phase("prepare")?)?),
        // The supervisor may hear of this only after the guest has run for a while.
        ("monitor", end(track("monitor").next_back()?)?),
        ("guest", end(phase("guest")?)?),
        ("command", end(phase("command")?)?),
        ("exit", milliseconds(ended)),
    ];
    let step = |event: &Value| Some(Part { name: event["name"].as_str()?.into(), ms: length(event)? });
    let counter = |name: &str| trace["otherData"]["kvm"][name].as_u64();
    Some(Profile {
        phases: Part::between(milliseconds(began), ends),
        steps: track("monitor").map(step).collect::<Option<_>>()?,
        vm_exits: counter("exits"),
        guest_page_faults: counter("pf_taken"),
    })
}
