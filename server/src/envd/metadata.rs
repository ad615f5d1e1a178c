//! The metadata of an upload, which comes in its headers.

use std::collections::BTreeMap;

use hyper::HeaderMap;

use crate::http::{Failure, Result};

const HEADER_PREFIX: &str = "x-metadata-";
/// The length of `user.e2b.`, which each key has before it in the guest.
const KEY_PREFIX_LEN: usize = 9;
/// The longest name of an extended attribute is 255 bytes.
const MAX_KEY: usize = 255 - KEY_PREFIX_LEN;
const MAX_SIZE: usize = 4096;

pub type Metadata = BTreeMap<String, String>;

/// Keys are in lower case. Of a header that is repeated, the first value counts.
pub fn of_upload(headers: &HeaderMap) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    for name in headers.keys() {
        let Some(key) = name.as_str().strip_prefix(HEADER_PREFIX) else { continue };
        if !(1..=MAX_KEY).contains(&key.len()) {
            return Err(Failure::invalid(format!("a key of a file's metadata must have 1 to {MAX_KEY} bytes")));
        }
        let value = headers[name].to_str().ok().filter(|value| !value.contains('\t'));
        let unprintable = || Failure::invalid(format!("the value of the metadata {key} must be printable ASCII"));
        metadata.insert(key.into(), value.ok_or_else(unprintable)?.into());
    }
    match metadata.iter().map(|(key, value)| KEY_PREFIX_LEN + key.len() + value.len()).sum() {
        ..=MAX_SIZE => Ok(metadata),
        size => Err(Failure::invalid(format!("the metadata takes {size} bytes, and a file may have {MAX_SIZE}"))),
    }
}

#[cfg(test)]
mod tests {
    use hyper::header::{HeaderName, HeaderValue};

    use super::*;

    fn parse(headers: &[(&str, &str)]) -> std::result::Result<Metadata, u16> {
        let header = |(name, value): &(&str, &str)| {
            (name.parse::<HeaderName>().unwrap(), HeaderValue::from_bytes(value.as_bytes()).unwrap())
        };
        of_upload(&headers.iter().map(header).collect()).map_err(|failure| failure.status.as_u16())
    }

    #[test]
    fn keys_lose_their_prefix_and_case_and_the_first_value_counts() {
        let metadata = parse(&[("X-Metadata-Author", "A b"), ("x-metadata-author", "c"), ("x-other", "\u{e9}")]);
        assert_eq!(metadata, Ok([("author".into(), "A b".into())].into()));
    }

    #[test]
    fn what_is_too_long_or_not_printable_is_refused() {
        let key = |len| format!("{HEADER_PREFIX}{}", "k".repeat(len));
        assert!(parse(&[(&key(246), "")]).is_ok() && parse(&[(&key(1), &"v".repeat(4086))]).is_ok());
        for (len, value) in [(0, "v"), (247, "v"), (1, &"v".repeat(4087)), (1, "a\tb"), (1, "\u{e9}")] {
            assert_eq!(parse(&[(&key(len), value)]), Err(400), "{len} {value:.9}");
        }
    }
}
