//! Divides `multipart/form-data` into files as it arrives, and keeps no more of it than a part's headers.

use crate::http::{Failure, Result};

const MAX_HEADERS: usize = 16 << 10;

#[derive(Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    /// With the file's name, which may be a whole path.
    Begin(Option<String>),
    Data(&'a [u8]),
    End,
}

pub struct Parser {
    /// A line break, two hyphens and the boundary.
    delimiter: Vec<u8>,
    pending: Vec<u8>,
    place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// In the preamble, or in a part that is no file.
    Skipping,
    Headers,
    File,
    Done,
}

impl Parser {
    pub fn new(content_type: &str) -> Result<Self> {
        let boundary = parameter(content_type, "boundary").filter(|boundary| (1..=200).contains(&boundary.len()));
        let boundary = boundary.ok_or_else(|| Failure::invalid("the multipart content type has no valid boundary"))?;
        // The first delimiter needs no line break of its own.
        Ok(Self { delimiter: format!("\r\n--{boundary}").into(), pending: b"\r\n".into(), place: Place::Skipping })
    }

    pub fn feed(&mut self, bytes: &[u8], mut receive: impl FnMut(Piece) -> Result<()>) -> Result<()> {
        self.pending.extend_from_slice(bytes);
        let mut rest = self.pending.as_slice();
        loop {
            match self.place {
                Place::Done => break rest = &[],
                Place::Headers if rest.starts_with(b"--") => self.place = Place::Done,
                Place::Headers => {
                    let Some(end) = find(&rest[..rest.len().min(MAX_HEADERS)], b"\r\n\r\n") else {
                        if rest.len() >= MAX_HEADERS {
                            return Err(Failure::invalid("the headers of a part are over 16 KiB"));
                        }
                        break;
                    };
                    let headers = String::from_utf8_lossy(&rest[..end]);
                    let mut fields = headers.split("\r\n").filter_map(|line| line.split_once(':'));
                    let disposition = fields.find(|(name, _)| name.eq_ignore_ascii_case("content-disposition"));
                    let disposition = disposition.map_or("", |(_, value)| value);
                    (rest, self.place) = (&rest[end + 4..], Place::Skipping);
                    if parameter(disposition, "name").as_deref() == Some("file") {
                        receive(Piece::Begin(parameter(disposition, "filename")))?;
                        self.place = Place::File;
                    }
                }
                Place::Skipping | Place::File => {
                    let (found, is_file) = (find(rest, &self.delimiter), self.place == Place::File);
                    // The last bytes may turn out to begin a delimiter.
                    let len = found.unwrap_or(rest.len().saturating_sub(self.delimiter.len()));
                    if is_file && len > 0 {
                        receive(Piece::Data(&rest[..len]))?;
                    }
                    rest = &rest[len..];
                    if found.is_none() {
                        break;
                    } else if is_file {
                        receive(Piece::End)?;
                    }
                    (rest, self.place) = (&rest[self.delimiter.len()..], Place::Headers);
                }
            }
        }
        self.pending = rest.to_vec();
        Ok(())
    }

    pub fn finish(&self) -> Result<()> {
        if self.place == Place::Done { Ok(()) } else { Err(Failure::invalid("the multipart body is cut short")) }
    }
}

/// For fuzzers: the name and the contents of each file in a body that arrives in `chunks`, unless it is refused.
pub fn files_in(content_type: &str, chunks: &[&[u8]]) -> Option<Vec<(Option<String>, Vec<u8>)>> {
    let (mut parser, mut files) = (Parser::new(content_type).ok()?, Vec::new());
    for chunk in chunks {
        let receive = |piece: Piece| {
            match (piece, files.last_mut()) {
                (Piece::Begin(name), _) => files.push((name, Vec::new())),
                (Piece::Data(bytes), Some((_, contents))) => contents.extend(bytes),
                _ => {}
            }
            Ok(())
        };
        parser.feed(chunk, receive).ok()?;
    }
    parser.finish().ok().map(|()| files)
}

fn find(bytes: &[u8], wanted: &[u8]) -> Option<usize> {
    memchr::memmem::find(bytes, wanted)
}

/// A parameter of a header such as `form-data; name="file"`. Python doubles a backslash and JavaScript does not;
/// both write quotes and line breaks with a percent sign, and neither escapes that sign itself.
fn parameter(header: &str, wanted: &str) -> Option<String> {
    let mut rest = header;
    loop {
        let (name, after) = rest.split_once(';')?.1.split_once('=')?;
        let value;
        (value, rest) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_at(after.find(';').unwrap_or(after.len())),
        };
        if name.trim().eq_ignore_ascii_case(wanted) {
            let escapes = [("\\\\", "\\"), ("%22", "\""), ("%0A", "\n"), ("%0D", "\r"), ("%09", "\t")];
            return Some(escapes.iter().fold(value.into(), |value: String, (from, to)| value.replace(from, to)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BODY: &str = "preamble\r\n--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"/a; b/é\"\r\n\
        Content-Type: text/plain\r\n\r\none\r\n--\r\n-b\r\n\
        \r\n--b\r\ncontent-disposition: form-data; name=other\r\n\r\nskipped\
        \r\n--b\r\ncontent-disposition: form-data; filename=\"%22q\\\\%20\"; name=file\r\n\r\n\
        \r\n--b--\r\nepilogue";

    /// Each file as `<name>contents.`
    fn parse(body: &str, chunk_len: usize) -> Result<String> {
        let (mut parser, mut seen) = (Parser::new("multipart/form-data; charset=utf-8; boundary=\"b\"")?, Vec::new());
        for chunk in body.as_bytes().chunks(chunk_len) {
            parser.feed(chunk, |piece| {
                match piece {
                    Piece::Begin(name) => seen.extend(format!("<{}>", name.unwrap()).bytes()),
                    Piece::Data(bytes) => seen.extend(bytes),
                    Piece::End => seen.push(b'.'),
                }
                Ok(())
            })?;
            assert!(parser.pending.len() < MAX_HEADERS);
        }
        parser.finish().map(|()| String::from_utf8(seen).unwrap())
    }

    #[test]
    fn files_are_the_same_however_the_body_is_divided() {
        for len in 1..=BODY.len() {
            assert_eq!(parse(BODY, len).unwrap(), "</a; b/é>one\r\n--\r\n-b\r\n.<\"q\\%20>.", "in chunks of {len}");
        }
    }

    #[test]
    fn a_body_that_is_cut_anywhere_is_refused() {
        for len in (0..BODY.find("--b--").unwrap() + 5).filter(|&len| BODY.is_char_boundary(len)) {
            assert!(parse(&BODY[..len], 7).is_err(), "cut at {len}");
        }
    }

    #[test]
    fn endless_headers_and_a_missing_boundary_are_refused() {
        assert!(parse(&format!("--b\r\n{}", "x".repeat(1 << 20)), 100).unwrap_err().message.contains("16 KiB"));
        assert!(Parser::new("multipart/form-data").is_err());
    }
}
