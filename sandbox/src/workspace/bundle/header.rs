//! The text at the start of a git bundle. The guest's is read, and then written anew from checked parts.

use std::collections::BTreeSet;
use std::io::{self, BufRead, Read};

use crate::base::printable;
use crate::workspace::git::is_object_id;

const MAX_HEADER: u64 = 16 << 20;

/// What comes before the pack.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Header {
    is_sha256: bool,
    prerequisites: Vec<String>,
    /// Each is an id and a name.
    refs: Vec<(String, String)>,
}

impl Header {
    /// Reads version 2 or 3 of gitformat-bundle(5), up to the pack.
    pub fn read(from: &mut impl BufRead) -> Option<Self> {
        let mut lines = from.by_ref().take(MAX_HEADER).split(b'\n').map_while(io::Result::ok);
        lines.next().filter(|line| matches!(&line[..], b"# v2 git bundle" | b"# v3 git bundle"))?;
        let (mut header, mut unnamed) = (Self::default(), Vec::new());
        while let Some(line) = Some(lines.next()?).filter(|line| !line.is_empty()) {
            if let Some(format) = line.strip_prefix(b"@object-format=") {
                header.is_sha256 = format == b"sha256";
                continue;
            }
            let (first, name) = line.split_at(line.iter().position(|byte| *byte == b' ').unwrap_or(line.len()));
            let id = first.strip_prefix(b"-").unwrap_or(first);
            let fits = is_object_id(id) && (id.len() == 64) == header.is_sha256;
            let id = String::from_utf8(id.into()).ok().filter(|_| fits)?;
            match str::from_utf8(name).ok().and_then(|name| name.strip_prefix(' ')) {
                _ if first.starts_with(b"-") => header.prerequisites.push(id),
                Some(name) if is_plain_ref(name) => header.refs.push((id, name.into())),
                _ => unnamed.push(id),
            }
        }
        // A detached HEAD, or a branch whose name is unfit to print.
        let mut named: BTreeSet<_> = header.refs.iter().map(|(id, _)| id.clone()).collect();
        for id in unnamed.into_iter().filter(|id| named.insert(id.clone())) {
            header.refs.push((id.clone(), format!("refs/detached/{id:.12}")));
        }
        (!header.refs.is_empty() && from.fill_buf().ok()?.starts_with(b"P")).then_some(header)
    }

    pub fn render(&self) -> String {
        let signature = if self.is_sha256 { "# v3 git bundle\n@object-format=sha256\n" } else { "# v2 git bundle\n" };
        let prerequisites = self.prerequisites.iter().map(|id| format!("-{id}\n"));
        let refs = self.refs.iter().map(|(id, name)| format!("{id} {name}\n"));
        [signature.into()].into_iter().chain(prerequisites).chain(refs).chain(["\n".into()]).collect()
    }
}

/// Whether git-check-ref-format(1) takes it, and git can print it without harm.
fn is_plain_ref(name: &str) -> bool {
    let is_bad_part =
        |part: &str| part.is_empty() || part.len() > 200 || part.starts_with('.') || part.ends_with(".lock");
    name.starts_with("refs/")
        && name.len() <= 1000
        && printable(name.as_bytes()) == name
        && !name.contains([' ', '\t', '~', '^', ':', '?', '*', '[', '\\'])
        && !(name.contains("..") || name.contains("@{") || name.ends_with('.') || name.split('/').any(is_bad_part))
}
