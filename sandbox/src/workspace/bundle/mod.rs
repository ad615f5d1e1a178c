//! A guest's new commits, as git bundles. The guest's own git packs them, so the result is as hostile as the guest.
//!
//! The [`Header`] is checked here. The pack is left for the user's git to check as it fetches.

mod header;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cinderbox_protocol::Start;
use cinderbox_protocol::tree::Draft;

pub use self::header::Header;
use super::baseline::{Kind, Version};
use super::fetch::Fetched;
use super::git::{lfs_object, parse_sha256};
use super::guest_files::in_guest;
use super::{TIMEOUTS, Workspace, as_path, show};
use crate::agent::{Connection, Process, Transport};
use crate::base::{Context, Error, ErrorKind, Result, Tail, one_line, printable, random_name, to_bytes};
use crate::store::{create_folder, staging};
use crate::types::{Bundle, Ending};

pub const SCRIPT: &str = include_str!("commits.sh");

/// Takes commits out of a guest. All its repositories together get the room of its disk, and one deadline.
pub struct Bundler<'a> {
    workspace: &'a Workspace,
    transport: &'a Arc<dyn Transport>,
    room: u64,
    began: Instant,
    /// The workspace's root is a folder of the host's.
    has_checkout: bool,
}

impl<'a> Bundler<'a> {
    pub fn new(workspace: &'a Workspace, transport: &'a Arc<dyn Transport>) -> Self {
        Self { workspace, transport, room: workspace.room, began: Instant::now(), has_checkout: true }
    }

    pub fn without_checkout(self) -> Self {
        Self { has_checkout: false, ..self }
    }

    /// The first repository with new commits gets `file`, and each further one a number after that.
    pub fn save_all(&mut self, fetched: &Fetched, file: &Path) -> Result<Vec<Bundle>> {
        fetched.has_all_repositories()?;
        let mut bundles = Vec::new();
        for folder in &fetched.repositories {
            let path = match bundles.len() {
                0 => file.into(),
                number => file.with_added_extension(number.to_string()),
            };
            self.save(folder, || Ok(path), &mut bundles)?;
        }
        Ok(bundles)
    }

    /// Whether no further repository can be tried.
    pub fn is_spent(&self) -> bool {
        self.room == 0 || self.time_left().is_zero()
    }

    /// Writes the new commits of the guest's repository in `folder`, if it has any, and adds that to `bundles`.
    /// `place` makes room for the file, and gives its path.
    pub fn save(
        &mut self,
        folder: &[u8],
        place: impl FnOnce() -> Result<PathBuf>,
        bundles: &mut Vec<Bundle>,
    ) -> Result<()> {
        let name = if folder.is_empty() { "the workspace".into() } else { show(folder) };
        let failed = |error: Error| error.prefixed(format_args!("cannot bundle the commits in {name}"));
        let Some(mut pack) = self.ask("bundle", folder).map_err(failed)? else { return Ok(()) };
        let header = Header::read(&mut pack).ok_or_else(|| failed(invalid("the guest's git gave no valid bundle")))?;
        let path = place()?;
        let path = std::path::absolute(&path).on("find", &path)?;
        write_whole(&path, header.render().as_bytes().chain(pack))?;

        let fetch_command = self.fetch_command(folder, &path);
        let mut bundle = Bundle { path, folder: as_path(folder).into(), fetch_command, lfs_objects: None };
        let saved = self.save_lfs_objects(folder, &mut bundle);
        bundles.push(bundle);
        saved.map_err(|error| error.prefixed(format_args!("cannot save the files of Git LFS in {name}")))
    }

    /// The commits hold only pointers to these.
    fn save_lfs_objects(&mut self, folder: &[u8], bundle: &mut Bundle) -> Result<()> {
        let Some(mut list) = self.ask("lfs", folder)? else { return Ok(()) };
        let (objects, mut line) = (bundle.path.with_added_extension("lfs"), [0; 65]);
        while list.read_exact(&mut line).is_ok() {
            let hash = parse_sha256(&line[..64]).ok_or_else(|| invalid("the guest's list of them is not valid"))?;
            let name = lfs_object(&String::from_utf8_lossy(&line[..64]));
            let source = in_guest(folder).join(".git/lfs/objects").join(&name);
            let mut file =
                self.run(["cat".as_ref(), source.as_os_str().as_bytes()])?.ok_or_else(|| invalid("one is empty"))?;
            if Version::of(Kind::File, &mut file).to("read one")?.hash != hash {
                return Err(invalid("one does not match its SHA-256"));
            }
            let path = objects.join(name);
            create_folder(path.parent().unwrap_or(&objects))?;
            file.rewind().to("read one").and_then(|()| write_whole(&path, file))?;
            path.ancestors().skip(2).take(3).try_for_each(|above| staging::sync(above).on("write to", above))?;
            bundle.lfs_objects = Some(objects.clone());
        }
        Ok(())
    }

