//! The working sets that runs have taught, in one folder for each snapshot or template.
//!
//! They are only hints, so nothing here fails: a file that is missing, damaged or out of bounds is no hint, and a
//! store that cannot be written to learns nothing. A key picks among a fixed number of files, which bounds the folder.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use cinderbox_snapshot::WorkingSet;
use minicbor::{Decode, Encode};

use super::{Store, entries, sealed, staging};

const FOLDER: &str = "working-sets";
const FILES: u64 = 1024;
/// How many of them may hold one key's hint.
const PROBES: u64 = 4;
/// Room for a set within [`WorkingSet::bounded`].
const MAX_LEN: usize = 66 << 10;
/// The file that counts the runs of commands that have no hint yet.
const SEEN: &str = "seen";
const SEEN_KEYS: u64 = 8192;

#[derive(Debug, PartialEq, Eq, Encode, Decode)]
pub struct Hint {
    #[n(0)]
    pub key: u64,
    #[n(1)]
    pub set: WorkingSet,
    /// A program's set is provisional while it comes from one command alone.
    #[n(2)]
    pub is_provisional: bool,
}

pub struct WorkingSets {
    folder: PathBuf,
    /// The folder of the snapshot or template.
    owner: PathBuf,
    /// The pages of its memory.
    pages: u64,
}

impl WorkingSets {
    /// They lie apart from the snapshot, whose folder never changes.
    pub fn of_snapshot(store: &Store, name: &str, folder: &Path, pages: u64) -> Self {
        Self { folder: store.root().join(FOLDER).join(name), owner: folder.into(), pages }
    }

    pub fn of_template(folder: &Path, pages: u64) -> Self {
        Self { folder: folder.join(FOLDER), owner: folder.into(), pages }
    }

    pub fn read(&self, key: u64) -> Option<Hint> {
        let mut files = self.paths(key).map_while(|path| open(&path, File::options().read(true)).ok());
        files.find_map(|file| self.decode(file).filter(|hint| hint.key == key))
    }

    /// A reader meanwhile finds a wrong checksum, and so no hint.
    pub fn write(&self, hint: &Hint) {
        let is_free = |path: &PathBuf| {
            let earlier = open(path, File::options().read(true)).ok().and_then(|file| self.decode(file));
            earlier.is_none_or(|earlier| earlier.key == hint.key)
        };
        let Some(path) = self.paths(hint.key).find(is_free).or_else(|| self.paths(hint.key).last()) else { return };
        // A copy of the store may share the old file by a hard link.
        let _ = fs::remove_file(&path);
        let file = open(&path, File::options().write(true).create_new(true));
        let _ = file.and_then(|mut file| file.write_all(&sealed::encode(hint)));
    }

    /// Counts a run of the command `key`, and tells how many came before. `None` if nothing can be learned here.
    pub fn count_run(&self, key: u64) -> Option<u8> {
        let open = || open(&self.folder.join(SEEN), File::options().read(true).write(true).create(true));
        let file = open().or_else(|_| self.create().and_then(|()| open())).ok()?;
        // The count takes the place of the key's lowest byte, which the offset implies.
        let (offset, mut old, mut new) = (key % SEEN_KEYS * 8, [0; 8], key.to_le_bytes());
        file.read_at(&mut old, offset).ok()?;
        let earlier = if old[1..] == new[1..] { old[0] } else { 0 };
        new[0] = earlier.saturating_add(1);
        file.write_all_at(&new, offset).ok().map(|()| earlier)
    }

    fn decode(&self, file: File) -> Option<Hint> {
        let mut bytes = Vec::with_capacity(MAX_LEN);
        file.take(MAX_LEN as u64).read_to_end(&mut bytes).ok()?;
        let hint: Hint = sealed::decode(&bytes).ok()?;
        (hint.set.check(self.pages).is_ok() && hint.set.is_bounded()).then_some(hint)
    }

    /// It brings back no folder that has just been removed.
    fn create(&self) -> io::Result<()> {
        self.owner.metadata()?;
        let make = |path: &Path| fs::DirBuilder::new().mode(0o700).create(path);
        if let Some(parent) = self.folder.parent().filter(|parent| *parent != self.owner) {
            let _ = make(parent);
        }
        make(&self.folder)
    }

