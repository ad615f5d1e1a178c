//! The rows that start from a user's own snapshot.

use std::fs;
use std::path::Path;
use std::thread::sleep;

use cinderbox_sandbox::testing::bench::SETTLING_TIME;
use cinderbox_sandbox::{Error, ErrorKind, Result, printable};

use super::guest::Guest;
use crate::Context;
use crate::preparation::Step;
use crate::results::{Row, Target};
use crate::session::Session;
use crate::workload::{MEMORY_MIB, Start, Workload};

const PROJECT: [(&str, &str); 2] =
    [("ledger.py", include_str!("project/ledger.py")), ("test_ledger.py", include_str!("project/test_ledger.py"))];

/// For pure Python, unpacking a wheel installs it. pip would take far longer to leave the same files.
const INSTALL_WHEEL: &str = "import io, site, sys, zipfile
zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read())).extractall(site.getsitepackages()[0])";

pub struct Wheel {
    name: String,
    bytes: Vec<u8>,
}

pub fn one_command(session: &Session) -> Result<Vec<Row>> {
    let start = save(session, "one-command", &[Step::new(&["sh", "-c", "echo prepared >/prepared"])])?;
    let nothing = session.compare(&Workload { start: start.clone(), ..Workload::nothing() }, session.samples)?;
    let python = session.compare(&Workload { start: start.clone(), ..Workload::python() }, session.samples)?;
    let git = session.compare(&Workload { start, ..Workload::any_output(&["git", "--version"]) }, session.samples)?;
    Ok(vec![
        Row::new("saved", "`true` from a user's snapshot", nothing).target(Target::Ratio(0.6)),
        Row::new("saved-python", "`python3 -c 'print(1)'` from it", python).target(Target::Ratio(0.75)),
        Row::new("saved-git", "`git --version` from it", git).target(Target::Ratio(0.6)),
    ])
}

pub fn pytest(session: &Session, notes: &mut Vec<String>) -> Result<Vec<Row>> {
    const ARGV: [&str; 5] = ["python3", "-m", "pytest", "-q", "/project"];
    if session.wheels.is_empty() {
        notes.push("pytest: not measured. Run `pip download -d DIR pytest`, and give --pytest DIR.".into());
        return Ok(Vec::new());
    }
    let mut steps = Vec::new();
    for wheel in &session.wheels {
        steps.push(Step::new(&["python3", "-c", INSTALL_WHEEL]).input(wheel.bytes.as_slice()));
    }
    for (name, text) in PROJECT {
        steps.push(Step::new(&["sh", "-ec", "mkdir -p /project; cat >/project/$0", name]).input(text));
    }
    // A user checks the project before saving it, which also compiles what the tests import.
    steps.push(Step::new(&ARGV));
    let workload = Workload { start: save(session, "project", &steps)?, ..Workload::any_output(&ARGV) };
    let sides = session.compare(&workload, session.few_samples())?;
    let names: Vec<&str> = session.wheels.iter().map(|wheel| wheel.name.as_str()).collect();
    notes.push(format!("pytest: installed from {}.", names.join(", ")));
    Ok(vec![Row::new("pytest", "a small project's pytest, from its snapshot", sides).target(Target::Ratio(1.0))])
}

pub fn read_wheels(folder: &Path) -> Result<Vec<Wheel>> {
    let (action, mut wheels) = (format!("read the wheels in {}", folder.display()), Vec::new());
    for entry in fs::read_dir(folder).to(&action)? {
        let entry = entry.to(&action)?;
        let name = printable(entry.file_name().as_encoded_bytes());
        if name.ends_with(".whl") {
            wheels.push(Wheel { name, bytes: fs::read(entry.path()).to(&action)? });
        }
    }
    if !wheels.iter().any(|wheel| wheel.name.starts_with("pytest-")) {
        let message = format!("{} has no wheel of pytest", folder.display());
        return Err(Error::new(ErrorKind::Invalid, message, "fill it with `pip download -d DIR pytest`"));
    }
    wheels.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(wheels)
}

/// Each side restores its template, runs the `steps`, and saves the guest as `name`. It waits in between, or each
/// restore might have to clean up after the last step.
fn save(session: &Session, name: &'static str, steps: &[Step]) -> Result<Start> {
    let guest = Guest::restored(session, MEMORY_MIB)?;
    for (index, step) in steps.iter().enumerate() {
        session.step("preparing, command", index, steps.len())?;
        step.run(|command| guest.exec(command))?;
    }
    sleep(SETTLING_TIME);
    guest.save(name)?;
    drop(guest);
    session.family.reap_except(&[])?;

    if let Some(firecracker) = &session.firecracker {
        let mut machine = firecracker.vacant(&Start::Restored)?;
        firecracker.restore(&mut machine, &Start::Restored)?;
        for (index, step) in steps.iter().enumerate() {
            session.step("preparing Firecracker, command", index, steps.len())?;
            step.run(|command| session.bench_store.start(machine.connect_to_agent()?, index == 0, command))?;
        }
        sleep(SETTLING_TIME);
        firecracker.keep(machine, &Start::Saved(name))?;
    }
    Ok(Start::Saved(name))
}
