//! The guest's changes as a patch in git's format, which holds nothing that could steer a terminal.

use std::fmt::Write as _;
use std::io::{self, BufWriter, Read, Write};
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::read::ZlibEncoder;
use ring::digest::{self, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use similar::{Algorithm, DiffOp, DiffTag};

use super::baseline::{Baseline, Kind, Version, digest_all};
use super::fetch::{Blob, Fetched};
use super::folder::{Folder, Found};
use super::plan::{Plan, Step, Verdict};
use super::{Changes, FileStat, Workspace, as_path};
use crate::base::{Context, Result, printable};

/// A larger file is not compared in memory, and counts as binary.
pub const MAX_TEXT: u64 = 8 << 20;
/// After this long, the search for the shortest patch of a file settles for a longer one.
const SEARCH_TIME: Duration = Duration::from_secs(1);
const CONTEXT: usize = 3;

pub struct Change<'a> {
    pub path: &'a [u8],
    pub old: Side<'a>,
    pub new: Side<'a>,
}

/// One side of a change.
#[derive(Clone, Copy)]
pub enum Side<'a> {
    Absent,
    Host { folder: &'a Folder, path: &'a [u8], version: Version, len: u64 },
    Guest(&'a Fetched, &'a Blob),
}

impl Workspace {
    /// The `patch` leads from the host's files as they are now to the guest's.
    pub fn diff(&self, fetched: &Fetched, baseline: &Baseline, patch: &mut dyn Write) -> Result<Changes> {
        let plan = Plan::new(Folder::open(&self.root)?, baseline, fetched)?;
        plan.write_patch(patch).to("write the patch").map(|()| plan.changes())
    }
}

impl Plan<'_> {
    pub fn write_patch(&self, output: &mut dyn Write) -> io::Result<()> {
        let mut output = BufWriter::new(output);
        for step in self.steps.iter().filter(|step| matches!(step.verdict, Verdict::Pending | Verdict::Conflict)) {
            self.change(step).write(self.fetched.uses_sha256, &mut output)?;
        }
        output.flush()
    }

    pub fn stat(&self) -> io::Result<Vec<FileStat>> {
        let steps = self.steps.iter().filter(|step| step.verdict != Verdict::Settled);
        steps.map(|step| self.change(step).stat(step.verdict != Verdict::Pending)).collect()
    }

    /// From the host's file to the guest's.
    pub fn change<'a>(&'a self, &Step { path, old, new, .. }: &Step<'a>) -> Change<'a> {
        let folder = &self.folder;
        let old = old.map(|(stat, version)| Side::Host { folder, path, version, len: stat.st_size.unsigned_abs() });
        Change { path, old: old.unwrap_or(Side::Absent), new: Side::fetched(self.fetched, new) }
    }
}

impl Change<'_> {
    pub fn write(&self, uses_sha256: bool, output: &mut dyn Write) -> io::Result<()> {
        let Self { path, old, new } = *self;
        match old.version().zip(new.version()) {
            Some((before, after)) if (before.kind == Kind::Symlink) != (after.kind == Kind::Symlink) => {
                write_file(path, old, Side::Absent, uses_sha256, output)?;
                write_file(path, Side::Absent, new, uses_sha256, output)
            }
            Some((before, after)) if before.hash == after.hash => output.write_all(header(path, old, new).as_bytes()),
            _ => write_file(path, old, new, uses_sha256, output),
        }
    }

    pub fn stat(&self, is_conflict: bool) -> io::Result<FileStat> {
        let lines = self.texts()?.map(|(old, new)| {
            let edits = diff_lines(&lines(&old), &lines(&new)).into_iter().filter(|edit| edit.tag() != DiffTag::Equal);
            edits.fold((0, 0), |sum, edit| (sum.0 + edit.new_range().len(), sum.1 + edit.old_range().len()))
        });
        Ok(FileStat { path: as_path(self.path).into(), lines, is_conflict })
    }

    /// The old file and the new one, if both are text.
    pub fn texts(&self) -> io::Result<Option<(Vec<u8>, Vec<u8>)>> {
        Ok(self.old.text()?.zip(self.new.text()?))
    }
}

