//! What the guest's `.git` is made of. Whatever the layout on the host, it is one plain folder there.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::scratch::Scratch;
use super::settings::Settings;
use super::{GitEnvironment, Repository, config, is_object_id, lfs_object, read};
use crate::base::{Context, Error, Result, format_size, printable};
use crate::store::{Store, entries};

/// The parts of a repository that all its worktrees share.
const HISTORY: [&str; 4] = ["objects", "packed-refs", "refs", "shallow"];
/// What a merge, a rebase and their like keep while they are unfinished.
const UNFINISHED: [&str; 10] = [
    "MERGE_HEAD",
    "MERGE_MODE",
    "MERGE_MSG",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "REBASE_HEAD",
    "ORIG_HEAD",
    "rebase-apply",
    "rebase-merge",
    "sequencer",
];

const TOO_LARGE: &str = "the history is too large for the sandbox's disk";

#[derive(Default)]
pub struct Export {
    /// Parts of the host's folders. Later ones go over earlier ones.
    pub folders: Vec<(PathBuf, Selection)>,
    /// Files that are made here, by their paths. They go last.
    pub files: Vec<(&'static str, Vec<u8>)>,
    /// What the user should know.
    pub notices: Vec<String>,
    scratch: Option<Scratch>,
}

/// Some paths in a folder, each with all that is below it.
pub struct Selection(BTreeSet<PathBuf>);

impl Selection {
    fn of(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self(paths.into_iter().map(Into::into).collect())
    }

    /// Whether `path` is among them, below one or on the way to one.
    pub fn has(&self, path: &Path) -> bool {
        let leads_to_one = || self.0.range(path.to_owned()..).next().is_some_and(|next| next.starts_with(path));
        // It names other repositories, and describes packs that may stay out.
        !path.starts_with("objects/info") && (path.ancestors().any(|above| self.0.contains(above)) || leads_to_one())
    }
}

/// The making of one export.
struct Exporter<'a> {
    store: &'a Store,
    environment: &'a GitEnvironment,
    repository: &'a Repository,
    room: u64,
    export: Export,
}

impl Export {
    /// For the checkout at `folder`, which is in the `granted` one and may be below its repository's top. There is none
    /// if the repository holds nothing of it. It may take `room` bytes of the guest's disk.
    pub fn new(
        store: &Store,
        environment: &GitEnvironment,
        repository: &Repository,
        folder: &Path,
        granted: &Path,
        room: u64,
    ) -> Result<Option<Self>> {
        let within = folder.strip_prefix(&repository.top).unwrap_or(folder);
        let is_subfolder = !within.as_os_str().is_empty();
        let settings = Settings::read(environment, repository);
        let mut exporter = Exporter { store, environment, repository, room, export: Self::default() };
        let (is_inside, alternates) = (repository.common.starts_with(granted), repository.alternates());

        // The commits that the host has, and that a bundle can therefore do without.
        let (known, tree) = if is_subfolder {
            let Some(commit) = exporter.commit_subfolder(within)? else { return Ok(None) };
            exporter.export.files.push(("cinderbox/standalone", Vec::new()));
            (commit.clone(), commit)
        } else if is_inside && alternates.is_empty() && repository.size() <= room {
            let has_reftable = settings.local.get("extensions.refstorage").is_some_and(|format| format != b"files");
            (exporter.copy_whole(has_reftable)?, b"HEAD".into())
        } else {
            if is_inside && alternates.is_empty() {
                exporter.export.notices.push(format!("{TOO_LARGE}, so git there gets only the present branch"));
            }
            (exporter.pack_from_head(is_inside && !alternates.is_empty())?, b"HEAD".into())
        };
        if !is_subfolder {
            let parts = repository.index_files().into_iter().chain(["info/sparse-checkout".into()]);
            exporter.export.folders.push((repository.own.clone(), Selection::of(parts)));
        }
        let filters = settings.filters(within);
        let has_lfs = filters.contains("lfs") || repository.common.join("lfs").is_dir();
        if has_lfs {
            exporter.add_lfs(&String::from_utf8_lossy(&tree))?;
        }

        let mut export = exporter.export;
        let outside = (!is_inside && !is_subfolder).then_some(&repository.common).into_iter().chain(&alternates);
        for source in outside.filter(|source| !source.starts_with(granted)) {
            let source = printable(source.as_os_str().as_bytes());
            export.notices.push(format!("the sandbox gets the history of HEAD from {source}"));
        }
        if has_lfs && settings.get("lfs.storage").is_some() {
            export
                .notices
                .push("the objects in lfs.storage stay out, so git in the sandbox cannot restore them".into());
        }
        for name in filters.iter().filter(|name| **name != "lfs") {
            let name = printable(name.as_bytes());
            export.notices.push(format!(
                "git's filter {name:.100} does not run in the sandbox, so a checkout or a commit there spoils its files"
            ));
        }
        if settings.local.0.iter().any(|(key, _)| key.ends_with(".promisor") || key == "extensions.partialclone") {
            export
                .notices
                .push("this is a partial clone, and git cannot fetch its missing objects in the sandbox".into());
        }
        let [attributes, inherited] = settings.attributes(within);
        let inheritance = config::render("core.attributesfile", b".git/cinderbox/attributes");
        let known = known.split(u8::is_ascii_whitespace).filter(|word| is_object_id(word));
        export.files.extend([
            ("config", [settings.for_guest(is_subfolder, has_lfs), inheritance].concat()),
            ("info/exclude", settings.excludes(within)),
            ("info/attributes", attributes),
            ("cinderbox/attributes", inherited),
            ("cinderbox/known", known.flat_map(|id| [b"^", id, b"\n"].concat()).collect()),
        ]);
        Ok(Some(export))
    }
}

