//! Which pages a run maps ahead, and whether it learns them for later runs.
//!
//! A command's own set is the best. Failing that, its program's serves: what two of that program's commands had in
//! common, so that one large script does not slow down every small one. Learning costs a run some faults. So only a
//! program's first two commands learn at once, and any other on its second run.

use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use cinderbox_snapshot::{Manifest, Space, WorkingSet};
use cinderbox_vmm::control::Paging;

use crate::store::Store;
use crate::store::working_sets::{Hint, WorkingSets};
use crate::types::{Command, Options};
use crate::vm::Vm;

/// A command that has no set after this many runs never will: it is always killed, say, or the store is full.
const MAX_ATTEMPTS: u8 = 3;

/// What is left to do when the command has exited.
pub struct Lesson {
    sets: WorkingSets,
    command: u64,
    /// The program's key and its provisional set, unless its set is final.
    program: Option<(u64, Option<WorkingSet>)>,
}

/// For a run of `command` from the snapshot or template in `folder`.
pub fn plan(
    store: &Store,
    options: &Options,
    command: &Command,
    folder: &Path,
    manifest: &Manifest,
) -> (Paging, Option<Lesson>) {
    let program = command.argv.first().and_then(|path| Path::new(path).file_name());
    let stored = &manifest.guest.working_sets;
    let recorded = stored.iter().find(|set| Some(OsStr::new(&set.program)) == program);
    let fallback = || recorded.or(stored.first()).cloned().unwrap_or_default();
    if options.no_learning || !can_map_ahead() {
        return (Paging::Ahead(fallback()), None);
    }
    let pages = manifest.shape.pages(Space::Memory);
    let sets = match &options.snapshot {
        Some(name) => WorkingSets::of_snapshot(store, name, folder, pages),
        None => WorkingSets::of_template(folder, pages),
    };
    let mut hasher = DefaultHasher::new();
    // A name may have passed to another snapshot.
    manifest.layers.iter().for_each(|layer| layer.id.0.hash(&mut hasher));
    (program, options.grants.workspace.is_some()).hash(&mut hasher);
    // A copy touches pages that the same command does not need without one.
    if !options.inputs.is_empty() || !options.outputs.is_empty() {
        "transfers".hash(&mut hasher);
    }
    options.mounts.iter().for_each(|mount| mount.path.hash(&mut hasher));
    let program_key = hasher.finish();
    command.argv.hash(&mut hasher);
    let command_key = hasher.finish();
    if let Some(hint) = sets.read(command_key) {
        return (Paging::Ahead(hint.set), None);
    }

    // Whatever is mapped ahead counts as touched. A snapshot's stored sets are its template's, and partly wrong.
    let is_template = options.snapshot.is_none();
    let (known, provisional) = match sets.read(program_key) {
        Some(Hint { set, is_provisional: false, .. }) => (Some(set), None),
        hint => (recorded.filter(|_| is_template).cloned(), hint.map(|hint| hint.set)),
    };
    let lesson = |sets, program| Some(Lesson { sets, command: command_key, program });
    match (sets.count_run(command_key).filter(|earlier| *earlier < MAX_ATTEMPTS), known) {
        (None | Some(0), Some(known)) => (Paging::Ahead(known), None),
        (None, None) => (Paging::Ahead(provisional.unwrap_or_else(fallback)), None),
        (Some(_), Some(known)) => (Paging::Learning(known), lesson(sets, None)),
        (Some(_), None) => {
            let start = if is_template { fallback() } else { WorkingSet::default() };
            (Paging::Learning(start), lesson(sets, Some((program_key, provisional))))
        }
    }
}

/// Linux before 5.14 could make no use of a working set.
fn can_map_ahead() -> bool {
    // SAFETY: advice for no pages changes nothing.
    unsafe { rustix::mm::madvise(std::ptr::null_mut(), 0, rustix::mm::Advice::LinuxPopulateRead) }.is_ok()
}

impl Lesson {
    pub fn learn_from(&self, vm: &Vm) {
        let Ok(set) = vm.touched().map(|set| set.bounded()) else { return };
        if let Some((key, provisional)) = &self.program {
            let common = provisional.as_ref().map_or_else(|| set.clone(), |earlier| earlier.common(&set).bounded());
            self.sets.write(&Hint { key: *key, set: common, is_provisional: provisional.is_none() });
        }
        self.sets.write(&Hint { key: self.command, set, is_provisional: false });
    }
}
