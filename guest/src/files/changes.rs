//! Reports the changes in a folder. While the host does not read, they wait in the kernel's bounded queue.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cinderbox_protocol::frame::{self, MAX_PAYLOAD};
use cinderbox_protocol::{FileEventKind, Reply};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::facts::{Describer, bytes};
use super::{Host, unless_gone, walk};

/// Returns when the host closes the connection.
pub fn report(root: &Path, recursive: bool, host: &mut Host) -> io::Result<()> {
    let queue = &inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    let mut watch = Watch { queue, root, recursive, folders: BTreeMap::new(), describer: Describer::default() };
    watch.add(root)?;
    if recursive {
        walk(root, u32::MAX, |path, is_folder| watch.add_if(is_folder, path))?;
    }
    host.tell(&Reply::Done)?;
    loop {
        host.output.flush()?;
        let mut sources = [PollFd::new(&host.socket, PollFlags::IN), PollFd::new(queue, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut sources, None))?;
        let is_asked = !sources[0].revents().is_empty();
        if is_asked && frame::read(&mut host.input, MAX_PAYLOAD, &mut Vec::new()).is_err() {
            return Ok(());
        }
        watch.pass_on(host)?;
        if is_asked {
            host.tell(&Reply::Done)?;
        }
    }
}

struct Watch<'a> {
    queue: &'a OwnedFd,
    root: &'a Path,
    recursive: bool,
    folders: BTreeMap<i32, PathBuf>,
    describer: Describer,
}

impl Watch<'_> {
    fn add(&mut self, folder: &Path) -> io::Result<()> {
        let entries = WatchFlags::CREATE | WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::DELETE;
        // The draft of an upload counts as unlinked.
        let flags =
            entries | WatchFlags::MOVE | WatchFlags::DELETE_SELF | WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK;
        let id = inotify::add_watch(self.queue, folder, flags).map_err(|errno| match errno {
            Errno::NOSPC => io::Error::other("it has too many folders"),
            errno => errno.into(),
        })?;
        self.folders.insert(id, folder.into());
        Ok(())
    }

    fn add_if(&mut self, is_folder: bool, path: &Path) -> io::Result<()> {
        if is_folder { unless_gone(self.add(path)).map(drop) } else { Ok(()) }
    }

    /// Passes on what is queued now and no more, so that a busy writer cannot keep the host waiting.
    fn pass_on(&mut self, host: &mut Host) -> io::Result<()> {
        let len = usize::try_from(rustix::io::ioctl_fionread(self.queue)?).unwrap_or(0);
        // The reader gives up a few bytes to align its buffer.
        let mut buffer = vec![MaybeUninit::uninit(); len + 8];
        let mut events = inotify::Reader::new(self.queue, &mut buffer);
        let mut has_more = len > 0;
        while has_more {
            let event = events.next()?;
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            self.handle(event.wd(), event.events(), name, host)?;
            has_more = !events.is_buffer_empty();
        }
        Ok(())
    }

    fn handle(&mut self, id: i32, flags: ReadFlags, name: Option<&OsStr>, host: &mut Host) -> io::Result<()> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(io::Error::other("it changed faster than the changes were fetched"));
        } else if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&id);
        }
        let path = match (self.folders.get(&id), name) {
            (Some(folder), Some(name)) => folder.join(name),
            (Some(folder), None) if folder == self.root => folder.clone(),
            // The parent reports this too.
            _ => return Ok(()),
        };
        let kinds = [
            (ReadFlags::CREATE | ReadFlags::MOVED_TO, FileEventKind::Created),
            (ReadFlags::MODIFY, FileEventKind::Written),
            (ReadFlags::DELETE | ReadFlags::DELETE_SELF, FileEventKind::Removed),
            (ReadFlags::MOVED_FROM, FileEventKind::Moved),
            (ReadFlags::ATTRIB, FileEventKind::Attributes),
        ];
        let Some((_, kind)) = kinds.into_iter().find(|(any, _)| flags.intersects(*any)) else { return Ok(()) };
        self.tell(&path, kind, host)?;
        match kind {
            _ if !(self.recursive && flags.contains(ReadFlags::ISDIR)) => {}
            // What was put into it before it was watched has raised no event.
            FileEventKind::Created => {
                self.add_if(true, &path)?;
                unless_gone(walk(&path, u32::MAX, |path, is_folder| {
                    self.add_if(is_folder, path).and_then(|()| self.tell(path, kind, host))
                }))?;
            }
            FileEventKind::Moved => {
                for (id, _) in self.folders.extract_if(.., |_, folder| folder.starts_with(&path)) {
                    let _ = inotify::remove_watch(self.queue, id);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn tell(&mut self, path: &Path, kind: FileEventKind, host: &mut Host) -> io::Result<()> {
        let name = if path == self.root { Path::new(".") } else { path.strip_prefix(self.root).unwrap_or(path) };
        let is_gone = matches!(kind, FileEventKind::Removed | FileEventKind::Moved);
        let facts = if is_gone { None } else { self.describer.describe(path).ok().map(Box::new) };
        host.tell(&Reply::Changed { name: bytes(name), kind, facts })
    }
}
