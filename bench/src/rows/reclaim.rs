//! The rows on what a sandbox gives back to the host: freed memory, and the blocks of deleted files.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cinderbox_sandbox::Result;

use super::guest::Guest;
use crate::results::{Row, Series, Target, Unit, mebibytes};
use crate::session::Session;
use crate::workload::MEMORY_MIB;
use crate::{Context, failure, family};

const PROCESS_MIB: u64 = 200;
/// With room to spare, so that the guest is never forced to free anything.
const ROOMY_MEMORY_MIB: u64 = 512;
const IDLE_SECONDS: usize = 30;
const FILE_MIB: u64 = 100;
const SNAPSHOT: &str = "deleted";

pub fn memory(session: &Session) -> Result<Vec<Row>> {
    let count = session.few_samples();
    let create = |round| {
        session.step("guest", round, count)?;
        let guest = Guest::restored(session, ROOMY_MEMORY_MIB)?;
        guest.run(&["true"]).map(|()| guest)
    };
    let guests = (0..count).map(create).collect::<Result<Vec<_>>>()?;
    // Otherwise what a guest gives back of its start would be credited to the process.
    session.idle(IDLE_SECONDS)?;
    let (mut held, mut kept) = (Vec::new(), Vec::new());
    for guest in guests {
        let monitor = guest.info().monitor_pid.ok_or_else(|| failure("a guest ended while it was measured", ""))?;
        let before = family::resident_set(monitor)?;
        guest.run(&["python3", "-c", &format!("memory = b'x' * ({PROCESS_MIB} << 20)")])?;
        session.idle(IDLE_SECONDS)?;
        let after = family::resident_set(monitor)?;
        if after.peak < PROCESS_MIB << 20 {
            return Err(failure(format!("the monitor never held the process's {PROCESS_MIB} MiB"), ""));
        }
        // A guest that has given back too much would not get this far.
        guest.run(&["true"])?;
        held.push(mebibytes(after.peak) - mebibytes(before.now));
        kept.push(mebibytes(after.now) - mebibytes(before.now));
    }
    let held = Row::ours("freed-peak", "what a 200 MiB process adds to the monitor's RSS", Series::of(held));
    let kept = Row::ours("freed", "what is left of that 30 s after its exit", Series::of(kept));
    Ok(vec![held.unit(Unit::Mebibytes), kept.unit(Unit::Mebibytes).target(Target::Value(32.0))])
}

pub fn blocks(session: &Session) -> Result<Vec<Row>> {
    let store = &session.bench_store.store;
    // A save would leave zeros out in any case.
    let write = format!(
        "import os; file = open('/written', 'wb'); file.writelines([os.urandom(1 << 20)] * {FILE_MIB}); \
        file.flush(); os.fsync(file.fileno())"
    );
    let (mut added, mut scratch) = (Vec::new(), Vec::new());
    for round in 0..session.few_samples() {
        session.step("guest", round, session.few_samples())?;
        let guest = Guest::restored(session, MEMORY_MIB)?;
        let folder = store.root().join("sandboxes").join(guest.name());
        guest.run(&["python3", "-c", &write])?;
        if scratch_bytes(&folder)? < FILE_MIB << 20 {
            return Err(failure(format!("the scratch file never held the {FILE_MIB} MiB"), ""));
        }
        guest.run(&["rm", "/written"])?;
        scratch.push(mebibytes(scratch_bytes(&folder)?));

        // The image and the template's layers are hard links, which take no room.
        let shared: Vec<_> = files(&folder, "")?.iter().map(Metadata::ino).collect();
        guest.save(SNAPSHOT)?;
        let saved = files(&store.root().join("snapshots").join(SNAPSHOT), "")?;
        added.push(mebibytes(saved.iter().filter(|file| !shared.contains(&file.ino())).map(allocated).sum()));
        store.remove_snapshot(SNAPSHOT)?;
        drop(guest);
        session.family.reap_except(&[])?;
    }
    let added = Row::ours("deleted", "what a snapshot adds after 100 MiB were written and deleted", Series::of(added));
    let scratch = Row::ours("deleted-scratch", "what the scratch file takes before that save", Series::of(scratch));
    Ok(vec![added.unit(Unit::Mebibytes).target(Target::Value(16.0)), scratch.unit(Unit::Mebibytes)])
}

fn scratch_bytes(folder: &Path) -> Result<u64> {
    Ok(files(folder, "scratch-")?.iter().map(allocated).sum())
}

/// Those whose names begin with `prefix`. A supervisor's drafts may vanish meanwhile.
fn files(folder: &Path, prefix: &str) -> Result<Vec<Metadata>> {
    let entries = fs::read_dir(folder).to(&format!("list {}", folder.display()))?.flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    Ok(named.filter_map(|entry| entry.metadata().ok()).collect())
}

fn allocated(file: &Metadata) -> u64 {
    file.blocks() * 512
}