    fn paths(&self, key: u64) -> impl Iterator<Item = PathBuf> {
        (0..PROBES).map(move |probe| self.folder.join(format!("{:03x}", key.wrapping_add(probe) % FILES)))
    }
}

/// No link is followed, and no pipe waited for.
fn open(path: &Path, options: &mut fs::OpenOptions) -> io::Result<File> {
    options.mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

/// Removes those of the snapshot `name`.
pub fn remove(store: &Store, name: &str) {
    let _ = staging::discard(store, &store.root().join(FOLDER).join(name));
}

/// Removes those whose snapshot has gone.
pub fn remove_unused(store: &Store) -> staging::Swept {
    let folders = entries(&store.root().join(FOLDER)).unwrap_or_default();
    let is_used =
        |folder: &Path| folder.file_name().is_some_and(|name| store.root().join("snapshots").join(name).exists());
    folders.iter().filter(|folder| !is_used(folder)).map(|folder| staging::discard(store, folder)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hint(key: u64, written: impl IntoIterator<Item = std::ops::Range<u64>>) -> Hint {
        Hint {
            key,
            set: WorkingSet { written: written.into_iter().collect(), ..WorkingSet::default() },
            is_provisional: false,
        }
    }

    fn sets(pages: u64) -> (tempfile::TempDir, WorkingSets) {
        let folder = tempfile::tempdir().unwrap();
        let sets = WorkingSets::of_template(folder.path(), pages);
        assert_eq!([7, 7, 8, 7, 7 + SEEN_KEYS].map(|key| sets.count_run(key)), [0, 1, 0, 2, 0].map(Some));
        (folder, sets)
    }

    #[test]
    fn a_hint_comes_back_only_whole_and_under_its_own_key() {
        let (_folder, sets) = sets(100);
        sets.write(&hint(7, [1..3, 9..10]));
        assert_eq!((sets.read(7), sets.read(7 + FILES)), (Some(hint(7, [1..3, 9..10])), None));
        let whole = fs::read(sets.folder.join("007")).unwrap();
        for bit in 0..whole.len() * 8 {
            let mut damaged = whole.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            fs::write(sets.folder.join("007"), damaged).unwrap();
            assert_eq!(sets.read(7), None, "bit {bit}");
        }
    }

    #[test]
    fn hints_whose_keys_pick_one_file_all_stay() {
        let (_folder, sets) = sets(100);
        let hints = [7, 7 + FILES, 8, 7 + 2 * FILES].map(|key| hint(key, [1..3, 9..10]));
        hints.iter().chain(&hints).for_each(|hint| sets.write(hint));
        assert_eq!(hints.each_ref().map(|hint| sets.read(hint.key)), hints.map(Some));
    }

    #[test]
    fn a_forged_hint_is_none_if_it_is_out_of_order_or_out_of_bounds() {
        let (_folder, sets) = sets(1 << 20);
        let scattered = (0..100).map(|block| block * 512..block * 512 + 1).collect();
        for runs in [vec![5..6, 1..2], vec![0..1, 1 << 20..1 << 21], vec![0..1, 2..1 << 20], scattered] {
            sets.write(&hint(7, runs));
            assert_eq!(sets.read(7), None);
        }
        fs::remove_file(sets.folder.join("007")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, sets.folder.join("007"), rustix::fs::Mode::RWXU).unwrap();
        assert_eq!(sets.read(7), None);
    }

    #[test]
    fn the_largest_set_fits_and_the_folder_is_bounded() {
        let (_folder, sets) = sets(1 << 20);
        let runs = || (0..100_000).map(|run| 2 * run..2 * run + 1).collect();
        let set = WorkingSet { program: String::new(), read: runs(), written: runs() }.bounded();
        sets.write(&Hint { key: u64::MAX, set: set.clone(), is_provisional: true });
        assert_eq!(sets.read(u64::MAX).unwrap().set, set);
        (0..3 * FILES).for_each(|key| sets.write(&hint(key, [])));
        assert_eq!(entries(&sets.folder).unwrap().len() as u64, FILES + 1);
    }

    #[test]
    fn nothing_is_learned_for_a_template_that_has_gone() {
        let (folder, sets) = sets(100);
        fs::remove_dir_all(&folder).unwrap();
        assert_eq!(sets.count_run(7), None);
        assert!(!folder.path().exists());
    }
}