    fn fetch_command(&self, folder: &[u8], bundle: &Path) -> String {
        let top = self.workspace.root.join(as_path(folder));
        // Only a folder that the host has can be named in a command, since its name is then no guest's text.
        let is_there =
            || top.join(".git").symlink_metadata().is_ok() && top.canonicalize().is_ok_and(|real| real == top);
        let is_the_hosts = self.has_checkout && (folder.is_empty() || is_there());
        format!(
            "git{} -c transfer.fsckObjects=true fetch --no-tags --no-recurse-submodules {} 'refs/*:refs/cinderbox/{:.8}/*'",
            if is_the_hosts { format!(" -C {}", shell_word(&top)) } else { String::new() },
            shell_word(bundle),
            random_name()
        )
    }

    fn ask(&mut self, mode: &str, folder: &[u8]) -> Result<Option<BufReader<File>>> {
        let (path, search_path) = (in_guest(folder), &self.workspace.search_path);
        let words = ["/bin/sh", "-c", SCRIPT, "sh", mode].map(str::as_bytes);
        self.run(words.into_iter().chain([path.as_os_str().as_bytes(), search_path]))
    }

    /// The output of a command in the guest, unless there is none.
    fn run<'w>(&mut self, argv: impl IntoIterator<Item = &'w [u8]>) -> Result<Option<BufReader<File>>> {
        if self.is_spent() {
            return Err(invalid("the repositories before it took all the time or room"));
        }
        let start = Start { argv: argv.into_iter().map(|word| to_bytes(as_path(word))).collect(), ..Start::default() };
        let connection = Connection::open(Arc::clone(self.transport))?;
        let process = Process::start(Arc::clone(self.transport), connection, None, start, Some(self.time_left()))?;
        let (mut file, mut errors) = (self.workspace.store.scratch_file()?, Tail::default());
        let report = process.wait(&mut Bounded { file: &file, room: &mut self.room }, &mut errors);
        match report.error() {
            // No git can have made a commit in an image without a shell.
            Some(_) if report.ending == Ending::NotFound => return Ok(None),
            Some(error) => return Err(invalid(&error.message())),
            None if report.status != 0 => return Err(invalid(&errors.text())),
            None => {}
        }
        file.rewind().to("read the guest's output")?;
        let mut output = BufReader::new(file);
        Ok((!output.fill_buf().to("read the guest's output")?.is_empty()).then_some(output))
    }

    fn time_left(&self) -> Duration {
        self.transport.timeout().saturating_mul(TIMEOUTS).saturating_sub(self.began.elapsed())
    }
}

fn invalid(cause: &str) -> Error {
    Error::new(ErrorKind::Invalid, one_line(cause.trim()), "")
}

/// The file appears whole or not at all, and durably.
fn write_whole(path: &Path, mut contents: impl Read) -> Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(Error::invalid(format!("{} cannot name a bundle", path.display()), "give the path of a file"));
    };
    if path.symlink_metadata().is_ok_and(|existing| !existing.is_file()) {
        return Err(Error::invalid(format!("{} is not a regular file", path.display()), "git can fetch only from one"));
    }
    let mut write = || {
        let folder = File::open(parent)?;
        let mut draft = Draft::with_mode(folder.as_fd(), 0o666.into())?;
        io::copy(&mut contents, &mut draft.file)?;
        draft.file.sync_all()?;
        draft.publish(name.as_bytes())?;
        folder.sync_all()
    };
    write().on("write", path)
}

/// `path` as one word for a shell, safe to print.
fn shell_word(path: &Path) -> String {
    let bytes = path.as_os_str().as_bytes();
    let text = printable(bytes);
    if bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+".contains(byte)) {
        text
    } else if text.as_bytes() == bytes && !text.contains('\n') {
        format!("'{}'", text.replace('\'', "'\\''"))
    } else {
        format!("$'{}'", bytes.escape_ascii())
    }
}

/// Output that would exceed `room` uses it up.
struct Bounded<'a> {
    file: &'a File,
    room: &'a mut u64,
}

impl Write for Bounded<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        *self.room = self.room.saturating_sub(bytes.len() as u64);
        if *self.room == 0 {
            return Err(io::Error::other("it is larger than the sandbox's disk"));
        }
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
