//! Adds a user to an image, beside those that it has.

use crate::entry::{Entry, Kind, Status, Xattrs};
use crate::{Builder, Result};

impl Builder {
    /// Adds a layer with a user and a group called `name`, and a home in `/home`, unless the image has such a user.
    /// If another account has `id`, the two share it.
    pub fn add_user(&mut self, name: &str, id: u32) -> Result<()> {
        let is_listed =
            |text: &[u8]| text.split(|&byte| byte == b'\n').any(|line| line.starts_with(format!("{name}:").as_bytes()));
        self.tree.start_layer();
        for (path, line, without_file) in [
            ("etc/passwd", format!("{name}:x:{id}:{id}::/home/{name}:/bin/bash"), Some("root:x:0:0::/root:/bin/sh")),
            ("etc/group", format!("{name}:x:{id}:"), Some("root:x:0:")),
            ("etc/shadow", format!("{name}:!:::::::"), None),
            ("etc/gshadow", format!("{name}:!::"), None),
        ] {
            let made_up = without_file.map(|root| (Status { permissions: 0o644, ..Status::default() }, root.into()));
            let found = self.read_file(path.as_bytes()).map_err(|error| error.at(path.as_bytes()))?;
            let Some((status, mut text)) = found.or(made_up) else { continue };
            match is_listed(&text) {
                true if path == "etc/passwd" => return Ok(()),
                true => continue,
                false => {}
            }
            text.extend(text.last().is_some_and(|&last| last != b'\n').then_some(b'\n'));
            text.extend(line.bytes().chain([b'\n']));
            self.add_own(path, Kind::File { size: text.len() as u64 }, status, &text)?;
        }
        let status = Status { permissions: 0o755, uid: id, gid: id, ..Status::default() };
        self.add_own(&format!("home/{name}"), Kind::Folder, status, b"")
    }

    fn add_own(&mut self, path: &str, kind: Kind, status: Status, mut data: &[u8]) -> Result<()> {
        let entry = Entry { path: path.into(), kind, status, xattrs: Xattrs::new() };
        self.add(&entry, &mut data).map_err(|error| error.at(&entry.path))
    }
}
