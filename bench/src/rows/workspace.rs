//! The rows on what a workspace costs, against piping the same files in and out with tar.

use std::fs;
use std::io;
use std::path::Path;

use cinderbox_sandbox::Result;

use crate::Context;
use crate::results::{Row, Target};
use crate::session::{Session, Side};
use crate::workload::{Input, Size, Start, Workload, words};

const FILES_IN_FOLDER: usize = 50;
const FILE_LEN: usize = 2048;
const CHANGE: &str = "echo >>0/0";

pub fn measure(session: &Session) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (id, files) in [("workspace-1k", 1000), ("workspace-10k", 10_000)] {
        let root = session.bench_store.folder().join(id);
        let archive = write_files(&root, files).to("write a workspace")?;
        let script = format!("mkdir -p /workspace; cd /workspace; tar x; {CHANGE}; tar c .");
        let piped = Workload { input: Some(Input::once(archive)), ..Workload::any_output(&["sh", "-ec", &script]) };
        let options = [Size::STANDARD.options(), words(&["--apply", "--workspace"]), vec![root.into()]].concat();
        let applied = Workload { start: Start::With(options), ..Workload::new(&["sh", "-c", CHANGE], 0) };

        let entrants = [(Side::Ours, &piped), (Side::Ours, &applied)];
        let mut all = session.sample(&entrants, session.few_samples(), || Ok(()))?;
        let piped = Row::ours(&format!("{id}-tar"), &format!("{files} files piped in and out with tar"), all.remove(0));
        let applied = Row::ours(id, "run and apply with them as a workspace", all.remove(0)).against(&piped);
        rows.extend([piped, applied.target(Target::Ratio(1.5))]);
    }
    Ok(rows)
}

/// Returns an archive of them.
fn write_files(root: &Path, files: usize) -> io::Result<Vec<u8>> {
    for index in 0..files {
        let folder = root.join((index / FILES_IN_FOLDER).to_string());
        fs::create_dir_all(&folder)?;
        fs::write(folder.join(index.to_string()), format!("{index:FILE_LEN$}"))?;
    }
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_dir_all(".", root)?;
    archive.into_inner()
}
