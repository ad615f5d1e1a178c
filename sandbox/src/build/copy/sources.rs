//! What the sources of a copy stand for, and a hash of that.

use std::collections::HashMap;
use std::io::Read;

use cinderbox_rootfs::source::Digest;
use cinderbox_rootfs::{Entry, Kind, split_path};

use crate::base::{Error, ErrorKind, Result};
use crate::build::patterns::NamePattern;
use crate::build::tree::{self, Tree, join, resolve, shown, split_last};

pub struct Match {
    /// What it is called in a folder that it is copied to.
    pub name: Vec<u8>,
    /// With its links followed.
    pub path: Vec<u8>,
}

/// A `source` with wildcards may stand for nothing.
pub fn matches(tree: &mut dyn Tree, source: &str) -> Result<Vec<Match>> {
    let (mut paths, mut has_wildcards) = (vec![Vec::new()], false);
    for name in split_path(source.as_bytes())? {
        let pattern = NamePattern::parse(&String::from_utf8_lossy(name))?;
        has_wildcards |= pattern.is_some();
        let mut longer = Vec::new();
        for path in &paths {
            let folder = resolve(tree, path)?;
            let names = match &pattern {
                None => vec![name.to_vec()],
                Some(_) if tree::kind(tree, &folder)? != Some(Kind::Folder) => Vec::new(),
                Some(pattern) => tree.names(&folder)?.into_iter().filter(|name| pattern.matches(name)).collect(),
            };
            longer.extend(names.iter().map(|name| join(path, name)));
        }
        paths = longer;
    }
    let mut found = Vec::new();
    for written in paths {
        match exactly(tree, &written) {
            Err(error) if has_wildcards && error.kind() == ErrorKind::NotFound => {}
            path => found.push(Match { name: split_last(&written).1.into(), path: path? }),
        }
    }
    Ok(found)
}

/// Where `written` leads, which has to exist.
pub fn exactly(tree: &mut dyn Tree, written: &[u8]) -> Result<Vec<u8>> {
    let path = resolve(tree, written)?;
    match tree.item(&path)? {
        Some(_) => Ok(path),
        None => Err(Error::new(
            ErrorKind::NotFound,
            format!("there is no {}", shown(written)),
            tree.remedy_for_missing(&path),
        )),
    }
}

/// Covers all that a copy takes from `matches`, except their times.
pub fn digest(tree: &mut dyn Tree, matches: &[Match]) -> Result<String> {
    let mut hasher = ring::digest::Context::new(&ring::digest::SHA256);
    let (mut numbers, mut buffer) = (HashMap::new(), vec![0; 256 << 10]);
    for Match { name, path } in matches {
        tree::walk(tree, path, &mut |below, item, contents: &mut dyn Read| {
            let (Entry { path, kind, status, .. }, count) = (item.entry, numbers.len());
            let number = numbers.entry(item.identity).or_insert(count);
            let (name, below) = (name.escape_ascii(), below.escape_ascii());
            hasher.update(format!("\"{name}\" \"{below}\" {kind:?} {} {number}\n", status.permissions).as_bytes());
            loop {
                match contents
                    .read(&mut buffer)
                    .map_err(|error| Error::io(format_args!("read {}", shown(&path)), &error))?
                {
                    0 => return Ok(()),
                    len => hasher.update(&buffer[..len]),
                }
            }
        })?;
    }
    Ok(Digest::of(hasher.finish().as_ref()).to_string())
}
