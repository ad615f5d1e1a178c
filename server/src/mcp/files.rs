//! The tools that read, write and list files.

use std::io::{self, Read as _, Write as _};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use cinderbox_sandbox::{Error, FileInfo, FileKind, Result, Sandbox, printable};
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use super::excerpt::{Excerpt, whole_characters};
use super::invalid;
use super::run::Interest;

/// How many bytes one read returns. A multiple of three, so that pieces in base64 can be joined.
const PIECE: usize = 48 << 10;
/// What the models' services commonly accept.
const MAX_IMAGE: usize = 3 << 20;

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
        let mut file = sandbox.files(None).create(resolve(sandbox, &self.path))?;
        file.write_all(&bytes).map_err(|error| transfer_error("write", error))?;
        Ok(format!("wrote {} bytes to {}", bytes.len(), shown(&file.finish()?.path)))
    }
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

fn image_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x89, b'P', b'N', b'G', b'\r', b'\n', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        _ => None,
    }
}