impl<'a> Side<'a> {
    pub fn fetched(fetched: &'a Fetched, blob: Option<&'a Blob>) -> Self {
        blob.map_or(Self::Absent, |blob| Self::Guest(fetched, blob))
    }

    fn open(self) -> io::Result<Box<dyn Read + 'a>> {
        let found = match self {
            Self::Absent => return Ok(Box::new(io::empty())),
            Self::Guest(fetched, blob) => return Ok(Box::new(fetched.read(blob))),
            Self::Host { folder, path, .. } => folder.find(path)?,
        };
        let contents = if let Found::Node(stat, node) = found { node.contents(&stat) } else { None };
        let (_, contents) = contents.ok_or_else(|| io::Error::other("a file changed on the host just now"))?;
        Ok(Box::new(contents.take(self.len())))
    }

    fn text(self) -> io::Result<Option<Vec<u8>>> {
        if self.len() > MAX_TEXT {
            return Ok(None);
        }
        let mut text = Vec::new();
        self.open()?.read_to_end(&mut text)?;
        Ok((!text.contains(&0)).then_some(text))
    }

    /// What git calls these contents. It applies a binary patch only if they match.
    fn id(self, uses_sha256: bool) -> io::Result<String> {
        let algorithm = if uses_sha256 { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY };
        if matches!(self, Self::Absent) {
            return Ok("00".repeat(algorithm.output_len()));
        }
        let mut context = digest::Context::new(algorithm);
        context.update(format!("blob {}\0", self.len()).as_bytes());
        digest_all(&mut context, self.open()?)?;
        Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
    }

    fn len(self) -> u64 {
        match self {
            Self::Absent => 0,
            Self::Host { len, .. } | Self::Guest(_, &Blob { len, .. }) => len,
        }
    }

    fn version(self) -> Option<Version> {
        match self {
            Self::Absent => None,
            Self::Host { version, .. } | Self::Guest(_, &Blob { version, .. }) => Some(version),
        }
    }

    fn mode(self) -> Option<&'static str> {
        Some(match self.version()?.kind {
            Kind::File => "100644",
            Kind::Executable => "100755",
            Kind::Symlink => "120000",
        })
    }
}

fn write_file(path: &[u8], old: Side, new: Side, uses_sha256: bool, output: &mut dyn Write) -> io::Result<()> {
    let mode = old.mode().filter(|_| old.mode() == new.mode()).map(|mode| format!(" {mode}")).unwrap_or_default();
    let header = format!("{}index {}..{}{mode}\n", header(path, old, new), old.id(uses_sha256)?, new.id(uses_sha256)?);
    if let (Some(before), Some(after)) = (old.text()?, new.text()?) {
        let name = |side: Side, prefix| side.mode().map_or("/dev/null".into(), |_| quote(prefix, path));
        let (names, hunks) = (format!("--- {}\n+++ {}\n", name(old, "a/"), name(new, "b/")), hunks(&before, &after));
        if hunks.is_empty() {
            return output.write_all(header.as_bytes());
        } else if is_harmless(&hunks) {
            return [header.as_bytes(), names.as_bytes(), &hunks].iter().try_for_each(|part| output.write_all(part));
        }
        // One odd character must not hide a change from its reader. git skips these lines.
        (names + &printable(&hunks)).lines().try_for_each(|line| writeln!(output, "# {line}"))?;
    }
    write!(output, "{header}GIT binary patch\nliteral {}\n", new.len())?;
    write_base85(ZlibEncoder::new(new.open()?, Compression::fast()), output)
}

pub fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|&byte| byte == b'\n').collect()
}

