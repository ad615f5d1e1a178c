//! The little that a workspace knows of git. It never runs git, which would run whatever the repository names.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::as_path;

/// What of `.git` goes into the guest. The rest can hold credentials, programs and paths of the host's.
const SHARED: [&str; 10] = [
    "HEAD",
    "index",
    "packed-refs",
    "shallow",
    "objects",
    "refs",
    "reftable",
    "info/exclude",
    "info/attributes",
    "info/sparse-checkout",
];
/// The settings that say how to read a repository and its files.
const SETTINGS: [(&str, &[&str]); 2] = [
    ("core", &["repositoryformatversion", "filemode", "symlinks", "autocrlf", "eol", "sparsecheckout"]),
    ("extensions", &["objectformat", "refstorage"]),
];

/// Whether some file system takes `name` for `.git`.
pub fn is_reserved(name: &[u8]) -> bool {
    let is_unseen = |it: &char| matches!(it, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let name: String = String::from_utf8_lossy(name).chars().filter(|it| !is_unseen(it)).collect();
    name.split('\\').any(|part| {
        let stem = part.split(':').next().unwrap_or_default().trim_end_matches(['.', ' ']);
        stem.eq_ignore_ascii_case(".git") || stem.eq_ignore_ascii_case("git~1")
    })
}

/// Whether `path`, relative to `.git`, goes into the guest.
pub fn is_shared(path: &[u8]) -> bool {
    let path = as_path(path);
    !path.starts_with("objects/info") && SHARED.iter().any(|it| path.starts_with(it) || Path::new(it).starts_with(path))
        || is_shared_index(path)
}

fn is_shared_index(name: &Path) -> bool {
    name.as_os_str().as_bytes().starts_with(b"sharedindex.")
}

pub struct Repository {
    /// Holds the index.
    pub own: PathBuf,
    /// Holds the rest. It is another folder only for a linked worktree.
    pub common: PathBuf,
}

impl Repository {
    /// The repository whose working tree begins at `top`.
    pub fn at(top: &Path) -> Option<Self> {
        let follow = |from: &Path, file: &str, label: &[u8]| {
            from.join(as_path(read(&from.join(file))?.strip_prefix(label)?.trim_ascii())).canonicalize().ok()
        };
        let git = top.join(".git");
        let own = if git.is_dir() { git.canonicalize().ok()? } else { follow(top, ".git", b"gitdir:")? };
        Some(Self { common: follow(&own, "commondir", b"").unwrap_or_else(|| own.clone()), own })
    }

    /// A `config` for the guest, with nothing but the [`SETTINGS`].
    pub fn plain_config(&self) -> String {
        let text = String::from_utf8_lossy(&read(&self.common.join("config")).unwrap_or_default()).to_lowercase();
        let (mut config, mut section) = (String::from("[core]\n\tbare = false\n"), None);
        for line in text.lines().map(|line| line.split(['#', ';']).next().unwrap_or_default().trim()) {
            if let Some(header) = line.strip_prefix('[') {
                section = SETTINGS.iter().find(|(name, _)| header.strip_suffix(']') == Some(name));
            } else if let (Some((name, keys)), Some((key, value))) = (section, line.split_once('=')) {
                let (key, value) = (key.trim(), value.trim());
                if keys.contains(&key) && value.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
                    config += &format!("[{name}]\n\t{key} = {value}\n");
                }
            }
        }
        config
    }

    pub fn uses_sha256(&self) -> bool {
        self.plain_config().contains("objectformat = sha256")
    }

    /// The paths in the index, relative to the top.
    pub fn tracked(&self) -> Vec<Vec<u8>> {
        let (mut paths, hash_len) = (Vec::new(), if self.uses_sha256() { 32 } else { 20 });
        let names = fs::read_dir(&self.own).into_iter().flatten().flatten().map(|it| PathBuf::from(it.file_name()));
        for name in names.filter(|name| name == Path::new("index") || is_shared_index(name)) {
            // What cannot be read counts as untracked, so the ignore rules keep it out.
            let _ = list_index(&read(&self.own.join(name)).unwrap_or_default(), hash_len, &mut paths);
        }
        paths
    }
}

/// Opening a FIFO would wait for ever.
fn read(path: &Path) -> Option<Vec<u8>> {
    path.is_file().then(|| fs::read(path).ok())?
}

/// Reads versions 2 to 4 of the format in gitformat-index(5).
fn list_index(index: &[u8], hash_len: usize, paths: &mut Vec<Vec<u8>>) -> Option<()> {
    const STAT_LEN: usize = 40;
    const EXTENDED: u8 = 0x40;
    let (version, rest) = index.strip_prefix(b"DIRC")?.split_first_chunk()?;
    let (count, mut rest) = rest.split_first_chunk()?;
    let (is_packed, mut path) = (u32::from_be_bytes(*version) == 4, Vec::new());
    for _ in 0..u32::from_be_bytes(*count) {
        let mut at = STAT_LEN + hash_len;
        at += if rest.get(at)? & EXTENDED == 0 { 2 } else { 4 };
        let mut dropped = path.len();
        if is_packed {
            // How much of the previous path this one does not share.
            let digits = &rest[at.min(rest.len())..];
            let digits = &digits[..=digits.iter().take(4).position(|byte| byte & 0x80 == 0)?];
            dropped = digits.iter().fold(0, |sum, byte| (sum << 7) + usize::from(byte & 0x7f) + 1) - 1;
            at += digits.len();
        }
        let len = rest.get(at..)?.iter().position(|&byte| byte == 0)?;
        path.truncate(path.len().checked_sub(dropped)?);
        path.extend(&rest[at..at + len]);
        paths.push(path.clone());
        rest = rest.get(if is_packed { at + len + 1 } else { (at + len + 1).next_multiple_of(8) }..)?;
    }
    Some(())
}
