//! What the extended headers before an entry say about it.

use std::str::FromStr;

use super::header::{Header, bad_field};
use crate::Result;
use crate::entry::{Status, Xattrs};

#[derive(Default)]
pub struct Extensions {
    pub path: Option<Vec<u8>>,
    pub target: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub xattrs: Xattrs,
    pub sparse: Sparse,
    uid: Option<u32>,
    gid: Option<u32>,
    time: Option<(i64, u32)>,
}

#[derive(Default)]
pub struct Sparse {
    pub name: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub major_version: u32,
    /// Offsets and lengths in turn.
    pub map: Vec<u64>,
}

impl Extensions {
    /// A record is `LENGTH KEY=VALUE\n`, where the length counts all of it and the value may hold any byte.
    pub fn add_records(&mut self, mut bytes: &[u8]) -> Result<()> {
        let invalid = || bad_field("PAX record");
        while bytes.first().is_some_and(|&byte| byte != 0) {
            let (digits, _) = split_once(bytes, b' ').ok_or_else(invalid)?;
            let record = bytes.split_off(..decimal(digits, "PAX record")?).ok_or_else(invalid)?;
            let pair = record.get(digits.len() + 1..).and_then(|rest| rest.strip_suffix(b"\n"));
            let (key, value) = pair.and_then(|pair| split_once(pair, b'=')).ok_or_else(invalid)?;
            // An empty value means that the record is not set.
            if !value.is_empty() {
                self.add(key, value)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        match key {
            b"path" => self.path = Some(value.to_vec()),
            b"linkpath" => self.target = Some(value.to_vec()),
            b"size" => self.size = Some(decimal(value, "size")?),
            b"uid" => self.uid = Some(decimal(value, "owner")?),
            b"gid" => self.gid = Some(decimal(value, "group")?),
            b"mtime" => self.time = Some(time(value).ok_or_else(|| bad_field("time"))?),
            b"GNU.sparse.name" => self.sparse.name = Some(value.to_vec()),
            b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse.size = Some(decimal(value, "size")?),
            b"GNU.sparse.major" => self.sparse.major_version = decimal(value, "sparse format")?,
            b"GNU.sparse.map" | b"GNU.sparse.offset" | b"GNU.sparse.numbytes" => {
                for number in value.split(|&byte| byte == b',') {
                    self.sparse.map.push(decimal(number, "sparse map")?);
                }
            }
            _ => self.xattrs.extend(key.strip_prefix(b"SCHILY.xattr.").map(|name| (name.to_vec(), value.to_vec()))),
        }
        Ok(())
    }

    pub fn status(&self, header: &Header) -> Result<Status> {
        let (seconds, nanoseconds) = self.time.map_or_else(|| header.seconds().map(|seconds| (seconds, 0)), Ok)?;
        // The largest id means "leave as it is" to `chown`, and overlayfs cannot copy up a file that has it.
        let id = |id: u32| if id == u32::MAX { 0 } else { id };
        let uid = id(self.uid.map_or_else(|| header.uid(), Ok)?);
        let gid = id(self.gid.map_or_else(|| header.gid(), Ok)?);
        Ok(Status { permissions: header.permissions()?, uid, gid, seconds, nanoseconds })
    }
}

pub fn decimal<T: FromStr>(digits: &[u8], what: &str) -> Result<T> {
    str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok()).ok_or_else(|| bad_field(what))
}

/// Seconds, and nanoseconds that count forwards even before 1970.
fn time(text: &[u8]) -> Option<(i64, u32)> {
    let (whole, fraction) = split_once(text, b'.').unwrap_or((text, b""));
    let seconds: i64 = decimal(whole, "time").ok()?;
    let mut digits = fraction.iter().chain(std::iter::repeat(&b'0')).take(9);
    let nanoseconds = digits.try_fold(0, |value, &byte| Some(value * 10 + char::from(byte).to_digit(10)?))?;
    match whole.starts_with(b"-") && nanoseconds > 0 {
        true => Some((seconds.checked_sub(1)?, 1_000_000_000 - nanoseconds)),
        false => Some((seconds, nanoseconds)),
    }
}

fn split_once(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}
