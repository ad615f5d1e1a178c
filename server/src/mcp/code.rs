//! The tool that runs a cell of code.

use std::io::Write;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use cinderbox_sandbox::{Cell, CodeError, CodeEvent, CodeResult, Command, Result, Sandbox};
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use super::excerpt::Excerpt;
use super::files::{MAX_IMAGE, image_type};
use super::run::{Interest, describe_denials, time_limit};

const MAX_IMAGES: usize = 8;
/// How soon a cancelled call interrupts its code.
const CANCEL_CHECK: Duration = Duration::from_millis(100);
const TO_SEE_ALL: &str = "to see them, write them to a file";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunCode {
    code: String,
    /// python if not given; bash, or javascript and typescript where Node.js is installed
    language: Option<String>,
    /// Seconds until the code is interrupted; 60 if not given
    timeout: Option<f64>,
    /// Forget this language's variables and imports first
    #[serde(default)]
    restart: bool,
}

/// What a model can take of a cell's events, however many there are.
#[derive(Default)]
struct Shown {
    stdout: Excerpt,
    stderr: Excerpt,
    results: Excerpt,
    images: Vec<ContentBlock>,
    images_left_out: u64,
    error: Option<CodeError>,
}

impl RunCode {
    /// `limit` is the operator's, which no call can raise.
    pub fn perform(self, sandbox: &Sandbox, limit: Option<Duration>, interest: &Interest) -> Result<CallToolResult> {
        let (defaults, timeout) = (Command::default(), Some(time_limit(self.timeout, limit)?));
        interest.check()?;
        if self.restart {
            sandbox.interpreter(&defaults)?.restart_default_context(self.language.as_deref())?;
        }
        let cell = Cell { code: self.code, language: self.language, timeout, ..Cell::default() };
        let (began, mut shown) = (SystemTime::now(), Shown::default());
        let mut execution = sandbox.run_code(&defaults, &cell)?;
        loop {
            interest.check()?;
            match execution.next_within(CANCEL_CHECK)? {
                Some(CodeEvent::Ended) => break,
                Some(event) => shown.add(event),
                None => {}
            }
        }
        Ok(shown.into_result(describe_denials(&sandbox.denials_since(began).unwrap_or_default())))
    }
}

impl Shown {
    fn add(&mut self, event: CodeEvent) {
        match event {
            CodeEvent::Stdout(text) => drop(self.stdout.write_all(text.as_bytes())),
            CodeEvent::Stderr(text) => drop(self.stderr.write_all(text.as_bytes())),
            CodeEvent::Result(result) => self.add_result(*result),
            CodeEvent::Error(error) => self.error = Some(error),
            CodeEvent::Started(_) | CodeEvent::Ended => {}
        }
    }

    fn add_result(&mut self, CodeResult { text, markdown, html, latex, svg, png, jpeg, .. }: CodeResult) {
        // Such a text names the object's type, and the other forms have its contents.
        let is_opaque = text.as_ref().is_none_or(|text| text.starts_with('<') && text.ends_with('>'));
        if let Some(text) = markdown.or(html).or(latex).or(svg).filter(|_| is_opaque).or(text) {
            let _ = writeln!(self.results, "{text}");
        }
        let Some(encoded) = png.or(jpeg) else { return };
        // A damaged image would have the model's service refuse the whole conversation.
        let image = BASE64.decode(encoded.replace('\n', "")).unwrap_or_default();
        match image_type(&image).filter(|_| image.len() <= MAX_IMAGE && self.images.len() < MAX_IMAGES) {
            Some(kind) => self.images.push(ContentBlock::image(BASE64.encode(image), kind)),
            None => self.images_left_out += 1,
        }
    }

    fn into_result(self, network: String) -> CallToolResult {
        let mut error = Excerpt::default();
        let _ = match &self.error {
            Some(CodeError { name, value, traceback }) if traceback.is_empty() => write!(error, "{name}: {value}"),
            Some(CodeError { traceback, .. }) => error.write_all(traceback.as_bytes()),
            None => Ok(()),
        };
        let [stdout, stderr, results, error] =
            [self.stdout, self.stderr, self.results, error].map(|text| text.into_text(TO_SEE_ALL));
        let parts =
            [("stdout", stdout), ("stderr", stderr), ("result", results), ("error", error), ("network", network)];
        let texts =
            parts.into_iter().filter(|(_, text)| !text.is_empty()).map(|(name, text)| format!("{name}:\n{text}"));
        let mut blocks: Vec<_> = texts.map(ContentBlock::text).chain(self.images).collect();
        if self.images_left_out > 0 {
            let (count, size) = (self.images_left_out, MAX_IMAGE >> 20);
            let note =
                format!("[images left out: {count}. A call shows {MAX_IMAGES} PNG or JPEG, of up to {size} MiB each]");
            blocks.push(ContentBlock::text(note));
        }
        if blocks.is_empty() {
            blocks.push(ContentBlock::text("the code ran, and showed nothing"));
        }
        if self.error.is_some() { CallToolResult::error(blocks) } else { CallToolResult::success(blocks) }
    }
}
