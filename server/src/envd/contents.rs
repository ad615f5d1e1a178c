//! `/files`: the contents of files, streamed both ways. A thread is used only while the guest is waited for.

use std::io::{self, Read, Write};
use std::path::PathBuf;

use cinderbox_sandbox::{Error, FileReader, FileWriter, Files};
use flate2::write::MultiGzDecoder;
use hyper::body::Body as _;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};
use hyper::{StatusCode, Uri};
use serde::Serialize;
use tokio::sync::OwnedSemaphorePermit;

use super::entries::name_of;
use super::metadata::{self, Metadata};
use super::multipart::{Parser, Piece};
use super::stream::{self, Step};
use super::{Caller, failure};
use crate::http::{self, Failure, Reply, Request, Result};
use crate::request_body::RequestBody;

const PIECE: usize = 256 << 10;
const MAX_FILES: usize = 10_000;
const MAX_PATH: usize = 4096;
const RAW_TYPE: &str = "application/octet-stream";

pub async fn download(caller: &Caller, uri: &Uri) -> Result<Reply> {
    let path = http::query(uri, "path").ok_or_else(no_path)?;
    let (files, place) = (caller.files(), caller.state().transfers.enter().await);
    let begin = move || {
        let reader = files.open(path).map_err(failure)?;
        Download { reader, ahead: None, _place: place }.read().map_err(of_guest)
    };
    let body = match http::blocking(begin).await? {
        (whole, None) => http::full(whole),
        (first, Some(download)) => stream::unfold(Download { ahead: Some(first), ..download }, Download::step),
    };
    Ok(http::reply(StatusCode::OK, RAW_TYPE, body))
}

struct Download {
    reader: FileReader,
    /// The first piece, which is read before the status is sent.
    ahead: Option<Vec<u8>>,
    _place: OwnedSemaphorePermit,
}

impl Download {
    async fn step(mut self) -> Step<Self> {
        match self.ahead.take() {
            Some(piece) => Ok((piece, Some(self))),
            None => http::blocking(|| self.read()).await,
        }
    }

    /// Reads only a few times, so that a guest that trickles cannot keep the thread.
    fn read(mut self) -> Step<Self> {
        let (mut piece, mut len) = (vec![0; PIECE], 0);
        for _ in 0..4 {
            match self.reader.read(&mut piece[len..][..PIECE / 4])? {
                0 => return Ok((piece[..len].into(), None)),
                more => len += more,
            }
        }
        piece.truncate(len);
        Ok((piece, Some(self)))
    }
}

pub async fn upload(caller: &Caller, request: Request) -> Result<Reply> {
    let upload = Upload::new(caller, &request);
    let mut body = request.into_body();
    let outcome = async { receive(upload?, caller.state().transfers.enter().await, &mut body).await }.await;
    if outcome.as_ref().is_err_and(|failure| failure.status != StatusCode::REQUEST_TIMEOUT) {
        // The SDKs read no reply until they have sent everything.
        let discard = async { while let Ok(Some(_)) = http::next_chunk(&mut body).await {} };
        let _ = tokio::time::timeout(http::BODY_TIMEOUT, discard).await;
    }
    outcome.map(|store| http::json(StatusCode::OK, &store.describe()))
}

async fn receive(mut upload: Upload, mut place: OwnedSemaphorePermit, body: &mut RequestBody) -> Result<Store> {
    loop {
        let chunk = http::next_chunk(body).await?;
        let is_last = chunk.is_none() || body.is_end_stream();
        let chunk = chunk.unwrap_or_default();
        if is_last {
            return http::blocking(move || (upload.feed(&chunk).and_then(|()| upload.finish()), place).0).await;
        }
        (upload, place) = http::blocking(move || upload.feed(&chunk).map(|()| (upload, place))).await?;
    }
}

/// The stages through which a body goes.
struct Upload {
    gzip: Option<Box<MultiGzDecoder<Vec<u8>>>>,
    form: Option<Parser>,
    store: Store,
}

struct Store {
    files: Files,
    /// The path in the query, which comes before the name of a part.
    path: Option<String>,
    /// A signed URL opens only that path.
    is_one_file: bool,
    /// Every file of the upload gets it.
    metadata: Metadata,
    current: Option<FileWriter>,
    written: Vec<PathBuf>,
}

#[derive(Serialize)]
struct Written<'a> {
    name: String,
    path: String,
    r#type: &'static str,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: &'a Metadata,
}