impl Exporter<'_> {
    fn git(&mut self) -> Result<&mut Scratch> {
        let scratch = match self.export.scratch.take() {
            Some(scratch) => scratch,
            None => Scratch::new(self.store, self.environment, self.repository)?,
        };
        Ok(self.export.scratch.insert(scratch))
    }

    /// The user has granted all of it. Returns text that holds the ids of its refs.
    fn copy_whole(&mut self, has_reftable: bool) -> Result<Vec<u8>> {
        let Repository { own, common, .. } = self.repository;
        self.export.folders.push((own.clone(), Selection::of(UNFINISHED.into_iter().chain(["HEAD"]))));
        if !has_reftable {
            self.export.folders.push((common.clone(), Selection::of(HISTORY)));
            return Ok([own.join("HEAD"), common.join("packed-refs"), common.join("refs")]
                .map(|path| read_all(&path))
                .concat());
        }
        // The guest's git may be too old for that format.
        self.export.folders.push((common.clone(), Selection::of(["objects", "shallow"])));
        let refs = self.git()?.run(&["for-each-ref", "--format=%(objectname) %(refname)"], b"")?;
        self.set_refs(refs)
    }

    /// For history that lies outside the granted folder, or is too large. A repository inside that `borrows` objects
    /// also gets all its own. Returns text that holds the ids of the refs that go in.
    fn pack_from_head(&mut self, borrows: bool) -> Result<Vec<u8>> {
        let Repository { own, common, .. } = self.repository;
        self.export
            .folders
            .push((common.clone(), Selection::of(["shallow"].into_iter().chain(borrows.then_some("objects")))));
        if UNFINISHED.iter().any(|name| *name != "ORIG_HEAD" && own.join(name).exists()) {
            self.export
                .notices
                .push("git's unfinished merge or rebase does not go into the sandbox, but its files do".into());
        }
        let head = self.git()?.line(&["rev-parse", "--quiet", "--verify", "HEAD"], b"")?;
        // A folder's own index could name any object of the repository that it borrows from.
        let with_index = !borrows;
        if borrows && self.has_borrowed_for_index(head.is_some())? {
            let notice = "git in the sandbox may lack some staged files; run `git add` on them there before a commit";
            self.export.notices.push(notice.into());
        }
        let mut is_whole = true;
        if self.pack(&head.clone().unwrap_or_default(), with_index)? > self.room / 2
            && let Some(head) = &head
        {
            if self.pack(&[b"--shallow ", &head[..], b"\n", head].concat(), with_index)? > self.room {
                return Err(Error::invalid(format!("{TOO_LARGE}; give a larger --disk"), ""));
            }
            self.export.files.push(("shallow", [head, &b"\n"[..]].concat()));
            self.export.notices.retain(|notice| !notice.starts_with(TOO_LARGE));
            self.export.notices.push(format!("{TOO_LARGE}, so git there gets only the last commit"));
            is_whole = false;
        }
        // A tag's own object is not reachable from HEAD, so each leads straight to its commit.
        let format = "--format=%(if)%(*objectname)%(then)%(*objectname)%(else)%(objectname)%(end) %(refname)";
        let which = if is_whole { "--merged=HEAD" } else { "--points-at=HEAD" };
        let refs = match head {
            Some(_) => {
                self.git()?.run(&["for-each-ref", which, format, "refs/heads", "refs/tags", "refs/remotes"], b"")?
            }
            None => Vec::new(),
        };
        self.set_refs(refs)
    }

    /// Whether a staged file's object may be only in a repository that this one borrows from.
    fn has_borrowed_for_index(&mut self, has_head: bool) -> Result<bool> {
        let mut arguments = vec!["rev-list", "--objects", "--missing=allow-any", "--indexed-objects"];
        arguments.extend(has_head.then_some(["--filter=object:type=blob", "^HEAD^{tree}"]).into_iter().flatten());
        let staged = self.git()?.run(&arguments, b"")?;
        let mut ids = staged.split(|byte| *byte == b'\n').filter_map(|line| line.split(|byte| *byte == b' ').next());
        Ok(ids.any(|id| is_object_id(id) && !self.repository.has_loose(id)))
    }

    /// Makes a repository of the folder `within` alone. Returns the id of its one commit, which is empty if HEAD
    /// has nothing of the folder but the index has.
    fn commit_subfolder(&mut self, within: &Path) -> Result<Option<Vec<u8>>> {
        let prefix = [within.as_os_str().as_bytes(), b"/"].concat();
        if !self.repository.tracked().iter().any(|path| path.starts_with(&prefix)) {
            return Ok(None);
        }
        let git = self.git()?;
        let (mut entries, mut sparse) = (Vec::new(), Vec::new());
        // Each is a tag, a space, the mode, id and stage, a tab, and the path.
        for entry in git.run(&["ls-files", "-z", "-t", "--stage"], b"")?.split_inclusive(|byte| *byte == 0) {
            let Some(tab) = entry.iter().position(|byte| *byte == b'\t') else { continue };
            let Some(path) = entry[tab + 1..].strip_prefix(prefix.as_slice()) else { continue };
            entries.extend([&entry[2..=tab], path].concat());
            sparse.extend(if entry.starts_with(b"S") { path } else { b"" });
        }
        git.begin_new_index();
        git.run(&["update-index", "-z", "--index-info"], &entries)?;
        git.run(&["update-index", "-z", "--skip-worktree", "--stdin"], &sparse)?;

        let found = git.run(
            &["cat-file", "--batch-check=%(objecttype) %(objectname)"],
            &[b"HEAD:", &prefix[..], b"\n"].concat(),
        )?;
        let mut commit = Vec::new();
        if let Some(tree) = found.strip_prefix(b"tree ") {
            let person = "cinderbox <cinderbox@localhost> 0 +0000";
            let rest = format!("author {person}\ncommitter {person}\n\nThe folder as it was last committed\n");
            let object = [b"tree ", tree, rest.as_bytes()].concat();
            commit = git.line(&["hash-object", "-w", "-t", "commit", "--stdin"], &object)?.unwrap_or_default();
        }
        let branch = git.line(&["symbolic-ref", "--quiet", "HEAD"], b"")?.unwrap_or(b"refs/heads/main".into());
        self.pack(&commit, true)?;
        self.export.files.push(("HEAD", [b"ref: ", &branch[..], b"\n"].concat()));
        self.export
            .files
            .extend((!commit.is_empty()).then(|| ("packed-refs", [&commit[..], b" ", &branch, b"\n"].concat())));
        Ok(Some(commit))
    }

    /// Packs all that `revisions` reach, in place of any earlier pack, and returns the size.
    fn pack(&mut self, revisions: &[u8], with_index: bool) -> Result<u64> {
        let git = self.git()?;
        let (output, packs) = (git.output(), git.output().join("objects/pack"));
        entries(&packs)?.iter().try_for_each(|file| fs::remove_file(file).on("remove", file))?;
        let mut arguments = vec!["pack-objects", "--quiet", "--revs", "--missing=allow-any", "--delta-base-offset"];
        arguments.extend(with_index.then_some("--indexed-objects"));
        arguments.push("objects/pack/pack");
        git.run(&arguments, &[revisions, b"\n"].concat())?;
        if self.export.folders.iter().all(|(folder, _)| *folder != output) {
            self.export.folders.push((output, Selection::of(["objects", "index"])));
        }
        Ok(entries(&packs)?.iter().filter_map(|file| file.metadata().ok()).map(|about| about.len()).sum())
    }

    /// Gives the guest these lines as its refs, and the host's HEAD. Returns both.
    fn set_refs(&mut self, refs: Vec<u8>) -> Result<Vec<u8>> {
        let git = self.git()?;
        let head = match git.line(&["symbolic-ref", "--quiet", "HEAD"], b"")? {
            Some(branch) => [b"ref: ", &branch[..], b"\n"].concat(),
            None => git.run(&["rev-parse", "HEAD"], b"")?,
        };
        let both = [&refs[..], &head].concat();
        self.export.files.extend([("packed-refs", refs), ("HEAD", head)]);
        Ok(both)
    }

    /// Adds the objects of Git LFS that `commit` and the index point to, and a filter that uses them.
    fn add_lfs(&mut self, commit: &str) -> Result<()> {
        let (git, mut lines) = (self.git()?, Vec::new());
        let has_commit = !commit.is_empty() && git.line(&["rev-parse", "--quiet", "--verify", commit], b"")?.is_some();
        for place in ["--cached"].into_iter().chain(has_commit.then_some(commit)) {
            lines
                .extend(git.ask(&["grep", "-hIE", "-e", "^oid sha256:[0-9a-f]{64}$", place], b"")?.unwrap_or_default());
        }
        let ids = lines.split(|byte| b":\n".contains(byte)).filter(|word| is_object_id(word));
        let ids: BTreeSet<_> = ids.map(String::from_utf8_lossy).collect();
        let (common, mut paths, mut size) = (&self.repository.common, Vec::new(), 0);
        for path in ids.iter().map(|id| format!("lfs/objects/{}", lfs_object(id))) {
            size += common.join(&path).symlink_metadata().map_or(0, |about| about.len());
            // The checkout holds as much again, and the filter needs room to work.
            paths.extend((size <= self.room / 4).then_some(path));
        }
        if size > self.room / 4 {
            let size = format_size(size);
            self.export
                .notices
                .push(format!("git in the sandbox cannot restore all {size} of Git LFS; give it a larger --disk"));
        }
        self.export.folders.push((common.clone(), Selection::of(paths)));
        self.export.files.push(("cinderbox/lfs-filter", include_bytes!("lfs-filter.sh").into()));
        Ok(())
    }
}

/// A file, or all files below a folder, one after another.
fn read_all(path: &Path) -> Vec<u8> {
    if path.is_dir() && !path.is_symlink() {
        return entries(path).unwrap_or_default().iter().flat_map(|inner| read_all(inner)).collect();
    }
    [&read(path).unwrap_or_default()[..], b"\n"].concat()
}
