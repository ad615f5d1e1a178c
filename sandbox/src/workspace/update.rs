//! Brings the copy that a snapshot has to the state of the host's folder, and leaves what is ignored in it.

use std::path::Path;
use std::sync::Arc;

use super::bases::BaseWriter;
use super::guest_files::{GuestFiles, if_there, in_guest};
use super::send::{Earlier, Sent};
use super::{GUEST_PATH, GitEnvironment, Workspace, join};
use crate::agent::{FileKind, Transport};
use crate::base::{Result, random_name};

/// Tools write a line or two into the `.gitignore` of a folder that they make.
const MAX_OWN_IGNORE_FILE: usize = 4096;

impl Workspace {
    /// Like [`send`](Self::send). The guest has not been woken, so its files hold still.
    pub(super) fn update(
        &mut self,
        transport: Arc<dyn Transport>,
        owner: Option<&str>,
        git: &GitEnvironment,
        bases: Option<BaseWriter>,
    ) -> Result<Sent> {
        let guest = GuestFiles::new(&transport, owner);
        let top = if_there(guest.agent()?.info(GUEST_PATH))?;
        let Some(top) = top.filter(|top| top.kind == FileKind::Folder && top.link_target.is_none()) else {
            return self.send(transport, owner, git, bases, None);
        };
        let ignores_itself = |folder: &[u8]| {
            let text = guest.read(&join(folder, b".gitignore"), MAX_OWN_IGNORE_FILE)?;
            Ok(text.is_some_and(|text| ignores_everything(&text)))
        };
        let survey = self.read_copy(&transport, |stream| self.survey(stream, &ignores_itself))?;

        // Only the guest knows its accounts, so a new folder shows who `owner` is.
        let aside = Path::new("/").join(format!(".cinderbox-{}", random_name()));
        let probe = guest.agent()?.create_dir(&aside)?;
        let stays = (probe.owner, probe.group) == (top.owner, top.group);
        // No request changes an owner. For another one the copy is made anew, while what is ignored waits outside.
        let moved = if stays { &[][..] } else { &survey.kept };
        for (number, path) in moved.iter().enumerate() {
            guest.agent()?.rename(in_guest(path), aside.join(number.to_string()))?;
        }
        if stays {
            survey.stale.iter().try_for_each(|path| guest.remove(path))?;
        }
        let sent =
            self.send(Arc::clone(&transport), owner, git, bases, Some(Earlier { files: &survey.files, stays }))?;

        let guest = GuestFiles::new(&transport, owner);
        for (number, path) in moved.iter().enumerate() {
            guest.agent()?.rename(aside.join(number.to_string()), in_guest(path))?;
        }
        guest.agent()?.remove(&aside)?;
        // The host may have removed these since the survey.
        for path in survey.files.keys().filter(|path| !sent.baseline.0.contains_key(*path)) {
            if_there(guest.remove(path))?;
        }
        self.self_ignored = survey.self_ignored;
        Ok(sent)
    }
}

/// Whether this is the `.gitignore` that venv, uv, pytest and the like put into their folders.
fn ignores_everything(text: &[u8]) -> bool {
    let lines = text.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
    lines.filter(|line| !line.is_empty() && !line.starts_with(b"#")).eq([b"*".as_slice()])
}