impl Upload {
    fn new(caller: &Caller, request: &Request) -> Result<Self> {
        let (headers, path) = (request.headers(), http::query(request.uri(), "path"));
        let metadata = metadata::of_upload(headers)?;
        let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let gzip = match text(CONTENT_ENCODING) {
            None | Some("identity") => None,
            Some("gzip") => Some(Box::new(MultiGzDecoder::new(Vec::new()))),
            Some(other) => return Err(Failure::unsupported(format_args!("the content encoding {other}"))),
        };
        let content_type = text(CONTENT_TYPE).unwrap_or(RAW_TYPE);
        let form = match content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase().as_str() {
            "multipart/form-data" => Some(Parser::new(content_type)?),
            RAW_TYPE => None,
            other => return Err(Failure::unsupported(format_args!("an upload of the type {other}"))),
        };
        let is_one_file = request.extensions().get::<crate::signed::OneFile>().is_some();
        Ok(Self {
            gzip,
            form,
            store: Store { files: caller.files(), path, is_one_file, metadata, current: None, written: Vec::new() },
        })
    }

    fn feed(&mut self, mut bytes: &[u8]) -> Result<()> {
        while let Some(gzip) = self.gzip.as_mut().filter(|_| !bytes.is_empty()) {
            // One write unpacks a bounded amount.
            let len = gzip.write(bytes).map_err(bad_gzip)?;
            let plain = std::mem::take(gzip.get_mut());
            if len == 0 && plain.is_empty() {
                return Err(bad_gzip(io::ErrorKind::InvalidData.into()));
            }
            bytes = &bytes[len..];
            self.feed_plain(&plain)?;
        }
        self.feed_plain(bytes)
    }

    fn feed_plain(&mut self, bytes: &[u8]) -> Result<()> {
        match &mut self.form {
            Some(form) => form.feed(bytes, |piece| self.store.take(piece)),
            None => self.store.take(Piece::Data(bytes)),
        }
    }

    fn finish(mut self) -> Result<Store> {
        if let Some(gzip) = self.gzip.take() {
            self.feed_plain(&gzip.finish().map_err(bad_gzip)?)?;
        }
        match &self.form {
            Some(form) => form.finish()?,
            None => self.store.take(Piece::End)?,
        }
        Ok(self.store)
    }
}

impl Store {
    /// A raw body has no `Begin`.
    fn take(&mut self, piece: Piece) -> Result<()> {
        let mut writer = match (self.current.take(), &piece) {
            (Some(writer), _) => writer,
            (None, Piece::Begin(name)) => self.create(name.clone())?,
            (None, _) => self.create(None)?,
        };
        match piece {
            Piece::Begin(_) => {}
            Piece::Data(bytes) => writer.write_all(bytes).map_err(of_guest)?,
            Piece::End => {
                let path = writer.finish().map_err(failure)?.path;
                if path.as_os_str().len() > MAX_PATH {
                    return Err(Failure::new(StatusCode::BAD_GATEWAY, "the guest answered with an impossible path"));
                }
                self.written.push(path);
                return Ok(());
            }
        }
        self.current = Some(writer);
        Ok(())
    }

    fn create(&mut self, name: Option<String>) -> Result<FileWriter> {
        if self.is_one_file && !self.written.is_empty() {
            return Err(Failure::new(
                StatusCode::FORBIDDEN,
                "the URL is signed for one file; only the first was written",
            ));
        }
        if self.written.len() == MAX_FILES {
            return Err(Failure::invalid(format!("the request has over {MAX_FILES} files; divide it")));
        }
        let path = self.path.take().or(name).ok_or_else(no_path)?;
        self.files.create_with_metadata(path, &self.metadata).map_err(failure)
    }

    fn describe(&self) -> Vec<Written<'_>> {
        let describe = |path: &PathBuf| Written {
            name: name_of(path),
            path: path.to_string_lossy().into(),
            r#type: "file",
            metadata: &self.metadata,
        };
        self.written.iter().map(describe).collect()
    }
}

fn no_path() -> Failure {
    Failure::invalid("the request names no file; add ?path=")
}

fn bad_gzip(error: io::Error) -> Failure {
    Failure::invalid(format!("the body is not whole gzip: {error}"))
}

fn of_guest(error: io::Error) -> Failure {
    error.downcast::<Error>().map_or_else(|error| Failure::new(StatusCode::BAD_GATEWAY, error), failure)
}