pub fn diff_lines(old: &[&[u8]], new: &[&[u8]]) -> Vec<DiffOp> {
    similar::capture_diff_slices_deadline(Algorithm::Myers, old, new, Some(Instant::now() + SEARCH_TIME))
}

fn header(path: &[u8], old: Side, new: Side) -> String {
    let modes = match (old.mode(), new.mode()) {
        (None, Some(mode)) => format!("new file mode {mode}\n"),
        (Some(mode), None) => format!("deleted file mode {mode}\n"),
        (Some(old), Some(new)) if old != new => format!("old mode {old}\nnew mode {new}\n"),
        _ => String::new(),
    };
    format!("diff --git {} {}\n{modes}", quote("a/", path), quote("b/", path))
}

fn quote(prefix: &str, path: &[u8]) -> String {
    let mut name = String::from(prefix);
    for &byte in path {
        let _ = match byte {
            b'"' | b'\\' => write!(name, "\\{}", char::from(byte)),
            b' '..=b'~' => write!(name, "{}", char::from(byte)),
            _ => write!(name, "\\{byte:03o}"),
        };
    }
    if name.contains(['\\', ' ']) { format!("\"{name}\"") } else { name }
}

fn hunks(old: &[u8], new: &[u8]) -> Vec<u8> {
    let (old, new) = (lines(old), lines(new));
    let edits = diff_lines(&old, &new);
    let mut hunks = Vec::new();
    for group in similar::group_diff_ops(edits, CONTEXT) {
        let (mut lines, mut lens) = (Vec::new(), (0, 0));
        for (tag, from, to) in group.iter().map(DiffOp::as_tag_tuple) {
            lens = (lens.0 + from.len(), lens.1 + to.len());
            lines.extend(old[from].iter().map(|line| (if tag == DiffTag::Equal { b' ' } else { b'-' }, line)));
            lines.extend(new[to].iter().filter(|_| tag != DiffTag::Equal).map(|line| (b'+', line)));
        }
        // Only a hunk at the top of the file begins without context.
        let context = group.first().filter(|edit| edit.tag() == DiffTag::Equal);
        let starts = context.map_or((0, 0), |edit| (edit.old_range().start, edit.new_range().start));
        let range = |start: usize, len: usize| format!("{},{len}", start + usize::from(len > 0));
        hunks.extend(format!("@@ -{} +{} @@\n", range(starts.0, lens.0), range(starts.1, lens.1)).bytes());
        for (sign, line) in lines {
            hunks.push(sign);
            hunks.extend_from_slice(line);
            if !line.ends_with(b"\n") {
                hunks.extend(b"\n\\ No newline at end of file\n");
            }
        }
    }
    hunks
}

/// Windows' line ends and byte order mark do a terminal no harm.
fn is_harmless(hunks: &[u8]) -> bool {
    str::from_utf8(hunks).is_ok_and(|text| {
        let text = text.replace("\r\n", "\n").replace('\u{feff}', "");
        printable(text.as_bytes()) == text
    })
}

/// Lines of up to 52 bytes, each after a letter for its length, and then an empty one.
fn write_base85(mut data: impl Read, output: &mut dyn Write) -> io::Result<()> {
    const DIGITS: &[u8; 85] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
    let (mut data, mut bytes) = (io::BufReader::new(&mut data), Vec::new());
    while let len @ 1.. = data.by_ref().take(52).read_to_end(&mut bytes)? {
        bytes.resize(len.next_multiple_of(4), 0);
        let mut line = vec![DIGITS[9 + len]];
        for word in bytes.as_chunks().0.iter().copied().map(u32::from_be_bytes) {
            line.extend((0..5).rev().map(|place| DIGITS[(word / 85u32.pow(place) % 85) as usize]));
        }
        line.push(b'\n');
        output.write_all(&line)?;
        bytes.clear();
    }
    output.write_all(b"\n")
}
