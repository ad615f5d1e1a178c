//! Java's two formats for `cacerts`: JKS with the usual password, and PKCS #12 (RFC 7292) with none.
//!
//! Each function returns None if there is nothing to change, or if the file is of another kind.

use super::find;

const ALIAS: &str = "cinderbox";

pub fn add(keystore: &[u8], certificate: &[u8]) -> Option<Vec<u8>> {
    find(keystore, certificate).is_none().then(|| rewrite(keystore, certificate, true))?
}

pub fn remove(keystore: &[u8], certificate: &[u8]) -> Option<Vec<u8>> {
    find(keystore, certificate).and_then(|_| rewrite(keystore, certificate, false))
}

fn rewrite(keystore: &[u8], certificate: &[u8], is_wanted: bool) -> Option<Vec<u8>> {
    jks(keystore, certificate, is_wanted).or_else(|| pkcs12(keystore, certificate, is_wanted))
}

fn jks(keystore: &[u8], certificate: &[u8], is_wanted: bool) -> Option<Vec<u8>> {
    const MAGIC_AND_VERSION: &[u8] = b"\xfe\xed\xfe\xed\0\0\0\x02";
    const TRUSTED_CERTIFICATE: [u8; 4] = [0, 0, 0, 2];
    let (signed, digest) = keystore.split_last_chunk()?;
    let mut rest = signed.strip_prefix(MAGIC_AND_VERSION)?.get(4..).filter(|_| jks_digest(signed) == *digest)?;
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let start = rest;
        rest.split_off(..4).filter(|tag| *tag == TRUSTED_CERTIFICATE)?;
        let _alias = take_counted(&mut rest, 2)?;
        let _date = rest.split_off(..8)?;
        let _type = take_counted(&mut rest, 2)?;
        if take_counted(&mut rest, 4)? != certificate {
            entries.push(start[..start.len() - rest.len()].to_vec());
        }
    }
    let counted = |bytes: &[u8], width: usize| [&bytes.len().to_be_bytes()[8 - width..], bytes].concat();
    let (alias, kind) = (counted(ALIAS.as_bytes(), 2), counted(b"X.509", 2));
    entries.extend(
        is_wanted.then(|| [&TRUSTED_CERTIFICATE[..], &alias, &[0; 8], &kind, &counted(certificate, 4)].concat()),
    );
    let signed = [MAGIC_AND_VERSION, &u32::try_from(entries.len()).ok()?.to_be_bytes(), &entries.concat()].concat();
    Some([&signed[..], &jks_digest(&signed)].concat())
}

/// The format fixes the phrase.
fn jks_digest(signed: &[u8]) -> [u8; 20] {
    let mut hash = sha1_smol::Sha1::from([&utf16("changeit")[..], b"Mighty Aphrodite"].concat());
    hash.update(signed);
    hash.digest().bytes()
}

const INTEGER_3: &[u8] = b"\x02\x01\x03";
const OCTETS: u8 = 0x04;
const BMP_STRING: u8 = 0x1e;
const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;
const EXPLICIT: u8 = 0xa0;
// Object identifiers.
const DATA: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01";
const CERTIFICATE_BAG: &[u8] = b"\x06\x0b\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x03";
const X509: &[u8] = b"\x06\x0a\x2a\x86\x48\x86\xf7\x0d\x01\x09\x16\x01";
const FRIENDLY_NAME: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x09\x14";
/// 2.16.840.1.113894.746875.1.1, without which Java takes a certificate for no trust anchor.
const TRUSTED_USAGE: &[u8] = b"\x06\x0c\x60\x86\x48\x01\x86\xf9\x66\xad\xca\x7b\x01\x01";
const ANY_USAGE: &[u8] = b"\x06\x04\x55\x1d\x25\0";

fn pkcs12(keystore: &[u8], certificate: &[u8], is_wanted: bool) -> Option<Vec<u8>> {
    let safes = open_data(only(SEQUENCE, keystore)?.strip_prefix(INTEGER_3)?)?;
    let (mut rest, mut bags) = (open_data(safes)?, Vec::new());
    while !rest.is_empty() {
        let bag = take(SEQUENCE, &mut rest)?;
        if find(bag, certificate).is_none() {
            bags.extend(der(SEQUENCE, &[bag]));
        }
    }
    if is_wanted {
        let name = der(SEQUENCE, &[FRIENDLY_NAME, &der(SET, &[&der(BMP_STRING, &[&utf16(ALIAS)])])]);
        let usage = der(SEQUENCE, &[TRUSTED_USAGE, &der(SET, &[ANY_USAGE])]);
        let value = der(EXPLICIT, &[&typed(X509, certificate)]);
        bags.extend(der(SEQUENCE, &[CERTIFICATE_BAG, &value, &der(SET, &[&usage, &name])]));
    }
    let data = |items: &[u8]| typed(DATA, &der(SEQUENCE, &[items]));
    Some(der(SEQUENCE, &[INTEGER_3, &data(&data(&bags))]))
}

/// The items of the sequence in a `ContentInfo` that is not encrypted, and after which nothing follows.
fn open_data(bytes: &[u8]) -> Option<&[u8]> {
    only(SEQUENCE, only(OCTETS, only(EXPLICIT, only(SEQUENCE, bytes)?.strip_prefix(DATA)?)?)?)
}

fn typed(kind: &[u8], bytes: &[u8]) -> Vec<u8> {
    der(SEQUENCE, &[kind, &der(EXPLICIT, &[&der(OCTETS, &[bytes])])])
}

fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let head = match content.len().to_be_bytes() {
        [.., 0, 0, len @ ..0x80] => vec![tag, len],
        [.., 0, 0, len] => vec![tag, 0x81, len],
        [.., 0, high, low] => vec![tag, 0x82, high, low],
        [.., highest, high, low] => vec![tag, 0x83, highest, high, low],
    };
    [head, content].concat()
}

fn only(tag: u8, mut bytes: &[u8]) -> Option<&[u8]> {
    take(tag, &mut bytes).filter(|_| bytes.is_empty())
}

/// Takes one DER value, and returns its content.
fn take<'a>(tag: u8, bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    match *bytes.split_off(..2)?.strip_prefix(&[tag])? {
        [len @ ..=0x7f] => bytes.split_off(..usize::from(len)),
        [width @ 0x81..=0x84] => take_counted(bytes, usize::from(width & 0x7f)),
        _ => None,
    }
}

fn take_counted<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let len = bytes.split_off(..width)?.iter().fold(0, |len, byte| len << 8 | usize::from(*byte));
    bytes.split_off(..len)
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removal_undoes_an_addition_and_a_damaged_keystore_is_left_alone() {
        let signed = b"\xfe\xed\xfe\xed\0\0\0\x02\0\0\0\0";
        let data = |items: &[u8]| typed(DATA, &der(SEQUENCE, &[items]));
        for empty in [[&signed[..], &jks_digest(signed)].concat(), der(SEQUENCE, &[INTEGER_3, &data(&data(b""))])] {
            let theirs = add(&empty, &[7; 70_000]).unwrap();
            let both = add(&theirs, b"ours").unwrap();
            assert_eq!((add(&both, b"ours"), remove(&theirs, b"ours")), (None, None));
            assert_eq!(remove(&both, b"ours").unwrap(), theirs);
            let small = add(&empty, b"theirs").unwrap();
            assert!((0..small.len()).all(|len| add(&small[..len], b"ours").is_none()));
            assert_eq!(add(&[&small[..], b"a MAC"].concat(), b"ours"), None);
        }
    }
}
