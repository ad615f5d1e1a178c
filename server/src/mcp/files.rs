//! The tools that read, write, edit and list files.

use std::io::{self, Read as _, Write as _};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use cinderbox_sandbox::{Error, FileInfo, FileKind, Result, Sandbox, printable};
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use super::excerpt::{Excerpt, whole_characters};
use super::invalid;
use super::run::Interest;
use crate::lock;

/// How many bytes one read returns. A multiple of three, so that pieces in base64 can be joined.
const PIECE: usize = 48 << 10;
/// What the models' services commonly accept.
pub const MAX_IMAGE: usize = 3 << 20;
const MAX_EDITED: u64 = 16 << 20;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum Encoding {
    #[default]
    Text,
    Base64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    path: String,
    /// The byte to start at
    offset: Option<u64>,
    /// base64 gives the exact bytes of any file
    #[serde(default)]
    encoding: Encoding,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Write {
    path: String,
    content: String,
    /// How the content is given; base64 is for binary files
    #[serde(default)]
    encoding: Encoding,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    path: String,
    /// The exact text to replace, with its indentation
    old_text: String,
    new_text: String,
    /// Replace it wherever it is
    #[serde(default)]
    replace_all: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct List {
    /// The folder; the working folder if not given
    path: Option<String>,
    /// How many levels to list; 1 if not given
    depth: Option<std::num::NonZeroU32>,
}

impl Read {
    pub fn perform(&self, sandbox: &Sandbox, interest: &Interest) -> Result<CallToolResult> {
        let (files, path, offset) = (sandbox.files(None), resolve(sandbox, &self.path), self.offset.unwrap_or(0));
        // One byte more shows whether the file goes on.
        let read = |offset: u64, len: usize| -> Result<Vec<u8>> {
            let (mut file, mut bytes) = (files.open_range(&path, offset, len as u64 + 1)?, Vec::new());
            interest.check()?;
            file.read_to_end(&mut bytes).map_err(|error| transfer_error("read", error))?;
            Ok(bytes)
        };
        let bytes = read(offset, PIECE)?;
        if bytes.is_empty() && offset > 0 && read(offset - 1, 0)?.is_empty() {
            // The kernel's own files have a size of 0, whatever they hold.
            let size = files.info(&path)?.size;
            let size = if size > 0 { format!("only {size}") } else { format!("fewer than {offset}") };
            return Err(invalid(format!("the file has {size} bytes"), "give a smaller offset"));
        }
        if let (Some(kind), 0, Encoding::Text) = (image_type(&bytes), offset, self.encoding) {
            let image = read(0, MAX_IMAGE)?;
            if image.len() <= MAX_IMAGE {
                return Ok(CallToolResult::success(vec![ContentBlock::image(BASE64.encode(image), kind)]));
            }
        }

        let mut piece = &bytes[..bytes.len().min(PIECE)];
        let mut texts = Vec::new();
        if self.encoding == Encoding::Base64 {
            texts.push(BASE64.encode(piece));
        } else if piece.contains(&0) {
            let remedy = "read it with the encoding base64, or with a command such as od or iconv";
            return Err(invalid("the file is binary, or text in UTF-16", remedy));
        } else {
            if bytes.len() > PIECE {
                piece = whole_characters(piece);
            }
            texts.push(String::from_utf8_lossy(piece).into());
            if str::from_utf8(piece).is_err() {
                texts.push("[bytes that are not UTF-8 are shown as \u{fffd}; the encoding base64 is exact]".into());
            }
        }
        if piece.len() < bytes.len() {
            texts.push(format!("[the file was cut here; read on with the offset {}]", offset + piece.len() as u64));
        }
        Ok(CallToolResult::success(texts.into_iter().map(ContentBlock::text).collect()))
    }
}

impl Write {
    pub fn perform(self, sandbox: &Sandbox) -> Result<String> {
        let bytes = match self.encoding {
            Encoding::Text => self.content.into_bytes(),
            Encoding::Base64 => BASE64
                .decode(self.content.split_ascii_whitespace().collect::<String>())
                .map_err(|error| invalid(format!("the content is not base64: {error}"), "the file is unchanged"))?,
        };
        Ok(format!("wrote {} bytes to {}", bytes.len(), write(sandbox, &self.path, &bytes)?))
    }
}

impl Edit {
    pub fn perform(&self, sandbox: &Sandbox) -> Result<String> {
        // A model may send several edits of one file at once.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = lock(&TURN);
        let mut bytes = Vec::new();
        let mut file = sandbox.files(None).open_range(resolve(sandbox, &self.path), 0, MAX_EDITED + 1)?;
        file.read_to_end(&mut bytes).map_err(|error| transfer_error("read", error))?;
        let (edited, count) = self.replace(&bytes)?;
        let places = if count == 1 { "1 place".into() } else { format!("{count} places") };
        Ok(format!("changed {places} in {}", write(sandbox, &self.path, &edited)?))
    }

    /// All other bytes stay as they are, whatever their encoding.
    fn replace(&self, bytes: &[u8]) -> Result<(Vec<u8>, usize)> {
        let too_large =
            || invalid("the file is over 16 MiB, or would become so", "change it with a command such as sed");
        if self.old_text.is_empty() {
            return Err(invalid("`old_text` is empty", "to create or replace a whole file, call `write_file`"));
        }
        let has = |text: &str| memchr::memmem::find(bytes, text.as_bytes()).is_some();
        // A model writes line feeds, also for a file that has Windows' line ends.
        let with_crlf = |text: &str| text.replace("\r\n", "\n").replace('\n', "\r\n");
        let (old, new) = match has("\r\n") && has(&with_crlf(&self.old_text)) {
            true => (with_crlf(&self.old_text), with_crlf(&self.new_text)),
            false => (self.old_text.clone(), self.new_text.clone()),
        };
        let places: Vec<_> = memchr::memmem::find_iter(bytes, &old).collect();
        match places.len() {
            count if (bytes.len() + count * new.len().saturating_sub(old.len())) as u64 > MAX_EDITED => {
                return Err(too_large());
            }
            0 => return Err(invalid("`old_text` is not in the file", "read the file, and copy the text exactly")),
            count @ 2.. if !self.replace_all => {
                let remedy = "give more of the text around it, or set `replace_all`";
                return Err(invalid(format!("`old_text` is in the file {count} times"), remedy));
            }
            _ => {}
        }
        let (mut edited, mut copied) = (Vec::new(), 0);
        for &place in &places {
            edited.extend([&bytes[copied..place], new.as_bytes()].concat());
            copied = place + old.len();
        }
        edited.extend(&bytes[copied..]);
        Ok((edited, places.len()))
    }
}

/// Returns the file's path, safe to print.
fn write(sandbox: &Sandbox, path: &str, bytes: &[u8]) -> Result<String> {
    let mut file = sandbox.files(None).create(resolve(sandbox, path))?;
    file.write_all(bytes).map_err(|error| transfer_error("write", error))?;
    Ok(shown(&file.finish()?.path))
}

impl List {
    pub fn perform(&self, sandbox: &Sandbox) -> Result<String> {
        let (files, path) = (sandbox.files(None), resolve(sandbox, self.path.as_deref().unwrap_or(".")));
        let (folder, mut listing) = (files.info(&path)?.path, Excerpt::default());
        let _ = writeln!(listing, "{}:", shown(&folder));
        for FileInfo { path, kind, size, link_target, .. } in files.list(&path, self.depth.map_or(1, u32::from))? {
            let name = shown(path.strip_prefix(&folder).unwrap_or(&path));
            let _ = match (link_target, kind) {
                (Some(target), _) => writeln!(listing, "{name} -> {}", shown(&target)),
                (None, FileKind::Folder) => writeln!(listing, "{name}/"),
                (None, FileKind::File) => writeln!(listing, "{name} ({size} bytes)"),
                (None, FileKind::Other) => writeln!(listing, "{name} (special)"),
            };
        }
        Ok(listing.into_text("to see them, list a smaller folder or fewer levels"))
    }
}

/// A path means to the file tools what it means to a command.
fn resolve(sandbox: &Sandbox, path: &str) -> PathBuf {
    if Path::new(path).starts_with("~") { path.into() } else { sandbox.workdir().join(path) }
}

fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_bytes()).replace('\n', "\\n")
}

fn transfer_error(action: &str, error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| Error::io(format_args!("{action} the file"), &error))
}

pub fn image_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x89, b'P', b'N', b'G', b'\r', b'\n', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        _ => None,
    }
}
