//! Tells whether a source of ADD is a tar archive, by its bytes alone.

use std::io::{self, BufReader, Cursor, Read};

const RECORD: u64 = 512;

/// The tar stream in `file`, if it is one, plain or compressed.
pub fn open<'a>(file: Box<dyn Read + 'a>) -> Option<Box<dyn Read + 'a>> {
    let (head, whole) = peek(file).ok()?;
    if is_tar_header(&head) {
        return Some(whole);
    }
    let whole = BufReader::with_capacity(64 << 10, whole);
    let plain: Box<dyn Read> = match head[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(whole).ok()?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(lzma_rust2::XzReader::new(whole, true)),
        [b'B', b'Z', b'h', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(whole)),
        _ => return None,
    };
    peek(plain).ok().filter(|(head, _)| is_tar_header(head)).map(|(_, whole)| whole)
}

/// The first record, and the whole stream.
fn peek<'a>(mut stream: Box<dyn Read + 'a>) -> io::Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let mut head = Vec::new();
    stream.by_ref().take(RECORD).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(stream))))
}

/// The oldest format has no magic number, but all have a checksum.
fn is_tar_header(head: &[u8]) -> bool {
    if head.len() as u64 != RECORD {
        return false;
    }
    let stated = tar::Header::from_byte_slice(head);
    let mut computed = stated.clone();
    computed.set_cksum();
    stated.cksum().is_ok_and(|sum| computed.cksum().is_ok_and(|computed| computed == sum))
}
