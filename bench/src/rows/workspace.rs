//! The row on how a workspace's cost grows with its size.

use std::fs;

use cinderbox_sandbox::Result;

use crate::Context;
use crate::results::{Row, Target};
use crate::session::{Session, Side};
use crate::workload::{MEMORY_MIB, Start, Workload, words};

const FILES_IN_FOLDER: usize = 50;
const FILE_LEN: usize = 2048;

pub fn measure(session: &Session) -> Result<Vec<Row>> {
    let workloads = [workload(session, 1000)?, workload(session, 10_000)?];
    let mut all =
        session
            .sample(&workloads.each_ref().map(|workload| (Side::Ours, workload)), session.few_samples(), || Ok(()))?;
    let small = Row::ours("workspace-1k", "run and apply with a workspace of 1,000 files", all.remove(0));
    let large = Row::ours("workspace-10k", "the same with 10,000 files", all.remove(0)).against(&small);
    Ok(vec![small, large.target(Target::Ratio(10.0))])
}

/// A run that changes one of so many `files`.
fn workload(session: &Session, files: usize) -> Result<Workload> {
    let root = session.bench_store.folder().join(format!("workspace-{files}"));
    for index in 0..files {
        let (folder, text) = (root.join((index / FILES_IN_FOLDER).to_string()), format!("{index:FILE_LEN$}"));
        let written = fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(index.to_string()), text));
        written.to("write a workspace")?;
    }
    let mut options = words(&["--memory", &format!("{MEMORY_MIB}M"), "--apply", "--workspace"]);
    options.push(root.into());
    Ok(Workload { argv: words(&["sh", "-c", "echo >>0/0"]), start: Start::With(options), ..Workload::nothing() })
}
